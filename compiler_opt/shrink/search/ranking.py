"""Guesses what each flip and option will save, so that the promising are tried first.

A small network for each has learned that from measured trials. tools/benchmark/ranker.py trains
them.
"""

from __future__ import annotations

import functools
import json
import os
import random
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from compiler_opt.base import files
from compiler_opt.policies import inputs, network
from compiler_opt.shrink.search import flips

PATH = os.path.join(os.path.dirname(__file__), "ranking.json")
FLIPS, OPTIONS = "flips", "options"
# Of a guess's logarithm. Rounding hides most differences between workers' processors.
_LIMIT, _DIGITS = 12, 4


def rows(descriptions: Sequence[Mapping[str, float]], names: Sequence[str]) -> np.ndarray:
    """A network's inputs. What a description does not have is 0."""
    raw = [[description.get(name, 0) for name in names] for description in descriptions]
    return inputs.squash(np.array(raw, float).reshape(-1, len(names)))


@functools.cache
def _network(kind: str) -> tuple[list[str], list[list[np.ndarray]]]:
    stored = json.loads(files.read_bytes(PATH))[kind]
    return stored["inputs"], [list(map(np.array, layer)) for layer in stored["layers"]]


def expected_gains(kind: str, descriptions: Sequence[Mapping[str, float]]) -> list[float]:
    """The bytes that trying each is expected to save. A loser is not kept, so it counts as 0."""
    names, layers = _network(kind)
    logarithms = network.forward(rows(descriptions, names), layers)[:, 0]
    return list(np.exp(logarithms.clip(-_LIMIT, _LIMIT).round(_DIGITS)).tolist())


def uncertainty(flip: flips.Flip) -> float:
    """How much a flip would teach the policy.

    It looks only at what the policy sees. Choosing by `expected_gains` would hide from it the
    flips that lose for reasons it cannot see, and so teach it that they win.
    """
    call = flip.sites[0][1]
    return (0.2 if call.heuristic else 1.0) / (1 + call.preference**2 / 4)


def best_first(candidates: Iterable[flips.Flip], generator: random.Random) -> list[flips.Flip]:
    """A flip with a wide footprint keeps others out of its compile, so it must gain more."""
    return sorted(
        candidates,
        key=lambda flip: (
            -flip.expected_gain / len(flip.footprint) ** 0.5 * generator.uniform(1, 1.1)
        ),
    )


def shuffled(candidates: Iterable[flips.Flip], generator: random.Random) -> list[flips.Flip]:
    """In a random order, weighted by expected gain."""
    return sorted(candidates, key=lambda flip: generator.expovariate(flip.expected_gain))
