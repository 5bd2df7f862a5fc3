"""Finds the features that a policy can take, which only a compile shows for a user's runner."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol
from compiler_opt.rl import compilation_runner, problem_runner
from compiler_opt.rl import workspace as workspaces

_Specs = Sequence[protocol.TensorSpec]


def features(workspace: workspaces.LearningWorkspace, executor: executors.Executor) -> _Specs:
    """Those of the first module that has decisions."""
    if (runner := workspace.own_runner) is None:
        return workspace.support.true_features
    name, problem = type(runner).__name__, workspace.problem
    lists, added = _first_trace(workspace, executor)
    if problem.decision not in {spec.name for spec in lists}:
        raise errors.Error(
            f"{name}'s traces have no list {problem.decision}, so a policy has nothing to decide. "
            "Give the class a `problem`, and take its decisions with `self.decider`."
        )
    recorded = [spec for spec in lists if spec.name not in traces.not_features(problem)]
    if not isinstance(runner, problem_runner.ProblemRunner):
        return recorded
    given = [*workspace.support.true_features, *added]
    if late := {spec.name for spec in recorded} - {spec.name for spec in given}:
        progress.say(
            f"warning: {name} adds {', '.join(sorted(late))} once the compile is over, which is "
            "too late for a policy. Return it from `extra_features` to learn from it."
        )
    return given


def _first_trace(
    workspace: workspaces.LearningWorkspace, executor: executors.Executor
) -> tuple[_Specs, _Specs]:
    modules, runner = workspace.corpus.largest_first(), workspace.runner()
    with fan_out.FanOut(executor, "probe", len(modules)) as stage:
        for module in modules:
            task = functools.partial(_lists, runner, module.file_paths)
            for _, (lists, added) in list(stage.run([(module, task)])):
                if lists:
                    return lists, added
            stage.check(workspace.compiling.max_failure_share)
    raise errors.Error(f"{type(runner).__name__} gave no trace for any module of the corpus.")


def _lists(
    runner: compilation_runner.CompilationRunner, file_paths: Sequence[str]
) -> tuple[_Specs, _Specs]:
    """All the lists of a module's trace, and those from `extra_features`."""
    trace, _ = compilation_runner.run(runner, file_paths, "")
    added = runner.added_features if isinstance(runner, problem_runner.ProblemRunner) else ()
    return specs_of(trace) if compilation_runner.length(trace) else (), added


def specs_of(trace: Any) -> _Specs:
    """The numeric lists of a runner's trace, as they are stored."""
    if not isinstance(trace, Mapping):
        return traces.lists_of(trace)
    return [
        protocol.TensorSpec(name, "float" if rows.dtype.kind == "f" else "int64_t", (rows[0].size,))
        for name, rows in sorted(trace.items())
        if len(rows)
    ]
