"""Fails when a binary is too large, or when its plan is unused or no longer safe. For CI.

$ compiler-opt check --binary build/app --max_size 65536 --plan_path plan

A size is text and initialised data. The exit status is 0 if all is well, 1 if the binary is too
large, 2 if it could not be checked, and 3 if the plan was not used or breaks a guard.
"""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import sys
from typing import Any

from compiler_opt import errors, extract, progress, results, settings
from compiler_opt.builds import build_run, user_build
from compiler_opt.checking import audit
from compiler_opt.checking import findings as verdicts
from compiler_opt.data import corpus
from compiler_opt.extract import compile_database
from compiler_opt.guards import guarded_build, kept_names, without_link
from compiler_opt.guards.settings import Guards
from compiler_opt.plans import index
from compiler_opt.plans import plan as plan_files
from compiler_opt.tools import cli, setup
from compiler_opt.tuning.settings import Tune

_ROWS_SHOWN = 20
_DIRECTORIES_SEARCHED = 4

COMMAND = cli.Command("check", __doc__, error_status=verdicts.COULD_NOT_CHECK)
COMMAND.text("binary", "The program, shared library or firmware, as ELF.", required=True)
COMMAND.count("max_size", None, "Fail above this many bytes.", lowest=0)
COMMAND.text("baseline", "Fail if it is larger than this binary, and list what grew.")
COMMAND.text("plan_path", "Say whether it was built with this plan, and what still applies.")
COMMAND.text(
    "build_command",
    "Run this build without the plan and with it, and check the plan's rules and guards. A plan "
    "without build flags or -flto needs only a compile_commands.json above the binary.",
)
COMMAND.switch("json", "Print the findings as JSON.")
COMMAND.workers()
COMMAND.gin()


def main(flags: Any) -> None:
    findings = verdicts.Findings(flags.binary)
    try:
        with build_run.scratch_directory() as scratch:
            _check(flags, findings, scratch)
    except (errors.Error, OSError) as error:
        findings.fail(verdicts.COULD_NOT_CHECK, str(error))
    if flags.json:
        print(json.dumps(findings.record, indent=1))
    else:
        _print(findings.record)
    for problem in findings.record["problems"]:
        progress.say(f"error: {problem}")
    if findings.status:
        sys.exit(findings.status)


def _check(flags: Any, findings: verdicts.Findings, scratch: str) -> None:
    if flags.build_command and not flags.plan_path:
        raise errors.Error("--build_command is for checking a plan. Give --plan_path too.")
    common: dict[str, Any] = {"binaries": [flags.binary], "num_workers": flags.num_workers}
    corpus_path = os.path.join(scratch, "corpus")
    if flags.build_command:
        build = _guarded_build(flags, scratch)
        violations, known = verdicts.build_both_ways(build, index.read(flags.plan_path))
        extract.extract_build(
            flags.build_command,
            corpus_path,
            corpus.FlagEdits(),
            environment=verdicts.steering(),
            **common,
        )
    findings.weigh(flags.max_size)
    if flags.baseline:
        findings.compare(flags.baseline)
    if not flags.plan_path:
        return
    plan = index.read(flags.plan_path)
    plan_files.parts(flags.plan_path)
    findings.look_for_plan(flags.plan_path)
    if flags.build_command:
        findings.add_violations(violations)
    if not flags.build_command:
        if plan.flags or plan.links or not (database := _database_above(flags.binary)):
            return
        known = without_link.known([flags.binary])
        extract.extract(database, corpus_path, corpus.FlagEdits(), **common)
    elif plan.flags and findings.record["plan"]["used"] is False:
        return  # The rules were found for other flags than the build has.
    workspace, binaries = setup.open_corpus(corpus_path), [os.path.abspath(flags.binary)]
    with setup.executor(flags) as executor:
        how = _guards(flags.plan_path)
        findings.add_audit(audit.audit(workspace, executor, flags.plan_path, binaries, how, known))


def _database_above(binary: str) -> str | None:
    above = pathlib.Path(binary).absolute().parents[:_DIRECTORIES_SEARCHED]
    paths = (str(directory / compile_database.FILE_NAME) for directory in above)
    return next(filter(os.path.isfile, paths), None)


def _guards(plan_path: str) -> Guards:
    """As the plan was tuned with."""
    tuned, how = results.PlanResult.read(plan_path).settings, settings.configured(Guards)
    names = ("frame_allowance_bytes", "stack_allowance_bytes", "stack_allowance_share")
    allowances = {name: tuned[name] for name in names if name in tuned}
    return dataclasses.replace(
        how, enabled=how.enabled and tuned.get("guards") != "off", **allowances
    )


def _guarded_build(flags: Any, scratch: str) -> guarded_build.GuardedBuild:
    seconds = settings.configured(Tune).build_deadline_seconds
    user = user_build.UserBuild(flags.build_command, None, [os.path.abspath(flags.binary)], seconds)
    keep = index.read(flags.plan_path).keep
    kept_names.check_patterns(keep, "In plan.json, the pattern to keep")
    return guarded_build.GuardedBuild(user, scratch, _guards(flags.plan_path), keep)


def _print(record: dict[str, Any]) -> None:
    if "size" in record:
        limit = "" if record["max_size"] is None else f", of at most {record['max_size']:,}"
        parts = f"{record['text']:,} of text and {record['data']:,} of data"
        print(f"{record['binary']}: {record['size']:,} bytes{limit} ({parts}).")
    if "grew" in record:
        change = progress.size_change(record["baseline"]["size"], record["size"])
        print(f"Against {record['baseline']['binary']}: {change}")
        if record["grew"] is None:
            print("What grew is not known, since a binary is stripped.")
        for row in (rows := record["grew"] or [])[:_ROWS_SHOWN]:
            name = row["name"] if row["before"] else f"{row['name']} (new)"
            print(f"  {row['after'] - row['before']:+8,}  {name}")
        if len(rows) > _ROWS_SHOWN:
            print(f"  and {len(rows) - _ROWS_SHOWN} more, which --json lists.")
    if plan := record.get("plan"):
        _print_plan(plan)
    print(f"Verdict: {record['verdict']}.")


def _print_plan(plan: dict[str, Any]) -> None:
    votes = plan["witnesses"]
    used = {True: "used", False: "did not use", None: "may or may not have used"}[plan["used"]]
    print(f"The build {used} the plan.")
    if total := sum(votes.values()):
        print(f"{votes['with_plan']} of {total} functions that it changed are as it left them.")
    if plan["rules"] is None:
        print("Its rules and guards were not checked: that needs --build_command, with the plan.")
        return
    stale = plan["stale_rules"]
    print(f"The rules for {plan['rules'] - len(stale)} of {plan['rules']} functions still apply.")
    for name in stale[:_ROWS_SHOWN]:
        print(f"  no longer called: {name}")
    print(f"Broken guards: {len(plan['broken_guards']) or 'none'}.")


if __name__ == "__main__":
    COMMAND.run(main)
