"""Rewards each decision by the functions that it can change, and not by its whole module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt.compiling import compiled, module_unit
from compiler_opt.data import trace as traces
from compiler_opt.rl import problem_runner

_MAX_BYTES = 200
# Puts these rewards on the scale of a whole module's, where 0.01 is a typical gain.
_BYTES_PER_UNIT = 4000


class FunctionTrace(NamedTuple):
    """A serialized trace, and each function's size under the heuristic."""

    trace: bytes  # Empty if the module has no decisions.
    plain_sizes: Mapping[str, int]


def _sizes(code: compiled.CompiledModule) -> dict[str, int]:
    return {name: piece.size for name, piece in code.pieces.items()}


def collect(
    runner: problem_runner.ProblemRunner,
    file_paths: Sequence[str],
    policy_path: str,
    module_name: str,
    plain_sizes: Mapping[str, int] | None,
) -> FunctionTrace:
    """Compiles under a policy. `plain_sizes` is by function, and is measured if it is None."""
    plain_sizes = plain_sizes or _sizes(
        module_unit.ModuleUnit(runner.compiler, file_paths).measure({})
    )
    unit = runner.channel_unit(file_paths, policy_path)
    unit.measure({})
    observed = unit.last
    if not observed.order:
        return FunctionTrace(b"", plain_sizes)
    sizes, hosts = _sizes(observed.code), compiled.hosts(observed.code)
    saved = [
        sum(
            plain_sizes.get(name, 0) - sizes.get(name, 0)
            for name in {caller, call.callee, *hosts.get(caller, ())}
        )
        for caller, call in observed.order
    ]
    trace = traces.from_episode(observed.episode, runner.problem)
    trace |= traces.logits([call.preference for _, call in observed.order], runner.problem)
    trace[traces.IS_C] = np.full(len(saved), runner.is_c(file_paths))
    trace[traces.REWARD] = np.clip(saved, -_MAX_BYTES, _MAX_BYTES) / _BYTES_PER_UNIT
    context = traces.context(module_name, sum(plain_sizes.values()), sum(sizes.values()))
    return FunctionTrace(traces.encode(trace, context), plain_sizes)
