"""Searches for the inlining rules that make one code base smallest, and writes a plan.

$ compiler-opt tune --data_path corpus --binary build/app --output_path plan --time_budget 10m
$ cmake -B build -DCMAKE_PROJECT_INCLUDE=$PWD/plan/plan.cmake && cmake --build build

Run tune again to go on from where it stopped.
"""

from __future__ import annotations

from typing import Any

from compiler_opt.base import progress, results, settings
from compiler_opt.data.snapshot import options
from compiler_opt.policies import loading
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.search import search, tuner
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.tools import cli, plan_summary, setup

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
COMMAND.workers()
COMMAND.gin()


def main(flags: Any) -> None:
    workspace = setup.open_corpus(flags.data_path)
    if flags.policy_path and loading.load(flags.policy_path).problem.vocabulary:
        workspace = workspace.with_problem(flags.policy_path)
    compiles = flags.max_compiles_per_module or (None if flags.time_budget else _DEFAULT_COMPILES)
    request = tuner.Request(
        flags.output_path,
        search.Budget(compiles, flags.time_budget),
        binaries=flags.binary or workspace.corpus.origin.get("binaries", ()),
        module_filter=flags.module_filter,
        policy_path=flags.policy_path,
        seed=flags.seed,
        keep=flags.keep,
        build_command=flags.build_command,
        test_command=flags.test_command,
        snapshot_path=flags.snapshot_path,
        tuning=settings.configured(Tune),
        guarding=settings.configured(Guards),
        storing=settings.configured(options.Snapshot),
    )
    with setup.executor(flags) as executor:
        result = tuner.tune(workspace, executor, request)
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
