"""Measured flips as traces, to learn from.

Each step is a decision that a flip made. Its `reward` is the bytes that deciding so saved, and is
negative if the other answer was better; `object_reward` is the same in object bytes. A few
decisions that were not flipped come too, with a reward of 0. The steps are not consecutive, so
each carries its own `history`.
"""

from __future__ import annotations

import os
import random
from collections.abc import Sequence

import numpy as np

from compiler_opt.data import trace as traces
from compiler_opt.rl import network
from compiler_opt.tuning import credit, flips, link_model

_MAX_STEPS_PER_FLIP = 4


def encode(
    scale: link_model.Scale,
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
    rewards: dict[int, np.ndarray] = {}
    for key, indices in steps.items():
        effect = alone[key]
        old, new = (
            sum(build.pieces[name].size for name in effect.names if name in build.pieces)
            for build in (before, observed.build)
        )
        gains = np.array([effect.gain / len(scale.binaries or [None]), old - new]) / len(indices)
        # After a losing flip's first step, the later ones may be making the best of it.
        rewards |= dict.fromkeys(indices[: _MAX_STEPS_PER_FLIP if effect.gain > 0 else 1], gains)
    if not rewards:
        return []
    flipped = {flip.key for effect in effects for flip in effect.flips}
    others = [
        index
        for index, (_, call) in enumerate(observed.order)
        if call.call_key not in flipped and call.callee_key not in flipped
    ]
    rewards |= dict.fromkeys(
        generator.sample(others, min(len(others), len(rewards) // 2)), np.zeros(2)
    )
    rows, episode = sorted(rewards), observed.episode
    whole = traces.from_observations(episode.header, episode.observations)
    whole[traces.HISTORY] = network.running_mean(network.squash(np.hstack(list(whole.values()))))
    whole[traces.DECISION] = np.array(episode.decisions, np.int64)
    trace = {name: values[rows] for name, values in whole.items()}
    trace[traces.REWARD], trace[traces.OBJECT_REWARD] = np.array([rewards[row] for row in rows]).T
    context: dict[str, bytes | int] = {
        "module_name": os.fsencode(scale.module),
        "default_size": before.object_size,
        "policy_size": observed.build.object_size,
    }
    return [traces.encode(trace, context)]
