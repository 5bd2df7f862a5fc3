"""What the guards are told of a plan."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from compiler_opt.shrink.flags import build_parts
from compiler_opt.shrink.guards import guarded_build, meaning
from compiler_opt.shrink.guards.repair import Repair
from compiler_opt.shrink.plan import build_flags, index


def of(
    flags: Sequence[str], made: Set[Repair], accepted: Collection[str]
) -> guarded_build.PlanFacts:
    """For a plan that has only flags."""
    changes_code = any(build_flags.CATALOGUE[name].compile for name in flags if name != "sections")
    hidden = [meaning.NOT_EXPORTED] if build_flags.HIDE_SYMBOLS & {*flags} else []
    return guarded_build.PlanFacts(made, {*accepted, *hidden}, changes_code)


def stored(plan: index.Index, build: guarded_build.GuardedBuild) -> guarded_build.PlanFacts:
    """For any plan, in a build that may have changed since."""
    made = build_parts.repairs_of(plan.scope, build.shipped.run.compiles)
    facts = of(plan.flags, made, plan.scope.accepted if plan.scope else ())
    has_options = bool(plan.scope and plan.scope.gcc_options)
    return facts._replace(changes_code=facts.changes_code or plan.has_rules or has_options)
