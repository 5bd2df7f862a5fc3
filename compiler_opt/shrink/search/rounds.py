"""One round of the search in one unit, and joining the rounds of several workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import UnitState


def run(job: Job, *allowance: Any) -> UnitState:
    """Spends some compiles on the job's moves. `allowance` is the rest of a UnitClimb's fields."""
    climb = UnitClimb(job, *allowance)
    moves, first = [move(climb) for move in job.moves], climb.cost
    climb.run(moves)
    if climb.cost < first:  # A setting for a function that is gone does nothing.
        called = {call.callee_rule for calls in climb.measurement.calls.values() for call in calls}
        frames = climb.measurement.frames
        climb.settings = {
            key: value
            for key, value in climb.settings.items()
            if key in called or key.changes in frames or not key.function
        }
    state = climb.result()
    state.gain, state.expected_gain = int(first - climb.cost), max(m.promise() for m in moves)
    return state


def best_share(base: UnitState, shares: Sequence[UnitState]) -> UnitState:
    """The settings of the share that gained most, with all that any of them learned."""
    state = max(shares, key=lambda share: share.gain).copy()
    state.compiles = base.compiles + sum(share.compiles - base.compiles for share in shares)
    state.expected_gain = sum(share.expected_gain for share in shares)
    for share in shares:
        state.trials |= {key: t for key, t in share.trials.items() if t != base.trials.get(key)}
        state.refusals |= share.refusals
    return state


def all_changes(
    base: UnitState, shares: Sequence[UnitState]
) -> tuple[dict[Setting, int], dict[Setting, int]]:
    """The settings with every share's changes, and what each saved."""
    settings, saved = dict(base.settings), dict(base.saved)
    for share in shares:
        for key in base.settings.keys() - share.settings.keys():
            settings.pop(key, None)
        for key, value in share.settings.items():
            if value != base.settings.get(key):
                settings[key], saved[key] = value, share.saved.get(key, 0)
    return settings, saved
