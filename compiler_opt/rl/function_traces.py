"""Turns one compile into a trace for each function, rewarded against its own moving average."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt.compiling import episodes
from compiler_opt.data import trace as traces
from compiler_opt.rl import costs, problem_runner, settings


class FunctionTraces(NamedTuple):
    """One compile's traces, what the plain compile and this one cost, and the new averages."""

    serialized: list[bytes]
    plain: costs.Costs
    steered: costs.Costs
    averages: dict[str, float]  # Of the functions that have ever had a trace.


def collect(
    runner: problem_runner.ProblemRunner,
    how: settings.Collect,
    file_paths: Sequence[str],
    module_name: str,
    policy_path: str,
    plain: costs.Costs | None,
    averages: Mapping[str, float],
) -> FunctionTraces:
    """Compiles under a policy or the stand-in, and first plainly unless `plain` is known.

    A function's average starts at its plain cost, and never at the stand-in's, which is a guess.
    """
    plain = plain or runner.costs_by_function(file_paths, None, how.reward)[0]
    advisor = runner.advisor(file_paths, policy_path)
    steered, episode = runner.costs_by_function(file_paths, advisor, how.reward)
    names = {c: episodes.episode_name(runner.problem, c) for c in set(episode.contexts)}
    steps: dict[str, list[int]] = {}
    for index, context in enumerate(episode.contexts):
        steps.setdefault(names[context], []).append(index)
    moved, decay = dict(averages), how.moving_average_decay_rate
    rewards, parts = np.zeros(len(episode.contexts), np.float32), []
    for name, rows in steps.items():
        if name not in plain.costs or name not in steered.costs:
            continue  # It has no symbol to be measured by.
        average, cost = averages.get(name, plain.costs[name]), steered.costs[name]
        moved[name] = average * decay + cost * (1 - decay)
        rewards[rows] = costs.saving(average, cost, how.reward)
        described = traces.context(module_name, plain.sizes[name], steered.sizes[name])
        if how.reward == costs.SPILL_COST:
            described |= {"default_cost": float(plain.costs[name]), "policy_cost": float(cost)}
        described["function_name"] = os.fsencode(name)
        parts.append((rows, described))
    whole = runner.trace(episode, advisor) | {traces.REWARD: rewards} if parts else {}
    return FunctionTraces(traces.encode_parts(whole, parts), plain, steered, moved)
