"""Measures random flips of a policy's decisions, to learn from. A worker runs this."""

from __future__ import annotations

import dataclasses
import functools

from compiler_opt.tuning import flip_traces, flips, overruling, ranking, trials


def explore(
    job: trials.ModuleJob, compiles: int, seed: int
) -> tuple[trials.ModuleState, list[bytes]]:
    """Returns the module under the policy, with no flip kept, and a trace for each compile."""
    unit = overruling.ChannelUnit.under(job.runner, job.file_paths, job.policy_path)
    # A policy sees nothing that a guard looks at, so refusals would only confuse it.
    runner = trials.TrialRunner(dataclasses.replace(job, guards=None), seed, unit)
    state, traces = runner.state, []
    state.rules, state.code = {}, runner.compile({})
    breakdown = job.size_model.weigh(state.code.pieces)
    rank = functools.partial(map, ranking.uncertainty)
    for _ in range(compiles - 1):
        if not (candidates := runner.open_flips(state.code, breakdown, rank)):
            break
        chosen = flips.independent(ranking.shuffled(candidates, runner.random))
        if measured := runner.measure(chosen, {}, state.code):
            traces += flip_traces.encode(runner, measured.effects, unit.last)
    return state, traces
