"""What the guards are told of a plan."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from compiler_opt.shrink.flags import reach
from compiler_opt.shrink.guards import guarded_build, meaning
from compiler_opt.shrink.guards.repair import Repair
from compiler_opt.shrink.plan import build_flags, index


def of(flags: Sequence[str], made: Set[Repair], accepted: Collection[str]) -> guarded_build.Terms:
    """For a plan that has only flags."""
    changes_code = any(build_flags.CATALOGUE[name].compile for name in flags if name != "sections")
    hidden = [meaning.NOT_EXPORTED] if build_flags.HIDE_SYMBOLS & {*flags} else []
    return guarded_build.Terms(made, {*accepted, *hidden}, changes_code)


def stored(plan: index.Index, build: guarded_build.GuardedBuild) -> guarded_build.Terms:
    """For any plan, in a build that may have changed since."""
    made = reach.repairs_of(plan.scope, build.shipped.run.compiles)
    terms = of(plan.flags, made, plan.scope.accepted if plan.scope else ())
    has_options = bool(plan.scope and plan.scope.gcc_options)
    return terms._replace(changes_code=terms.changes_code or plan.has_rules or has_options)
