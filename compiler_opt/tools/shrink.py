"""Makes a build by clang or gcc smaller: tries build flags, tunes on top, tests, and writes a plan.

$ compiler-opt shrink --build_command 'cmake --build build --clean-first' --binary build/app \\
    --test_command 'ctest --test-dir build' --output_path plan --time_budget 10m

The build needs no edit. Run shrink again to go on from where it stopped.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import settings
from compiler_opt.shrink import shrinker
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import build_flags, index
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.tools import cli, leeway, plan_summary, setup, shrink_summary

REPORT = "report.html"
_DEFAULT_MINUTES, _DEFAULT_SLOWDOWN = 10, 2
_RISKY = ", ".join(name for name, flag in build_flags.CATALOGUE.items() if flag.risk)

COMMAND = cli.Command("shrink", __doc__)
COMMAND.text("build_command", "A shell command that rebuilds everything.", required=True)
COMMAND.text(
    "binary", "An unstripped program or library that it makes.", required=True, repeat=True
)
COMMAND.text("output_path", "The plan's directory.", required=True)
COMMAND.text("test_command", "A shell command that runs and tests it. What breaks it is dropped.")
COMMAND.duration("time_budget", f"For all of it, builds too. Default: {_DEFAULT_MINUTES}m.")
COMMAND.text("keep", "No rule may touch functions that match this regex.", repeat=True)
COMMAND.text(
    "allow",
    f"Use a flag that has a risk: {_RISKY}. Unless the tests run the binary, lld needs it too. "
    "The plan remembers it.",
    repeat=True,
)
COMMAND.text("leave", "Sources or targets that keep their own flags, as a glob.", repeat=True)
COMMAND.text(
    "benchmark_command",
    "Runs a workload whose speed is to stay. It may end with `cost: N`.",
)
COMMAND.percent("max_slowdown", "By how many percent the benchmark's cost may grow. Default: 2.")
COMMAND.text("hot", "Functions that stay built for speed, as a regex.", repeat=True)
leeway.define(COMMAND)
COMMAND.workers()
COMMAND.gin()


def main(flags: Any) -> None:
    if flags.max_slowdown is not None and not flags.benchmark_command:
        raise errors.Error("--max_slowdown needs --benchmark_command, to measure the speed.")
    request = shrinker.Request(
        flags.build_command,
        flags.binary,
        flags.output_path,
        flags.time_budget or 60 * _DEFAULT_MINUTES,
        flags.test_command,
        flags.keep,
        flags.allow,
        flags.leave,
        flags.benchmark_command,
        _DEFAULT_SLOWDOWN if flags.max_slowdown is None else flags.max_slowdown,
        flags.hot,
        flags.seed,
        flags.num_workers,
        settings.configured(Tune),
        leeway.added_to(settings.configured(Guards), flags),
    )
    tools = shrinker.Tools(setup.open_corpus, functools.partial(setup.executor, flags), _report)
    result, is_tested = shrinker.shrink(request, tools)
    if result:
        shrink_summary.print_all(result, flags.output_path)
        print(f"The report is in {os.path.join(flags.output_path, REPORT)}")
    else:
        plan_summary.print_earlier_stays(flags.output_path)
    if not ((plan := index.read(flags.output_path)).changes_build or plan.has_rules):
        print("Nothing that was tried both saves bytes and may be kept, so the plan is empty.")
        return
    tested = "which passed the tests" if is_tested else "which has not been tested"
    print(f"The build tree now holds the binary with the plan, {tested}.")
    print("Its configuration is unchanged, so rebuild it from clean before you go on.")
    plan_summary.print_how_to_apply(flags.output_path, result.beyond_cmake if result else [])


def _report(result_path: str) -> dict[str, bytes]:
    from compiler_opt.tools.report import page

    return {REPORT: page.render(result_path).encode(errors="replace")}


if __name__ == "__main__":
    COMMAND.run(main)
