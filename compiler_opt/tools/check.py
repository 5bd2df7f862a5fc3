"""Fails when a binary is too large, or when its plan is unused or no longer safe. For CI.

$ compiler-opt check --binary build/app --max_size 65536 --plan_path plan

A size is text and initialised data. The exit status is 0 if all is well, 1 if the binary is too
large, 2 if it could not be checked, and 3 if the plan was not used or breaks a guard.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, progress, settings
from compiler_opt.builds import build_run, user_build
from compiler_opt.shrink import built_corpus
from compiler_opt.shrink.check import audit, markdown
from compiler_opt.shrink.check.findings import COULD_NOT_CHECK, Findings
from compiler_opt.shrink.explain import explanation
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.guards.stack_budget import StackBudget
from compiler_opt.shrink.plan import index, plan
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.shrink.speed import hot_list
from compiler_opt.tools import cli, leeway, setup

_ROWS_SHOWN = 20

COMMAND = cli.Command("check", __doc__, error_status=COULD_NOT_CHECK)
COMMAND.text("binary", "The program, shared library or firmware, as ELF.", required=True)
COMMAND.count("max_size", None, "Fail above this many bytes.", lowest=0)
leeway.define(COMMAND)
COMMAND.text("baseline", "Fail if it is larger than this binary, and list what grew.")
COMMAND.text("plan_path", "Fail unless it was built with all of this plan.")
COMMAND.text(
    "build_command",
    "Run this build without the plan and with it, and check the plan's rules and guards.",
)
COMMAND.switch("json", "Print the findings as JSON.")
COMMAND.text("markdown", "Write the findings to this file, for a pull request.")
COMMAND.workers()
COMMAND.gin()


def main(flags: Any) -> None:
    findings = Findings(flags.binary)
    for path in filter(None, (flags.binary, flags.baseline)) if flags.markdown else ():
        if files.is_same_file(path, flags.markdown):
            raise errors.Error(f"--markdown is {path}. Name a new file, such as size.md.")
    try:
        _check(flags, findings)
    except (errors.Error, OSError, subprocess.CalledProcessError) as error:
        findings.fail(COULD_NOT_CHECK, str(error))
    if flags.markdown:  # In place, since a CI's summary may be a file that is already open.
        with open(flags.markdown, "w", encoding="utf-8", errors="replace") as file:
            file.write(markdown.render(findings.record, findings.explained))
    if flags.json:
        print(json.dumps(findings.record, indent=1))
    else:
        _print(findings.record)
    for problem in findings.record["problems"]:
        progress.say(f"error: {problem}")
    if findings.status:
        sys.exit(findings.status)


def _check(flags: Any, findings: Findings) -> None:
    if flags.build_command and not flags.plan_path:
        raise errors.Error("--build_command is for checking a plan. Give --plan_path too.")
    if not flags.build_command:
        _read_binary(flags, findings)
        return
    head, binaries = index.read(flags.plan_path), [os.path.abspath(flags.binary)]
    planned = plan.read(flags.plan_path)
    # A plan sets the guards' allowances, but cannot turn them off.
    how = leeway.added_to(settings.with_defaults(Guards, head.guards | {"enabled": True}), flags)
    seconds = settings.configured(Tune).build_deadline_seconds
    user = user_build.UserBuild(flags.build_command, None, binaries, seconds)
    with user.claim_tree(), build_run.scratch_directory() as scratch:
        build = guarded_build.GuardedBuild(user, scratch, how, head.keep)
        built, violations, known = audit.build_both_ways(build, head)
        _read_binary(flags, findings)
        findings.add_lost_hot(hot_list.stale(head.scope, build.shipped.run.compiles))
        findings.add_guards(how, violations)
        if not head.has_rules:
            findings.add_audit(audit.Audit(set(), set(), []))
        elif findings.record["plan"]["used"] is not False:  # Else its flags are not the rules' own.
            path = built_corpus.write(build, built, scratch, flags.num_workers)
            with setup.executor(flags) as executor:
                workspace = setup.open_corpus(path)
                findings.add_audit(audit.audit(workspace, executor, planned, binaries, how, known))


def _read_binary(flags: Any, findings: Findings) -> None:
    findings.weigh(flags.max_size)
    if flags.baseline:
        findings.compare(flags.baseline)
    if flags.markdown or flags.max_stack:
        findings.explained = found = explanation.of_file(flags.binary)
        if flags.baseline:
            explanation.compare(found, flags.baseline)
        if flags.max_stack:
            findings.measure_stack(found, StackBudget(flags.max_stack))
    if flags.plan_path:
        plan.read(flags.plan_path)  # Refuses damaged rules.
        lost_hot = findings.look_for_plan(index.read(flags.plan_path), flags.plan_path)
        if not flags.build_command:  # The sources tell better, since they show what was inlined.
            findings.add_lost_hot(lost_hot)


def _print(record: dict[str, Any]) -> None:
    if "size" in record:
        limit = "" if record["max_size"] is None else f", of at most {record['max_size']:,}"
        parts = f"{record['text']:,} of text and {record['data']:,} of data"
        print(f"{record['binary']}: {record['size']:,} bytes{limit} ({parts}).")
    for root in record.get("stack", ())[:1]:
        limit = "" if record["max_stack"] is None else f", of at most {record['max_stack']:,}"
        print(f"The deepest stack, from {root['name']}: {root['bytes']:,} bytes{limit}.")
        if any("outside" in reason for each in record["stack"] for reason in each["reasons"]):
            print("What shared libraries take comes on top of that.")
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
    if "plan" in record:
        _print_plan(record["plan"])
    print(f"Verdict: {record['verdict']}.")


def _print_plan(plan: dict[str, Any]) -> None:
    parts = plan["applied"] + len(plan["not_applied"])
    used = {True: "used", False: "did not use all of", None: "may or may not have used"}
    print(f"The build {used[plan['used']]} the plan.")
    if parts:
        print(f"It has the marks of {plan['applied']} of {parts} parts.")
    for part in plan["not_applied"][:_ROWS_SHOWN]:
        print(f"  not applied: {part}")
    if plan["rules"] is None:
        print("Its rules were not checked: that needs --build_command, with the plan.")
    else:
        stale, count = plan["stale_rules"], plan["rules"]
        print(f"The rules for {count - len(stale)} of {count} functions still apply.")
        for name in stale[:_ROWS_SHOWN]:
            print(f"  no longer called: {name}")
    print(markdown.describe_guards(plan))


if __name__ == "__main__":
    COMMAND.run(main)
