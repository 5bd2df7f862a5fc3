"""Compiles under a network with noise added to its weights, and then taken away."""

from __future__ import annotations

import dataclasses
import tempfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt.compiling import episodes
from compiler_opt.llvm import session
from compiler_opt.policies import network, storage
from compiler_opt.rl import compilation_runner, problem_runner


def flat(policy: network.Network) -> np.ndarray:
    """A network's weights as one vector."""
    return np.concatenate([array.ravel() for layer in policy.layers for array in layer])


def with_weights(policy: network.Network, weights: np.ndarray) -> network.Network:
    """The network with such a vector as its weights."""
    layers, start = [], 0
    for kernel, bias in policy.layers:
        middle, end = start + kernel.size, start + kernel.size + bias.size
        layers.append((weights[start:middle].reshape(kernel.shape), weights[middle:end]))
        start = end
    return dataclasses.replace(policy, layers=tuple(layers))


def noise(seed: int, episode: str, size: int) -> np.ndarray:
    """An episode's standard normal vector, which any process can draw again."""
    generator = np.random.default_rng([seed, zlib.crc32(episode.encode(errors="replace"))])
    return generator.standard_normal(size, np.float32)


class Pair(NamedTuple):
    """What an episode cost with its noise added, and with it taken away."""

    added: float
    subtracted: float


def measure_module(
    runner: compilation_runner.CompilationRunner,
    file_paths: Sequence[str],
    policy_path: str,
    deviations: np.ndarray,
    seed: int,
) -> dict[str, Pair]:
    """Two compiles of a module that is one episode, or one if it has no decisions."""
    policy = storage.load(policy_path)
    outcomes: list[float] = []
    weights = flat(policy)
    for sign in (1, -1):
        moved = with_weights(policy, weights + sign * deviations * noise(seed, "", len(weights)))
        # As files, since a runner of the user's may read them itself.
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            storage.save(moved, directory)
            trace, cost = compilation_runner.run(runner, file_paths, directory, bool(outcomes))
        if not outcomes and not compilation_runner.length(trace):
            return {}
        outcomes.append(cost)
    return {"": Pair(*outcomes)}


def measure_functions(
    runner: problem_runner.ProblemRunner,
    file_paths: Sequence[str],
    policy_path: str,
    deviations: np.ndarray,
    seed: int,
    reward: str,
) -> dict[str, Pair]:
    """Two compiles of a module whose episodes are functions. Each gets its own noise."""
    policy, is_c = storage.load(policy_path), runner.is_c(file_paths)
    weights = flat(policy)

    def side(sign: int) -> dict[str, float]:
        def advisor(episode: str) -> session.Advisor:
            moved = weights + sign * deviations * noise(seed, episode, len(weights))
            return with_weights(policy, moved).advisor(is_c=is_c, is_link=runner.is_link)

        switch = episodes.ByEpisode(runner.problem, advisor)
        by_function = runner.costs_by_function(file_paths, switch, reward)[0].costs
        return {episode: by_function[episode] for episode in switch.seen if episode in by_function}

    added = side(1)
    subtracted = side(-1) if added else {}
    return {
        name: Pair(cost, subtracted[name]) for name, cost in added.items() if name in subtracted
    }
