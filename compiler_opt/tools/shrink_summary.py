"""What `shrink` prints at its end. It fits one screen, and leaves long lists to the report."""

from __future__ import annotations

import collections
import itertools
import textwrap

from compiler_opt.base import progress, results, views
from compiler_opt.base.results import FlagTrial, Outcome
from compiler_opt.shrink.flags import rows
from compiler_opt.shrink.plan import build_flags, index
from compiler_opt.tools import explain, plan_summary

_REPAIRS_LISTED, _CHOICES_LISTED, _CUTS_LISTED, _WIDTH = 4, 4, 3, 200


def print_all(result: results.PlanResult, path: str) -> None:
    """For the plan in a directory."""
    plan = index.read(path)
    _print_sizes(result)
    for note in result.notes:
        print(note)
    _print_speed(result, plan)
    for depth in result.stack:
        direct, more = "{:,} -> {:,}".format(*depth.direct), ""
        if None in depth.most:
            more = " by direct calls. It has no bound, and `explain` says why"
        elif depth.most != depth.direct:
            more = ", and at most {:,} -> {:,} through pointers".format(*depth.most)
        print(f"Stack from {depth.root} in {depth.binary}: {direct} bytes{more}.")
    print(f"The plan's build flags: {build_flags.describe(plan.flags) or 'none'}")
    _print_unused(result.flags)
    for choice in result.choices[:_CHOICES_LISTED]:
        names, _, reason = choice.partition(": ")
        names = textwrap.shorten(names, _WIDTH // 2, placeholder=" and more")
        print(f"Left as it is built: {names}: {reason}.")
    if more_choices := result.choices[_CHOICES_LISTED:]:
        print(f"So are other files, for {len(more_choices)} more reasons that the report gives.")
    for row in result.flags:
        _print_repairs(row)
    repaired = {c.guard for row in result.flags for made in row.repairs for c in made.changes}
    if lifts := [advice for guard, advice in rows.LIFTED_BY.items() if guard in repaired]:
        print(f"To lift such repairs, give {', or '.join(lifts)}.")
    plan_summary.print_findings(result)
    _print_cuts(result.binaries)


def _print_cuts(binaries: list[views.Explanation]) -> None:
    cuts = [(cut, each.binary) for each in binaries for cut in each.cuts]
    if cuts:
        print("The references that alone keep the most, of which the report has more:")
    for cut, binary in sorted(cuts, key=lambda pair: -pair[0].bytes)[:_CUTS_LISTED]:
        where = f"{binary}: " if binaries[1:] else ""
        print(f"{cut.bytes:10,} bytes  {where}{explain.describe(cut)}")


def _print_sizes(result: results.PlanResult) -> None:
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


def _print_unused(trials: list[FlagTrial]) -> None:
    """The flags that the plan lacks, less those that would save nothing."""
    untried = []
    for row in trials:
        is_lto = row.names == ["lto"]
        is_futile = row.saved is not None and row.saved <= 0
        if row.outcome is Outcome.NOT_TRIED and not is_lto:
            untried.append(row)
        elif row.outcome is not Outcome.USED and (is_lto or not is_futile):
            print(f"  {rows.describe(row)}")
    if untried:
        print(f"  Not tried, as the report explains: {', '.join(r.names[-1] for r in untried)}")


def _print_repairs(row: FlagTrial) -> None:
    """Each cause once. A round's cost is shared evenly among its repairs."""
    by_guard: dict[str, list[results.RepairMade]] = collections.defaultdict(list)
    costs: dict[str, float] = collections.defaultdict(float)
    for made in row.repairs:
        for change in made.changes:
            by_guard[change.guard].append(change)
            costs[change.guard] += made.cost / len(made.changes)
    if by_guard:
        print(f"Repairs for {row.flags}, which cost {sum(r.cost for r in row.repairs):,} bytes:")
    for guard, changes in sorted(by_guard.items(), key=lambda item: -costs[item[0]]):
        if len(changes) > _REPAIRS_LISTED:
            print(
                f"  {len(changes):,} for the {guard} guard, about {costs[guard]:,.0f} bytes, like:"
            )
        for change in changes if len(changes) <= _REPAIRS_LISTED else changes[:1]:
            print("  " + textwrap.shorten(f"{change.repair} ({guard}: {change.reason})", _WIDTH))
