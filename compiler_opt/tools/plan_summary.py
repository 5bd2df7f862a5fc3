"""What `tune` and `shrink` both say of a plan."""

from __future__ import annotations

import collections
import os
import shlex
from collections.abc import Sequence

from compiler_opt.base import results
from compiler_opt.llvm import demangle
from compiler_opt.shrink.plan import cmake


def _rules(count: int) -> str:
    return "1 rule" if count == 1 else f"{count} rules"


def print_findings(result: results.PlanResult) -> None:
    """What was refused, dropped and kept."""
    costs = collections.defaultdict(list)
    for refusal in result.refusals:
        costs[refusal.guard].append(refusal.cost)
    for guard, sizes in sorted(costs.items()):
        print(f"The {guard} guard refused {_rules(len(sizes))}, worth {sum(sizes):,} bytes.")
    for symbol in result.dropped_by_tests:
        print(
            f"A rule for {demangle.demangle(symbol)} broke the build or its tests, and is dropped."
        )
    if (exports := result.exports).gone or exports.new:
        print(
            f"Weak exported symbols changed: {len(exports.gone)} gone and "
            f"{len(exports.new)} new. {results.PLAN_RESULT} names them."
        )
    if result.rules or result.options:
        options = len({row.option for row in result.options})
        print(f"The plan has {_rules(result.rules)} and sets {options} of the compiler's options.")
    if result.attributes:
        print(f"The plan has {result.attributes} attributes, each for one function.")


def print_earlier_stays(path: str) -> None:
    """For a run that found nothing better."""
    print(f"The earlier plan in {path} is still the smallest, so it stays.")


def print_how_to_apply(path: str, beyond_cmake: Sequence[str] | None = ()) -> None:
    """`beyond_cmake` has the sources that plan.cmake cannot reach, or is None without CMake."""
    path = os.path.abspath(path)
    script = shlex.quote(os.path.join(path, cmake.FILE_NAME))
    print(
        f"Apply it with COMPILER_OPT_PLAN={shlex.quote(path)} and compiler-opt-cc as the launcher."
    )
    if beyond_cmake:
        print(
            f"warning: plan.cmake would not give this binary, since another project compiles "
            f"{', '.join(beyond_cmake[:5])}. Give that one the launcher too."
        )
    elif beyond_cmake is not None:
        print(f"Or with: cmake -DCMAKE_PROJECT_INCLUDE={script}")
