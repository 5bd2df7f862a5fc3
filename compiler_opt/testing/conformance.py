"""What `collect`, `train` and `evaluate` rely on in a runner, a cost and a problem."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import files, settings
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus as corpora
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol
from compiler_opt.policies import inputs, network, storage
from compiler_opt.problems import problem as problems
from compiler_opt.problems import support
from compiler_opt.rl import compilation_runner, feature_probe, own_runner
from compiler_opt.rl.exploration import Exploration
from compiler_opt.rl.settings import Collect
from compiler_opt.rl.workspace import LearningWorkspace

Path = str | os.PathLike[str]
_MODULES, _SEEDS = 3, 16


def check_runner(runner: Any, data_path: Path, *, tolerance: float = 0.0) -> None:
    """Checks a class as for `Collect.runner`. `tolerance` is a noisy cost's share of error."""
    with _opened(data_path, runner=runner) as workspace:
        own_runner.check_portable("Collect.runner", workspace.own_runner)
        _check_decisions(workspace, tolerance)


def check_cost(cost: Any, data_path: Path, *, tolerance: float = 0.0) -> None:
    """Checks a function or a class as for `Collect.cost`."""
    with _opened(data_path, cost=cost) as workspace:
        own_runner.check_portable("Collect.cost", workspace.own_cost)
        runner, seen = workspace.problem_runner(), set()
        for module in workspace.corpus.largest_first()[: 4 * _MODULES]:
            with runner.compile(module.file_paths, None) as done:
                content = files.read_bytes(done.object_path)
                copy = shutil.copy(done.object_path, os.path.join(done.directory, "a copy.o"))
                seen.add(first := runner.object_cost(done.object_path))
                is_whole = os.path.isfile(done.object_path)
                _require(
                    is_whole and files.read_bytes(done.object_path) == content,
                    "the cost changes the object that it is given",
                )
                second = runner.object_cost(copy)
            _require(
                math.isclose(first, second, rel_tol=tolerance),
                f"two copies of {module.name}'s object cost {first} and {second}. If the cost is "
                "noisy, give a tolerance",
            )
        _require(any(seen), "every module costs 0, so none would be learned from")
        _require(
            len(seen) > 1 or len(workspace.corpus.modules) == 1,
            f"every module costs {min(seen)}",
        )


def check_problem(problem: Any, data_path: Path) -> None:
    """Checks a class as for `Collect.problem`, against the corpus's compiler."""
    with _opened(data_path, problem=problem) as workspace:
        own_runner.check_portable("Collect.problem", chosen := workspace.problem)
        workspace.support.require_default()
        count = inputs.Inputs(tuple(workspace.support.features), problem=chosen).actions
        meant = chosen.actions(np.array([chosen.advice(action) for action in range(count)]))
        _require(
            np.array_equal(meant, range(count)),
            f"`actions` must undo `advice`, and for the actions in turn gives {meant}",
        )
        _check_decisions(workspace, 0.0)


@contextlib.contextmanager
def _opened(data_path: Path, **chosen: Any) -> Iterator[LearningWorkspace]:
    """What a command would refuse fails a check, with the same words."""
    corpus = corpora.load(os.fspath(data_path))
    compiler = support.find_compiler(None, corpus.origin.get("compiler"))
    edits = settings.configured(corpora.FlagEdits)
    try:
        yield LearningWorkspace(
            corpus, compiler, collecting=Collect(**chosen), edits=edits
        ).with_problem()
    except errors.Error as error:
        raise AssertionError(str(error)) from error


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault + ".")


def _check_decisions(workspace: LearningWorkspace, tolerance: float) -> None:
    features = tuple(feature_probe.features(workspace, executors.InlineExecutor()))
    policies = [_linear(features, workspace.problem, gain) for gain in (1.0, -1.0, 0.0)]
    checked, is_steered, is_sampled = 0, False, False
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        paths = [os.path.join(directory, str(index)) for index in range(len(policies))]
        for policy, path in zip(policies, paths, strict=True):
            storage.save(policy, path)
        for module in workspace.corpus.largest_first():
            subject = _Subject(workspace, module, features, tolerance)
            if subject.check_default() is None:
                continue
            costs = list(map(subject.check_greedy, policies[:2], paths))
            is_sampled |= subject.check_sampling(policies[2], paths[2])
            # Not against the default cost, which may differ only because there is a policy at all.
            costs += [subject.check_exploring(paths[0], seed) for seed in range(2)]
            is_steered |= not math.isclose(min(costs), max(costs), rel_tol=tolerance)
            if (checked := checked + 1) >= _MODULES and is_steered:
                break
    _require(checked, "no module of the corpus has a decision")
    _require(
        is_steered,
        "the decisions change nothing: each module costs the same under opposite policies",
    )
    _require(is_sampled, f"{_SEEDS} seeds all give the same decisions")


