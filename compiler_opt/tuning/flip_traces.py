"""Measured flips as traces, to learn from.

Each step is a decision that a flip made. Its `reward` is the bytes that deciding so saved, and is
negative if the other answer was better. A few decisions that were not flipped come too, with a
reward of 0. The steps are not consecutive, so each carries its own `history`.
"""

from __future__ import annotations

import os
import random
from collections.abc import Sequence

import numpy as np

from compiler_opt.data import trace as traces
from compiler_opt.rl import network
from compiler_opt.tuning import credit, flips

_MAX_STEPS_PER_FLIP = 4


def encode(
    module: str,
    observed: flips.Observed,
    effects: Sequence[credit.Effect],
    before: flips.Build,
    generator: random.Random,
) -> list[bytes]:
    """Returns one trace, or none if no flip was measured alone."""
    alone = {effect.flips[0].key: effect for effect in effects if len(effect.flips) == 1}
    steps: dict[str, list[int]] = {}
    for index, (_, call) in enumerate(observed.order):
        for key in (call.call_key, call.callee_key):
            if key in alone and alone[key].flips[0].answer == call.inlined:
                steps.setdefault(key, []).append(index)
    rewards = {}
    for key, indices in steps.items():
        gain = alone[key].gain
        # After a losing flip's first step, the later ones may be making the best of it.
        indices = indices[:_MAX_STEPS_PER_FLIP] if gain > 0 else indices[:1]
        rewards |= dict.fromkeys(
            indices, gain / len(indices) if gain > 0 else gain / len(steps[key])
        )
    if not rewards:
        return []
    flipped = {flip.key for effect in effects for flip in effect.flips}
    others = [
        index
        for index, (_, call) in enumerate(observed.order)
        if call.call_key not in flipped and call.callee_key not in flipped
    ]
    rewards |= dict.fromkeys(generator.sample(others, min(len(others), len(rewards) // 2)), 0.0)
    rows, episode = sorted(rewards), observed.episode
    whole = traces.from_observations(episode.header, episode.observations)
    whole[traces.HISTORY] = network.running_mean(network.squash(np.hstack(list(whole.values()))))
    whole[traces.DECISION] = np.array(episode.decisions, np.int64)
    trace = {name: values[rows] for name, values in whole.items()}
    trace[traces.REWARD] = np.array([rewards[row] for row in rows], np.float32)
    context: dict[str, bytes | int] = {
        "module_name": os.fsencode(module),
        "default_size": before.object_size,
        "policy_size": observed.build.object_size,
    }
    return [traces.encode(trace, context)]
