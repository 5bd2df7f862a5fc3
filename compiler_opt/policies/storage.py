"""A network's files.

`weights.npz` has `mean`, `scale`, `kernel_N` and `bias_N`. The input is `(row - mean) / scale`,
for a row as `inputs.py` makes it, and the layers are ReLU unless the description has a `graph`.
"""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import protocol
from compiler_opt.policies import network as networks
from compiler_opt.policies.interface import DESCRIPTION, VOCABULARY, WEIGHTS
from compiler_opt.problems import catalogue, choice, inlining
from compiler_opt.problems import problem as problems

FORMAT_VERSION = 4
# For each earlier version, what the next one added.
_IMPLIED: dict[int, dict[str, object]] = {
    1: {"uses_language": False, "refusal_margin": 0},
    2: {
        "problem": "inlining",
        "uses_link": False,
        "uses_vocabulary": False,
        "max_survivor_cost": None,
    },
    3: {"actions": 0, "graph": ()},
}
_DAMAGE = (
    *(OSError, EOFError, LookupError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error, AttributeError, errors.Error),
)


def save(network: networks.Network, path: str) -> None:
    """Writes a network into a directory."""
    arrays: dict[str, Any] = {"mean": network.mean, "scale": network.scale}
    for index, (kernel, bias) in enumerate(network.layers):
        arrays |= {f"kernel_{index}": kernel, f"bias_{index}": bias}
    content = io.BytesIO()
    np.savez(content, **{name: array.astype(np.float32) for name, array in arrays.items()})
    files.write_atomically(os.path.join(path, WEIGHTS), content.getvalue())
    problem = network.problem
    if problem.vocabulary:
        files.write_atomically(os.path.join(path, VOCABULARY), problem.vocabulary)
    description = {
        "format_version": FORMAT_VERSION,
        "problem": problem.name,
        "uses_link": network.uses_link,
        "uses_vocabulary": bool(problem.vocabulary),
        "max_survivor_cost": network.max_survivor_cost,
        "actions": 0 if problem.has_channel else problem.choices,
        "graph": network.graph,
        "features": [spec.to_json() for spec in network.features],
        "num_layers": len(network.layers),
        "uses_history": network.uses_history,
        "uses_language": network.uses_language,
        "margin": network.margin,
        "refusal_margin": network.refusal_margin,
        "provenance": network.provenance,
    }
    files.write_json(os.path.join(path, DESCRIPTION), description)


def _problem(description: dict[str, Any], path: str) -> problems.Problem:
    name, actions = str(description.get("problem")), description.get("actions")
    try:
        return choice.Choice(name, actions) if actions else catalogue.named(name)
    except errors.Error as error:
        raise errors.PolicyError(f"the policy in {path} cannot be used: {error}") from None


def load(path: str) -> networks.Network:
    """Reads a network of any released version, and checks that it runs."""
    description_path = os.path.join(path, DESCRIPTION)
    description = files.read_json(description_path, errors.PolicyError)
    files.check_version(description, FORMAT_VERSION, description_path, errors.PolicyError)
    for version in range(description["format_version"], FORMAT_VERSION):
        description |= _IMPLIED[version]
    problem = _problem(description, path)
    try:
        if description["uses_vocabulary"]:
            problem = inlining.with_vocabulary(os.path.join(path, VOCABULARY))
        limit = description.get("max_survivor_cost")
        with np.load(os.path.join(path, WEIGHTS), allow_pickle=False) as arrays:
            network = networks.Network(
                tuple(map(protocol.TensorSpec.from_json, description["features"])),
                arrays["mean"],
                arrays["scale"],
                tuple(
                    (arrays[f"kernel_{index}"], arrays[f"bias_{index}"])
                    for index in range(description["num_layers"])
                ),
                bool(description["uses_history"]),
                float(description["margin"]),
                description.get("provenance", {}),
                bool(description["uses_language"]),
                float(description["refusal_margin"]),
                problem,
                bool(description["uses_link"]),
                None if limit is None else float(limit),
                tuple(map(tuple, description["graph"])),
            )
        width, count = network.inputs.shape[-1:], problem.outputs
        shapes = [(network.mean.shape, width), (network.scale.shape, width)]
        shapes += [(bias.shape, kernel.shape[1:]) for kernel, bias in network.layers]
        shapes.append((network.layers[-1][1].shape, (count,)))
        if any(actual != wanted for actual, wanted in shapes):
            raise ValueError("its arrays do not fit together")
        with np.errstate(all="ignore"):
            if not np.isfinite(network.logits(np.ones((1, *network.inputs.shape)))).all():
                raise ValueError("the network does not give finite logits")
    except _DAMAGE as error:
        raise errors.PolicyError(
            f"the policy in {path} is damaged ({DESCRIPTION} or {WEIGHTS}): {error}"
        ) from None
    return network
