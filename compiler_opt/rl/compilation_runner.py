"""Turns one compile into a trace with its reward. Every command takes its costs from here."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler_opt import errors
from compiler_opt.base import files, user_code
from compiler_opt.compiling import module_compiler
from compiler_opt.data import trace as traces
from compiler_opt.llvm import objects, process
from compiler_opt.problems import catalogue
from compiler_opt.problems import problem as problems
from compiler_opt.rl import costs
from compiler_opt.rl import decider as deciders
from compiler_opt.rl.exploration import Exploration


class RewardedTrace(NamedTuple):
    """The three "rewards" are costs, such as sizes in bytes, so lower is better."""

    serialized_sequence_example: bytes
    default_reward: float
    moving_average_reward: float
    policy_reward: float


NOTHING_TO_LEARN = RewardedTrace(b"", 0, 0, 0)


@dataclasses.dataclass(frozen=True)
class Orders:
    """What a command tells a runner once it is built, so that no subclass need pass it on."""

    compiler: module_compiler.ModuleCompiler
    size_tool: str | None = None  # With none, sizes are read in process.
    cost: Callable[[str], float] | None = None
    seed: int | None = None  # With one, a policy's decisions are sampled.
    exploration: Exploration | None = None  # Only of compiles that are traced.
    problem: problems.Problem | None = None
    call_sites: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.problem is not None:
            catalogue.add(self.problem)  # A policy's files have only its name.

    def seed_for(self, digest: Callable[[], str]) -> int | None:
        """Of a stream that depends only on the seed and on the module with that digest."""
        return None if self.seed is None else _mixed(self.seed, digest())

    def exploration_for(self, digest: Callable[[], str]) -> Exploration | None:
        """With such a seed."""
        how = self.exploration
        return how and Exploration(how.chance, _mixed(how.seed, digest()))


def _mixed(seed: int, digest: str) -> int:
    return int(hashlib.sha256(f"{seed} {digest}".encode()).hexdigest(), 16)


class CompilationRunner:
    """The class to extend for a new optimisation: override `_compile_fn`."""

    problem: problems.Problem  # What it decides. For `decider`, a subclass sets a Choice.
    _has_measured = False

    def __init__(
        self,
        clang_path: str | None,
        llvm_size_path: str | None,
        launcher_path: str | None = None,
        moving_average_decay_rate: float = 1,
    ) -> None:
        if not 0 <= moving_average_decay_rate <= 1:
            raise ValueError(
                f"moving_average_decay_rate is {moving_average_decay_rate}, and must be 0 to 1."
            )
        self._clang_path = clang_path
        self._llvm_size_path = llvm_size_path
        self._launcher_path = launcher_path
        self._moving_average_decay_rate = moving_average_decay_rate
        compiler = module_compiler.ModuleCompiler(clang_path or "clang", launcher_path)
        self._orders = Orders(compiler, llvm_size_path)

    def collect_data(
        self,
        file_paths: Sequence[str],
        tf_policy_path: str,
        default_reward: float | None,
        moving_average_reward: float | None,
        *,
        module_name: str | None = None,
    ) -> RewardedTrace:
        """Compiles a module under a policy, and rewards it against the moving average.

        Args:
          file_paths: The module's bitcode and command, and its ThinLTO index if it has one.
          tf_policy_path: A policy directory, or '' for clang's heuristic.
          default_reward: The cost under the heuristic, or None to measure it.
          moving_average_reward: The average cost so far. It starts at the default cost.
          module_name: For the trace's context. By default, the bitcode's base name.

        Raises:
          subprocess.CalledProcessError: The compiler failed.
        """
        compiled = None
        if default_reward is None:
            is_apart = bool(tf_policy_path or _explores(self)) or not self._traces_the_default()
            first = run(self, file_paths, "", reward_only=is_apart)
            default_reward = moving_average_reward = first[1]
            compiled = None if is_apart else first
        if not default_reward:
            return NOTHING_TO_LEARN
        average = moving_average_reward or default_reward
        trace, cost = compiled or run(self, file_paths, tf_policy_path)
        steps = length(trace)
        if not steps:
            return NOTHING_TO_LEARN
        name = module_name or os.path.basename(file_paths[0]).removesuffix(".bc")
        context = traces.context(name, default_reward, cost)
        decay = self._moving_average_decay_rate
        return RewardedTrace(
            _serialize(trace, steps, costs.saving(average, cost), context),
            default_reward,
            average * decay + cost * (1 - decay),
            cost,
        )

    def _compile_fn(
        self, file_paths: Sequence[str], tf_policy_path: str, reward_only: bool
    ) -> tuple[Any, float]:
        """Compiles a module, and returns its trace and its cost.

        The trace is a `tf.train.SequenceExample`, or a dict of arrays with one row per decision.
        With `reward_only` it is not used, and may be None.
        """
        raise NotImplementedError(f"{type(self).__name__} must override _compile_fn.")

    def decider(self, file_paths: Sequence[str], tf_policy_path: str) -> deciders.Decider:
        """Takes one compile's decisions: by the policy, if any, exploring as the run needs."""
        problem: Any = self._orders.problem or getattr(self, "problem", None)
        orders, digest = self._orders, functools.partial(files.digest, file_paths[0])
        seed, exploration = orders.seed_for(digest), orders.exploration_for(digest)
        return deciders.Decider(problem, tf_policy_path, seed, exploration)

    def compile_command(self, file_paths: Sequence[str]) -> list[str]:
        """The `clang -cc1` command that compiles a module as its build does, less `-o FILE`."""
        return self._orders.compiler.command(file_paths)

    def run_tool(self, command: Sequence[str]) -> str:
        """Runs a program within a compile's deadline and memory cap, and returns its output."""
        done = process.run(list(map(os.fspath, command)), self._orders.compiler.limits)
        return done.stdout.decode(errors="replace")

    def object_cost(self, object_path: str) -> float:
        """What `Collect.cost` makes of an object file, or if that is unset, its text size."""
        self._has_measured = True
        if (cost := self._orders.cost) is None:
            return objects.text_size(object_path, self._orders.size_tool)
        return checked_cost(cost(object_path), cost)

    def _traces_the_default(self) -> bool:
        """Whether a compile with no policy costs the same when its decisions are recorded."""
        return True


