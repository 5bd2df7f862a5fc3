"""Measured flips as traces, to learn from.

Each step is a decision that a flip made. Its `reward` is its share of the bytes that the flip
saved, and is negative if the other answer was better; `object_reward` is the same in object bytes.
`shared_reward` is this module's part of the functions that it stopped calling, and that other
modules keep in the binary. Some decisions that were not flipped come too, with rewards of 0. The
steps are not consecutive, so each carries its own `history`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import numpy as np

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, overruling
from compiler_opt.compiling.setting import Setting
from compiler_opt.data import trace
from compiler_opt.policies import inputs
from compiler_opt.problems import inlining
from compiler_opt.shrink.search import credit, flips, unit_climb

_MAX_STEPS_PER_FLIP = 4
_UNFLIPPED_PER_STEP = 1.5
_LISTS = (trace.REWARD, trace.OBJECT_REWARD, trace.SHARED_REWARD)


def encode(
    climb: unit_climb.UnitClimb,
    effects: Sequence[credit.Effect[flips.Flip]],
    before: compiled.CompiledModule,
    observed: overruling.Observed,
) -> list[bytes]:
    """Returns one trace, or none if no flip was measured alone."""
    job, episode = climb.job, observed.episode
    rewards = _rewards(effects, before, observed, job.size_model)
    if not rewards:
        return []
    flipped = {flip.setting for effect in effects for flip in effect.flips}
    others = [
        index
        for index, (_, call) in enumerate(observed.order)
        if call.site_rule not in flipped and call.callee_rule not in flipped
    ]
    count = min(len(others), int(_UNFLIPPED_PER_STEP * len(rewards)))
    rewards |= dict.fromkeys(climb.random.sample(others, count), np.zeros(len(_LISTS)))
    rows = sorted(rewards)
    whole = trace.from_episode(episode, inlining.INLINING)
    features = np.hstack([whole[spec.name] for spec in episode.header.features])
    whole[trace.HISTORY] = inputs.running_mean(inputs.squash(features))
    steps = {name: values[rows] for name, values in whole.items()}
    steps.update(zip(_LISTS, np.array([rewards[row] for row in rows]).T, strict=True))
    steps[trace.IS_C] = np.full(len(rows), job.policy_module.is_c)
    steps[trace.IS_LINK] = np.full(len(rows), False)
    context = trace.context(job.size_model.module, before.object_size, observed.code.object_size)
    return [trace.encode(steps, context)]


def _rewards(
    effects: Sequence[credit.Effect[flips.Flip]],
    before: compiled.CompiledModule,
    observed: overruling.Observed,
    size_model: link_model.SizeModel,
) -> dict[int, np.ndarray]:
    """By decision, its share of the bytes that its flip saved, as each of `_LISTS` counts them."""
    alone = {effect.flips[0].setting: effect for effect in effects if len(effect.flips) == 1}
    steps: dict[Setting, list[int]] = {}
    for index, (_, call) in enumerate(observed.order):
        for key in (call.site_rule, call.callee_rule):
            if key in alone and alone[key].flips[0].answer == call.inlined:
                steps.setdefault(key, []).append(index)
    rewards: dict[int, np.ndarray] = {}
    for key, (first, *later) in steps.items():
        effect, count = alone[key], 1 + len(later)
        old, new = (
            sum(code.pieces[name].size for name in effect.names if name in code.pieces)
            for code in (before, observed.code)
        )
        shared = shared_part(effect.names, before, observed.code, size_model.other_users)
        linked = effect.gain / len(size_model.binaries or [None])
        gains = np.array([linked, old - new, shared])
        # A policy that takes the first step tends to take the rest, so that one weighs most.
        rewards[first] = gains / count**0.5
        if effect.gain > 0:  # A loser's later steps may be making the best of it.
            rewards |= dict.fromkeys(later[: _MAX_STEPS_PER_FLIP - 1], gains / count)
    return rewards


def shared_part(
    names: Set[str],
    before: compiled.CompiledModule,
    after: compiled.CompiledModule,
    other_users: Mapping[str, int],
) -> float:
    """A module's even part of the shared functions that left its object, less those that came.

    Such a function goes once all its callers have inlined it, so no one module's flip shows a gain.
    """
    return sum(
        sign * (piece.size + piece.link_overhead) / (1 + other_users[name])
        for sign, has, lacks in ((1, before, after), (-1, after, before))
        for name in sorted(names)
        if other_users.get(name) and name not in lacks.pieces and (piece := has.pieces.get(name))
    )
