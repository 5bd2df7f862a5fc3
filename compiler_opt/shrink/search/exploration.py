"""Measures random flips of a policy's decisions, to learn from. A worker runs this."""

from __future__ import annotations

import dataclasses
import functools

from compiler_opt.shrink.search import flip_history, flip_traces, flips, ranking
from compiler_opt.shrink.search.climb import Proposals
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import UnitState


def explore(job: Job, compiles: int, seed: int) -> tuple[UnitState, list[bytes]]:
    """Returns the module under the policy, with no flip kept, and a trace for each compile."""
    unit = job.policy_module.channel_unit()
    # A policy sees nothing that a guard looks at, so refusals would only confuse it.
    climb = UnitClimb(dataclasses.replace(job, unit=unit, guards=None), compiles, seed)
    code, traces = climb.compile({}), list[bytes]()
    rank = functools.partial(map, ranking.uncertainty)

    def proposals() -> Proposals[None]:
        while climb.has_room(1) and (some := flip_history.open_flips(climb, code, rank)):
            chosen = flips.independent(ranking.shuffled(some, climb.random))
            trial = yield flips.applied(chosen, {})
            effects = flip_history.credit_flips(climb, chosen, code, trial)
            traces.extend(flip_traces.encode(climb, effects, code, unit.last))

    climb.take(proposals())
    return climb.state.with_code_of(UnitState(code)), traces
