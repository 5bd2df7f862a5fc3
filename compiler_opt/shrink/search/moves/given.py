"""Tries settings that come from elsewhere, and drops those that break a guard."""

from __future__ import annotations

from compiler_opt.compiling.setting import Setting, Settings
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search.climb import Proposals
from compiler_opt.shrink.search.unit_climb import UnitClimb


def within_guards(climb: UnitClimb, settings: Settings) -> Proposals[None]:
    """Proposes fewer and fewer of them, until the guards hold or the compiles run out."""
    kept = {key: value for key, value in settings.items() if climb.job.allows(key)}
    refused, costs = dict[Setting, screen.Violation](), list[int]()
    while kept:
        if not climb.has_room(1, patience=2) or (trial := (yield kept)).error:
            return
        costs.append(trial.cost)
        if not trial.violations:
            break
        # With no suspect, the options must go, or else the half that saved least.
        order = sorted(kept, key=lambda key: (climb.state.saved.get(key, 0), key))
        fallback = [key for key in kept if not key.function] or order[: len(order) // 2 + 1]
        for violation in trial.violations:
            refused |= dict.fromkeys(violation.blame(kept) or fallback, violation)
        kept = {key: value for key, value in kept.items() if key not in refused}
    if not kept and climb.job.guards:
        costs.append(climb.objective(climb.job.guards.plain))
    for key, violation in refused.items():
        climb.refuse(key, violation, max(costs[-1] - costs[0], 0) // len(refused))
