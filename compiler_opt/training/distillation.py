"""Clones a policy into one that takes only what LLVM gives an embedded model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.training import dataset, initialisation, strategy
from compiler_opt.training.algorithms import cloning
from compiler_opt.training.context import FitContext
from compiler_opt.training.settings import RunSettings


def distil(context: FitContext, teacher: network.Network, data: dataset.Lanes) -> network.Network:
    """The student learns what the teacher decides on `data`'s inputs, which are the teacher's."""
    features = [spec for spec in teacher.features if spec.name != teacher.problem.default_feature]
    columns = [column for spec in features for column in teacher.inputs.columns(spec.name)]

    def relabel(table: dataset.Table) -> dataset.Table:
        return {
            "inputs": table["inputs"][:, columns],
            "decision": teacher.logits(table["inputs"]).argmax(axis=1).astype(np.int32),
            "weight": np.ones_like(table["weight"]),
        }

    lessons = data.map(relabel)
    inputs = network_inputs.Inputs(tuple(features), problem=teacher.problem)
    student = initialisation.fresh_network(context, inputs, lessons)
    return cloning.clone(context, student, lessons)


def from_snapshots(
    teacher: network.Network, paths: Sequence[str], settings: RunSettings, seed: int
) -> network.Network:
    """Distils on the observations in snapshots, whoever took their decisions."""
    placement = strategy.create()
    data = dataset.load(
        placement, paths, settings.snapshot, teacher.inputs, dataset.decisions_taken
    )
    return distil(
        FitContext(placement, settings, teacher.problem, teacher.features, seed), teacher, data
    )
