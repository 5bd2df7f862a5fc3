"""Where a unit's search can start from. A worker runs these, and each obeys the guards."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Set

from compiler_opt.compiling import compiled, overruling, survivors
from compiler_opt.compiling.setting import Settings
from compiler_opt.policies import loading
from compiler_opt.shrink.search import credit, flips
from compiler_opt.shrink.search.climb import TrialError
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import UnitState

# Each drops some settings, so few are needed. The budget does not limit them: rules would be lost.
_COMPILES_FOR_GUARDS = 12


def from_settings(
    job: Job, settings: Settings, saved: Settings, compiles: int = _COMPILES_FOR_GUARDS
) -> UnitState:
    """The unit under the settings, better or not. It stays as it was if they cannot be compiled."""
    climb = UnitClimb(job, compiles)
    climb.cost = math.inf
    climb.state.saved |= saved
    climb.take(given.within_guards(climb, settings))
    return climb.result()


def from_policy(job: Job, compiles: int) -> UnitState:
    """The module under the rules that come closest to a policy's decisions."""
    unit = job.policy_module.channel_unit()
    climb = UnitClimb(dataclasses.replace(job, unit=unit))
    climb.state.preferences, scores = {}, dict[str, list[float]]()
    try:
        code = climb.measure({})
    except TrialError:
        return climb.result()
    for _, call in unit.last.order:
        scores.setdefault(call.callee, []).append(call.preference)
    climb.state.preferences = {name: round(statistics.fmean(s), 2) for name, s in scores.items()}
    if job.state.settings:
        return climb.result()
    lost = {
        call.callee for call in survivors.calls(loading.load(job.policy_module.policy_path), code)
    }
    return imitating(dataclasses.replace(job, state=climb.result()), code, compiles - 1, lost)


def imitating(
    job: Job,
    code: compiled.CompiledModule,
    compiles: int = _COMPILES_FOR_GUARDS,
    left_out: Set[str] = frozenset(),
) -> UnitState:
    """The module under the rules that come closest to a compile over the channel."""
    plain, weigh = job.state.code, job.size_model.weigh
    live, hosts = weigh(code.pieces).live, compiled.hosts(code)
    in_live_code = {
        call.callee
        for caller, calls in code.calls.items()
        if any(live.get(host) for host in hosts.get(caller, ()))
        for call in calls
    } - left_out
    wanted = {
        k: rule for k, rule in overruling.as_rules(code).items() if k.function in in_live_code
    }
    state = from_settings(job, wanted, {}, compiles)
    # Rules that touch the same functions cannot be told apart, so they share their bytes.
    tried = [flips.Flip(key, rule) for key, rule in state.settings.items()]
    breakdowns = weigh(plain.pieces), weigh(state.code.pieces)
    for effect in credit.split(tried, plain, state.code, breakdowns):
        for flip in effect.flips:
            state.saved[flip.setting] = max(effect.gain, 0) // len(effect.flips)
    return state
