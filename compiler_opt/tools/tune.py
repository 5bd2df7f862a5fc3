"""Searches for the inlining rules that make one code base smallest, and writes a plan.

$ compiler-opt tune --data_path corpus --binary build/app --output_path plan --time_budget 10m
$ cmake -B build -DCMAKE_PROJECT_INCLUDE=$PWD/plan/plan.cmake && cmake --build build

Run tune again to go on from where it stopped.
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress, results, settings
from compiler_opt.builds import user_build
from compiler_opt.data.snapshot import options
from compiler_opt.policies import loading
from compiler_opt.shrink import tuner
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.search import flip_snapshot, search
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.tools import cli, leeway, plan_summary, setup

_DEFAULT_COMPILES = 60

COMMAND = cli.Command("tune", __doc__)
COMMAND.text("data_path", "The corpus.", required=True)
COMMAND.text("output_path", "The plan's directory.", required=True)
COMMAND.text("binary", "An unstripped program: count only the bytes that reach it.", repeat=True)
COMMAND.text("policy_path", "A policy to start from and to rank flips with.")
COMMAND.count(
    "max_compiles_per_module", None, f"Default: {_DEFAULT_COMPILES}, if there is no time budget."
)
COMMAND.duration("time_budget", "Stop after this long.")
COMMAND.text("build_command", "A shell command that rebuilds --binary, to measure the true size.")
COMMAND.text("test_command", "A shell command that tests it. Rules that break it are dropped.")
COMMAND.text("keep", "Leave alone the functions that match this regular expression.", repeat=True)
COMMAND.text("snapshot_path", "Also store measured flips here, as training data.")
COMMAND.text("module_filter", "Search modules whose names contain this regular expression.")
leeway.define(COMMAND)
COMMAND.workers()
COMMAND.gin()


def main(flags: Any) -> None:
    workspace = setup.open_corpus(flags.data_path)
    if flags.policy_path and loading.load(flags.policy_path).problem.vocabulary:
        workspace = workspace.with_problem(flags.policy_path)
    if flags.snapshot_path:
        storing = settings.configured(options.Snapshot)
        flip_snapshot.require_replaceable(flags.snapshot_path, storing)
    compiles = flags.max_compiles_per_module or (None if flags.time_budget else _DEFAULT_COMPILES)
    request = search.Request(
        flags.binary or workspace.corpus.origin.get("binaries", ()),
        flags.time_budget,
        compiles,
        flags.seed,
        settings.configured(Tune),
        leeway.added_to(settings.configured(Guards), flags),
        flags.module_filter,
        flags.policy_path,
        flags.snapshot_path,
        settings.configured(options.Snapshot),
    )
    if flags.build_command and not request.binaries:
        raise errors.Error("--build_command needs --binary, the program whose size to measure.")
    if flags.test_command and not flags.build_command:
        raise errors.Error("--test_command needs --build_command, to build what it tests.")
    binaries, seconds = (
        [*map(os.path.abspath, request.binaries)],
        request.tuning.build_deadline_seconds,
    )
    user = flags.build_command and user_build.UserBuild(
        flags.build_command, flags.test_command, binaries, seconds
    )
    with setup.executor(flags) as executor:
        result = tuner.tune(workspace, executor, request, flags.output_path, flags.keep, user)
    if not result:
        plan_summary.print_earlier_stays(flags.output_path)
        return
    _print_summary(result, flags.output_path)
    if result.interrupted:
        raise KeyboardInterrupt


def _print_summary(result: results.PlanResult, path: str) -> None:
    change = progress.size_change(result.default_size, result.policy_size)
    how = "measured" if result.measured else "predicted"
    print(f"{result.counts.capitalize()} text, {how}: {change}, in {result.compiles} compiles")
    if result.counts == "object":
        print("These are object bytes. The link may discard much of the gain; give --binary.")
    plan_summary.print_findings(result)
    if result.rules or result.options or result.attributes:
        plan_summary.print_how_to_apply(path)


if __name__ == "__main__":
    COMMAND.run(main)
