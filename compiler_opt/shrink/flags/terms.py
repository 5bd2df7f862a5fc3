"""What a plan's flags need from the user, and what the guards are told of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from compiler_opt.shrink.flags import reach
from compiler_opt.shrink.guards import guarded_build, meaning
from compiler_opt.shrink.guards.comparison import Repair
from compiler_opt.shrink.plan import build_flags, index

# They can bring out undefined behaviour, which no guard sees.
_NEED_TESTS = {"lld": "another linker", "lto": "LTO", "thin-lto": "LTO"}


def risk(names: Sequence[str], allowed: Collection[str], has_tests: bool) -> str:
    """Why the last of some flags that needs --allow does, if it has none."""
    for name in reversed(names):
        if name in allowed or name == "lld" and not {"lto", "thin-lto"}.isdisjoint(allowed):
            continue
        if name in _NEED_TESTS and not has_tests:
            return (
                f"Or give a --test_command: {_NEED_TESTS[name]} can bring out undefined behaviour."
            )
        if reason := build_flags.CATALOGUE[name].risk:
            return str(reason)
    return ""


def of(flags: Sequence[str], made: Set[Repair], accepted: Collection[str]) -> guarded_build.Terms:
    """For a plan that has only flags."""
    changes_code = any(build_flags.CATALOGUE[name].compile for name in flags if name != "sections")
    hidden = [meaning.NOT_EXPORTED] if build_flags.HIDE_SYMBOLS & {*flags} else []
    return guarded_build.Terms(made, {*accepted, *hidden}, changes_code)


def stored(plan: index.Index, build: guarded_build.GuardedBuild) -> guarded_build.Terms:
    """For any plan, in a build that may have changed since."""
    made = reach.repairs_of(plan.scope, build.shipped.run.compiles)
    terms = of(plan.flags, made, plan.scope.accepted if plan.scope else ())
    return terms._replace(changes_code=terms.changes_code or plan.has_rules)
