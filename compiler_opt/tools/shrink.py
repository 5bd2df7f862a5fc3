"""Makes a clang build smaller: tries build flags, tunes on top, tests, and writes a plan.

$ compiler-opt shrink --build_command 'cmake --build build --clean-first' --binary build/app \\
    --test_command 'ctest --test-dir build' --output_path plan --time_budget 10m

The build needs no edit. Run shrink again to go on from where it stopped.
"""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress, results, settings
from compiler_opt.shrink import shrinker
from compiler_opt.shrink.flags import flag_search
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import build_flags, index
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.tools import cli, plan_summary, setup

REPORT = "report.html"
_DEFAULT_MINUTES, _DEFAULT_SLOWDOWN = 10, 2
_REPAIRS_SHOWN = 10
_RISKY = ", ".join(name for name, flag in build_flags.CATALOGUE.items() if flag.risk)

COMMAND = cli.Command("shrink", __doc__)
COMMAND.text("build_command", "A shell command that rebuilds everything.", required=True)
COMMAND.text(
    "binary", "An unstripped program or library that it makes.", required=True, repeat=True
)
COMMAND.text("output_path", "The plan's directory.", required=True)
COMMAND.text("test_command", "A shell command that runs and tests it. What breaks it is dropped.")
COMMAND.duration("time_budget", f"For all of it, builds too. Default: {_DEFAULT_MINUTES}m.")
COMMAND.text("keep", "No rule may touch functions that match this regular expression.", repeat=True)
COMMAND.text(
    "allow",
    f"Use a flag that has a risk: {_RISKY}. Unless the tests run the binary, lld needs it too. "
    "The plan remembers it.",
    repeat=True,
)
COMMAND.text("leave", "Sources or targets that keep their own flags, as a glob.", repeat=True)
COMMAND.text(
    "benchmark_command",
    "A shell command that runs a typical workload, whose speed is then kept. It may end with a "
    "line `cost: N`.",
)
COMMAND.percent("max_slowdown", "By how many percent the benchmark's cost may grow. Default: 2.")
COMMAND.text("hot", "Functions that stay built for speed, as a regular expression.", repeat=True)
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
        settings.configured(Guards),
    )
    tools = shrinker.Tools(setup.open_corpus, functools.partial(setup.executor, flags), _report)
    result, is_tested = shrinker.shrink(request, tools)
    if result:
        _print_summary(result, flags.output_path)
        print(f"The report is in {os.path.join(flags.output_path, REPORT)}")
    else:
        plan_summary.print_earlier_stays(flags.output_path)
    if not ((plan := index.read(flags.output_path)).flags or plan.has_rules):
        print("Nothing that was tried saves bytes, so the plan is empty.")
        return
    tested = "which passed the tests" if is_tested else "which has not been tested"
    print(f"The build tree now holds the binary with the plan, {tested}.")
    print("Its configuration is unchanged, so rebuild it from clean before you go on.")
    plan_summary.print_how_to_apply(flags.output_path, result.beyond_cmake if result else [])


def _report(result_path: str) -> dict[str, bytes]:
    from compiler_opt.tools.report import page

    return {REPORT: page.render(result_path).encode(errors="replace")}


def _print_summary(result: results.PlanResult, path: str) -> None:
    steps = result.steps
    print(f"\n{'':12}{'text':>12}{'data':>10}{'stripped':>12}{'saved':>15}")
    for before, step in itertools.pairwise([steps[0], *steps]):
        stripped = "-" if step.stripped is None else f"{step.stripped:,}"
        saved = "" if step is before else f"{before.flashed - step.flashed:,}"
        saved = f"about {saved}" if step.estimated else saved
        print(f"{step.name:12}{step.text:12,}{step.data:10,}{stripped:>12}{saved:>15}".rstrip())
    shipped, free, *_, last = (step.flashed for step in steps)
    print(f"\nText and data, in all: {progress.size_change(shipped, last)}")
    print(f"Ours, on top of the free flags: {progress.size_change(free, last)}")
    if steps[0].padding or steps[-1].padding:
        content = progress.size_change(shipped - steps[0].padding, last - steps[-1].padding)
        print(f"Less the padding that fills a page, by which the search went: {content}")
    for each in result.binaries if result.binaries[1:] else ():
        print(
            f"  {each.binary}: {progress.size_change(each.flash - each.flash_change, each.flash)}"
        )
    _print_speed(result, index.read(path))
    for depth in result.stack:
        direct, most = ("{:,} -> {:,}".format(*pair) for pair in (depth.direct, depth.most))
        more = f", and at most {most} through pointers" if most != direct else ""
        print(f"Stack from {depth.root} in {depth.binary}: {direct} bytes{more}.")
    print(f"The plan's build flags: {build_flags.describe(index.read(path).flags) or 'none'}")
    for row in result.flags:
        is_futile = row.saved is not None and row.saved <= 0
        if row.outcome != "used" and (not is_futile or row.names == ["lto"]):
            print(f"  {flag_search.describe(row)}")
    for choice in result.choices:
        print(f"Left as it is built: {choice}.")
    for row in result.flags:
        _print_repairs(row)
    refused = (row.reason for row in result.flags if row.outcome == "refused")
    repaired = (c.reason for row in result.flags for made in row.repairs for c in made.changes)
    if any("turn of a recursion" in reason for reason in (*refused, *repaired)):
        print("If your recursions are shallow, a larger Guards.turn_allowance_bytes saves more.")
    plan_summary.print_findings(result)


def _print_speed(result: results.PlanResult, plan: index.Index) -> None:
    if speed := result.speed:
        times = f", and {speed.plan.cpu_time} the CPU time" if speed.plan.cpu_time else ""
        print(f"Speed: {speed.plan.cost} the shipped build's {speed.measure}{times}.")
        if speed.plan.verdict == "met":
            print(f"That is within the limit of {speed.limit:g}%.")
        else:
            print(
                f"The limit of {speed.limit:g}% is not confirmed: the noise is larger than it, or "
                "the cost does not follow the binary. So the plan keeps to the cautious side. A "
                "longer benchmark, or one that prints its own cost, would tell."
            )
    elif result.hot:
        print("Speed was not measured. That needs --benchmark_command.")
    elif result.shipped_level not in ("-Os", "-Oz") and {"Os", "Oz"} & {*plan.flags}:
        print(
            f"warning: the build was for speed ({result.shipped_level}), and the plan makes it one "
            "for size, which may be much slower. To keep it fast, give --benchmark_command."
        )
    if result.hot:
        print(f"The plan's hot list has {len(result.hot):,} functions, which the report names.")


def _print_repairs(row: results.FlagTrial) -> None:
    for made in row.repairs:
        print(f"Repairs for {row.flags}, which cost {made.cost:,} bytes:")
        for change in made.changes[:_REPAIRS_SHOWN]:
            print(f"  {change.repair} ({change.guard}: {change.reason})")
        if more := made.changes[_REPAIRS_SHOWN:]:
            print(f"  and {len(more)} more, which the report names.")


if __name__ == "__main__":
    COMMAND.run(main)
