"""The network that a run starts with: its inputs, their normalisation and its first weights."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from compiler_opt import errors
from compiler_opt.llvm import protocol
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.training import dataset
from compiler_opt.training.context import FitContext

SMALL_NETWORK = (32,)  # One reward for each compile cannot teach a larger one.


def allowed_features(context: FitContext) -> tuple[protocol.TensorSpec, ...]:
    given, excluded = context.features, set(context.settings.train.excluded_features)
    if unknown := excluded - {spec.name for spec in given}:
        raise errors.TrainingError(
            f"Train.excluded_features has unknown features: {sorted(unknown)}"
        )
    if context.problem.mask_feature in excluded:
        raise errors.TrainingError("Train.excluded_features has the mask, which a policy needs.")
    return tuple(spec for spec in given if spec.name not in excluded)


def embeddable_inputs(context: FitContext) -> network_inputs.Inputs:
    """The allowed features, less the compiler's own decision."""
    features, default = allowed_features(context), context.problem.default_feature
    kept = tuple(spec for spec in features if spec.name != default)
    return network_inputs.Inputs(kept, problem=context.problem)


def local_inputs(context: FitContext) -> network_inputs.Inputs:
    """For learning from one reward for each compile.

    Module-wide features would let a network tell modules apart, and learn their rewards by heart.
    """
    problem, features = context.problem, allowed_features(context)
    kept = tuple(spec for spec in features if spec.name not in problem.module_wide_features)
    return network_inputs.Inputs(kept, uses_language=problem.uses_language, problem=problem)


def initial_layers(widths: Sequence[int], seed: int) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Those of a plain network, from its input's width to its output's."""
    return drawn_layers(list(itertools.pairwise(widths)), seed)


def drawn_layers(
    shapes: Sequence[tuple[int, ...]], seed: int
) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Drawn with NumPy, so that every process and strategy starts from the same weights."""
    generator = np.random.default_rng(seed)
    kernels = [generator.normal(0, (2 / a) ** 0.5, (a, b)) for a, b in shapes]
    kernels[-1] *= 0.1
    return tuple((k.astype(np.float32), np.zeros(k.shape[1], np.float32)) for k in kernels)


def fresh_network(
    context: FitContext,
    inputs: network_inputs.Inputs,
    data: dataset.Lanes,
    usual_hidden_units: Sequence[int] = (64, 64),
) -> network.Network:
    """Random weights, over inputs that are normalised for `data`."""
    mean, scale = data.moments()
    if inputs.candidates:
        mean[-1], scale[-1] = 0, 1  # The mask must stay 0 or 1.
    hidden, problem = context.settings.train.hidden_units, context.problem
    hidden = usual_hidden_units if hidden is None else hidden
    if min(hidden, default=1) < 1:
        raise errors.TrainingError("Train.hidden_units must all be at least 1.")
    if design := context.design(len(mean)):
        layers = drawn_layers([*design.shapes, (design.width, problem.outputs)], context.seed)
    else:
        layers = initial_layers([len(mean), *hidden, problem.outputs], context.seed)
    fresh = network.Network(
        inputs.features,
        mean,
        scale,
        layers,
        inputs.uses_history,
        uses_language=inputs.uses_language,
        problem=problem,
        uses_link=inputs.uses_link,
        graph=design.graph if design else (),
    )
    with np.errstate(all="ignore"):
        probes = np.stack([np.ones_like(mean), mean + scale, mean - scale])
        if design and not np.isfinite(fresh.outputs(probes)).all():
            raise errors.TrainingError(
                "Train.network gives numbers that are not finite. Its input may be 0 or negative, "
                "so guard each division, root and logarithm."
            )
    return fresh


def without_margins(policy: network.Network) -> network.Network:
    """Margins are added to a trained network, and no loss knows of them."""
    return dataclasses.replace(policy, margin=0.0, refusal_margin=0.0, max_survivor_cost=None)
