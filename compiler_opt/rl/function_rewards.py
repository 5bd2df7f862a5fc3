"""Rewards each decision by the functions that it can change, and not by its whole module."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from compiler_opt import errors
from compiler_opt.compiling import compiled, module_unit, overruling
from compiler_opt.data import trace as traces
from compiler_opt.llvm import process
from compiler_opt.rl import problem_runner
from compiler_opt.rl import workspace as workspaces

_MAX_BYTES = 200
_COST_OF_A_CALL, _MOST_COST = 25, 2000  # The last call to a local function has a bonus far above.
# Puts these rewards on the scale of a whole module's, where 0.01 is a typical gain.
_BYTES_PER_UNIT = 4000


class FunctionTrace(NamedTuple):
    """A serialized trace, and each function's size under the heuristic."""

    trace: bytes  # Empty if the module has no decisions.
    plain_sizes: Mapping[str, int]


def _sizes(code: compiled.CompiledModule) -> dict[str, int]:
    return {name: piece.size for name, piece in code.pieces.items()}


def is_possible(workspace: workspaces.LearningWorkspace) -> bool:
    """Whether a corpus's costs are those of objects whose functions can be told apart."""
    if workspace.own_measure or workspace.is_linked:
        return False
    runner = workspace.problem_runner()
    for module in reversed(workspace.corpus.largest_first()):
        try:
            with runner.compile(module.file_paths, None) as done:
                done.pieces()
            return True
        except errors.ObjectError:
            return False
        except (process.ToolError, errors.CorpusError):
            continue  # The rounds report it.
    return False


def _shares(
    order: Sequence[tuple[str, compiled.Call]],
    hosts: Mapping[str, Set[str]],
    before: Mapping[str, int],
    after: Mapping[str, int],
) -> np.ndarray:
    """Each function's saving goes to the decisions around it that differ from the heuristic's.

    The others changed nothing, so to them it would only be noise. A function that came or went did
    so by the calls to it. Any other changed by the calls in it, each by about its cost.
    """
    calls_to: dict[str, dict[int, float]] = collections.defaultdict(dict)
    calls_in: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for index, (caller, call) in enumerate(order):
        if call.inlined != call.heuristic:
            calls_to[call.callee][index] = 1
            for name in (caller, *hosts.get(caller, ())):
                calls_in[name][index] = min(abs(call.cost), _MOST_COST) + _COST_OF_A_CALL
    saved = np.zeros(len(order))
    for name in sorted(before.keys() ^ after.keys() | calls_in.keys()):
        weights = calls_to[name] if (name in before) != (name in after) else {}
        weights = weights or calls_in[name]
        unit = (before.get(name, 0) - after.get(name, 0)) / (sum(weights.values()) or 1)
        saved[list(weights)] += unit * np.array(list(weights.values()))
    return saved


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
    # Each decision gets a reward of its own here, so each can be sampled alone.
    advisor = runner.advisor(file_paths, policy_path, samples_by_kind=False)
    unit = overruling.ChannelUnit(functools.partial(runner.compile, file_paths), lambda: advisor)
    unit.measure({})
    observed = unit.last
    if not observed.order:
        return FunctionTrace(b"", plain_sizes)
    sizes = _sizes(observed.code)
    saved = _shares(observed.order, compiled.hosts(observed.code), plain_sizes, sizes)
    trace = runner.trace(observed.episode, advisor)
    trace[traces.IS_C] = np.full(len(saved), runner.is_c(file_paths))
    trace[traces.REWARD] = np.clip(saved, -_MAX_BYTES, _MAX_BYTES) / _BYTES_PER_UNIT
    context = traces.context(module_name, sum(plain_sizes.values()), sum(sizes.values()))
    return FunctionTrace(traces.encode(trace, context), plain_sizes)