def _linear(
    features: tuple[protocol.TensorSpec, ...], problem: problems.Problem, gain: float
) -> network.Network:
    """An untrained policy. With a gain of 0 it is as unsure as it can be."""
    (*_, width) = inputs.Inputs(features, problem=problem).shape
    kernel = gain * np.random.default_rng(0).normal(size=(width, problem.outputs)) / width
    layer = kernel.astype(np.float32), np.zeros(problem.outputs, np.float32)
    return network.Network(features, np.zeros(width), np.ones(width), (layer,), problem=problem)


class _Subject:
    """One module under a runner."""

    def __init__(
        self,
        workspace: LearningWorkspace,
        module: corpora.Module,
        features: Sequence[protocol.TensorSpec],
        tolerance: float,
    ) -> None:
        self._workspace, self._module, self._problem = workspace, module, workspace.problem
        self._features, self._tolerance = features, tolerance

    def check_default(self) -> float | None:
        """Returns the cost, or None if there are no decisions."""
        digest = self._module.digest()
        trace, cost = self._traced("")
        _require(self._module.digest() == digest, "the runner changes the corpus's files")
        if not trace:
            return None
        if self._workspace.runner()._traces_the_default():
            self._check_untraced("", cost)
        return cost

    def check_greedy(self, policy: network.Network, path: str) -> float:
        trace, cost = self._traced(path)
        self._check_untraced(path, cost)
        logits = self._logits(policy, trace)
        taken = self._problem.actions(trace[self._problem.decision][:, 0]).astype(int)
        _require(
            0 <= taken.min() and taken.max() < logits.shape[1],
            f"{self._module.name}'s trace has a decision that is none of the actions",
        )
        _require(
            np.allclose(logits[np.arange(len(taken)), taken], logits.max(1), 1e-4, 1e-4),
            f"the decisions in {self._module.name}'s trace are not the policy's for its features",
        )
        return cost

    def check_sampling(self, policy: network.Network, path: str) -> bool:
        """Returns whether seeds change the decisions."""
        first, name = self._traced(path, 0)[0], self._problem.decision
        expected, recorded = self._logits(policy, first), first.get(self._problem.logits_name)
        _require(
            recorded is not None and recorded.shape == expected.shape,
            "a sampled trace lacks the logits that it was drawn from, which PPO needs",
        )
        is_same = (
            np.array_equal(self._traced(path, seed)[0].get(name, ()), first[name])
            for seed in range(_SEEDS)
        )
        _require(next(is_same), f"one seed gives {self._module.name} different decisions")
        return not all(is_same)

    def check_exploring(self, path: str, seed: int) -> float:
        """Returns the cost with every decision changed that can be."""
        trace, cost = self._traced(path, exploration=Exploration(1.0, seed))
        _require(
            traces.EXPLORED in trace,
            "a trace lacks the list that says what was explored. Keep all of the lists of the "
            "`decider`'s trace, or of the base class's",
        )
        return cost

    def _logits(self, policy: network.Network, trace: traces.Trace) -> np.ndarray:
        _require(trace, f"{self._module.name} has a trace by default, and none under a policy")
        return policy.logits(policy.inputs.rows(trace))

    def _check_untraced(self, path: str, cost: float) -> None:
        runner, paths = self._workspace.runner(), self._module.file_paths
        _, again = compilation_runner.run(runner, paths, path, reward_only=True)
        _require(
            math.isclose(cost, again, rel_tol=self._tolerance),
            f"{self._module.name} costs {cost}, and {again} with reward_only. If the cost is "
            "noisy, give a tolerance",
        )

    def _traced(
        self, path: str, seed: int | None = None, exploration: Exploration | None = None
    ) -> tuple[traces.Trace, float]:
        runner, name = self._workspace.runner(seed, exploration), self._module.name
        given, cost = compilation_runner.run(runner, self._module.file_paths, path)
        if not (steps := compilation_runner.length(given)):
            return {}, cost
        lists = {key: rows for key, rows in _arrays(given).items() if key != traces.REWARD}
        for key, rows in lists.items():
            _require(len(rows) == steps, f"{name}'s {key} has {len(rows)} steps of {steps}")
        trace = {key: rows.reshape(steps, -1) for key, rows in lists.items()}
        widths = {spec.name: spec.size for spec in self._features} | {self._problem.decision: 1}
        for key, width in widths.items():
            _require(
                key in trace and trace[key].shape[1] == width,
                f"{name}'s trace lacks {key}, or has it in another length than other modules",
            )
        return trace, cost


def _arrays(trace: Any) -> Mapping[str, np.ndarray]:
    if isinstance(trace, Mapping):
        return trace
    return {
        name: np.array([getattr(step, step.WhichOneof("kind")).value for step in steps.feature])
        for name, steps in trace.feature_lists.feature_list.items()
    }