def give_orders(runner: CompilationRunner, **changes: Any) -> None:
    """Changes some fields of a runner's `Orders`."""
    runner._orders = dataclasses.replace(runner._orders, **changes)


def run(
    runner: CompilationRunner,
    file_paths: Sequence[str],
    policy_path: str,
    reward_only: bool = False,
) -> tuple[Any, float]:
    """One compile's trace and cost, once they are known to be such."""
    if reward_only and _explores(runner):
        give_orders(runner := copy.copy(runner), exploration=None)
    runner._has_measured, name = False, type(runner).__name__
    if getattr(runner._compile_fn, "__func__", None) is CompilationRunner._compile_fn:
        raise errors.Error(f"{name} must override _compile_fn, which gives a compile's cost.")
    result = runner._compile_fn(file_paths, policy_path, reward_only=reward_only)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise errors.Error(f"{name}._compile_fn returned {result!r:.80}, and not (trace, cost).")
    trace, cost = None if reward_only else result[0], checked_cost(result[1], runner)
    if cost and not runner._has_measured and _has_cost(runner):
        raise errors.Error(
            f"Collect.cost is set, and {name} measures by itself. Have its _compile_fn return "
            "self.object_cost(OBJECT_PATH), or unset Collect.cost."
        )
    return _checked(trace, name), cost


def _has_cost(runner: CompilationRunner) -> bool:
    # One that the user builds and calls by hand may have skipped our __init__.
    return hasattr(runner, "_orders") and runner._orders.cost is not None


def _explores(runner: CompilationRunner) -> bool:
    return hasattr(runner, "_orders") and runner._orders.exploration is not None


def checked_cost(cost: Any, giver: object) -> float:
    """A cost from the user's code, as a plain number."""
    plain = cost.item() if isinstance(cost, np.generic | np.ndarray) and cost.size == 1 else cost
    if not isinstance(plain, numbers.Real) or not math.isfinite(plain):
        raise errors.ObjectError(
            f"{user_code.name_of(giver)} gave the cost {cost!r:.80}. It must be a finite number."
        )
    return int(plain) if isinstance(plain, int) else float(plain)


def _checked(trace: Any, giver: str) -> Any:
    if trace is None or hasattr(trace, "feature_lists"):
        return trace
    try:
        lists = {name: np.asarray(steps) for name, steps in trace.items()}
        kinds = dict.fromkeys(traces.CALL_SITE, "biufO")
        if all(
            isinstance(n, str) and v.ndim and v.dtype.kind in kinds.get(n, "biuf")
            for n, v in lists.items()
        ):
            return lists
    except (AttributeError, ValueError):
        pass
    raise errors.Error(
        f"{giver} returned the trace {trace!r:.200}. A trace is a tf.train.SequenceExample, or a "
        "dict of arrays of numbers, with one row for each decision."
    )


def length(trace: Any) -> int:
    """The number of decisions in what `run` returned."""
    if not trace:
        return 0
    if isinstance(trace, Mapping):
        lists = trace
    else:
        lists = {name: steps.feature for name, steps in trace.feature_lists.feature_list.items()}
    return max((len(steps) for name, steps in lists.items() if name != traces.REWARD), default=0)


def _serialize(trace: Any, steps: int, reward: float, context: traces.Context) -> bytes:
    rewards = {traces.REWARD: np.full(steps, reward, np.float32)}
    if isinstance(trace, Mapping):
        return traces.encode({**trace, **rewards}, context)
    example = type(trace)()
    example.CopyFrom(trace)
    example.MergeFromString(traces.encode(rewards, context))  # Replaces entries of the same name.
    return example.SerializeToString(deterministic=True)
