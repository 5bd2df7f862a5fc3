"""Tries settings that come from elsewhere, and mends or drops those that break a guard."""

from __future__ import annotations

from collections.abc import Set

from compiler_opt.compiling import rules
from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.setting import Scope, Setting, Settings
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search.climb import Proposals, Trial
from compiler_opt.shrink.search.unit_climb import SLOW, UnitClimb


def within_guards(climb: UnitClimb, settings: Settings) -> Proposals[None]:
    """Mends or drops more and more of them, until the guards hold or nothing is left to gain."""
    kept = {key: value for key, value in settings.items() if climb.job.allows(key)}
    refused, costs, mended = dict[Setting, screen.Violation](), list[int](), set[Setting]()
    while kept and (not costs or kept != climb.settings):
        if not climb.has_room(1, patience=2) or (trial := (yield kept)).error:
            return
        costs.append(trial.cost)
        if trial.gain <= 0 or not trial.violations:
            break
        mends = dict[Setting, int]()
        for violation in trial.violations:
            if blamed := violation.blame(kept):
                refused |= dict.fromkeys(blamed, violation)
            elif found := _mends(climb, violation, trial, mended | climb.state.refusals.keys()):
                mends |= found
            else:
                refused |= dict.fromkeys(_least_worth(climb, kept, violation), violation)
        mended |= mends.keys()
        kept = {key: value for key, value in kept.items() if key not in refused} | mends
    else:
        guards = climb.job.guards
        costs += [climb.objective(climb.measurement if kept or not guards else guards.plain)]
    for key, violation in refused.items():
        climb.refuse(key, violation, max(costs[-1] - costs[0], 0) // len(refused))


def _mends(
    climb: UnitClimb, violation: screen.Violation, trial: Trial[CompiledModule], tried: Set[Setting]
) -> dict[Setting, int]:
    """Rules against what an option came to inline. One function need not cost the whole option."""
    assert trial.measurement
    suspects = violation.likeliest or violation.suspects
    calls = (call for calls in trial.measurement.calls.values() for call in calls)
    keys = {call.callee_rule for call in calls if call.inlined and call.callee in suspects}
    keys = {key for key in keys - tried if key.scope is Scope.UNIT and rules.can_name(key.name)}
    return dict.fromkeys(sorted(filter(climb.job.allows, keys)), rules.NEVER)


def _least_worth(climb: UnitClimb, kept: Settings, violation: screen.Violation) -> list[Setting]:
    """With no suspect: the new options, or else the half of what is new that saved least."""
    new = [key for key in kept if climb.settings.get(key) != kept[key]] or [*kept]
    order = sorted(new, key=lambda key: (climb.state.saved.get(key, 0), key))
    options = [key for key in new if not key.function]
    likelier = [key for key in options if key.name not in llvm_options.KEEP_FRAMES]
    return (likelier if violation.guard != SLOW else []) or options or order[: len(order) // 2 + 1]
