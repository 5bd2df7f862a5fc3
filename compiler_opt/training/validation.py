"""Judges a policy on whole programs that it is not trained on, by the bytes that they link."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Sequence

from compiler_opt.base import progress
from compiler_opt.compiling import compiled, overruling, survivors
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.policies import loading
from compiler_opt.rl import evaluation, problem_runner
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.shrink.search import module_program, unit_state
from compiler_opt.shrink.search import program as programs


def is_linked(workspace: LearningWorkspace) -> bool:
    """Whether a corpus is judged by linked bytes, and not by those of its objects."""
    binaries = workspace.corpus.origin.get("binaries", [])
    has_model = bool(binaries) and not workspace.own_measure
    return workspace.is_linked or (has_model and all(map(os.path.exists, binaries)))


def survey(workspace: LearningWorkspace, executor: executors.Executor) -> programs.Program | None:
    """A model of a corpus's binaries. None if it has none, or if its LTO links make them."""
    if workspace.own_measure:
        return None  # The model knows only bytes.
    binaries = [] if workspace.is_linked else workspace.corpus.origin.get("binaries", [])
    if binaries and not is_linked(workspace):
        progress.say(f"warning: {workspace.corpus.path}'s binary is gone; counting object bytes.")
        return None
    if not binaries:
        return None
    program = module_program.ModuleProgram(workspace, binaries)
    program.compile_plain(executor)
    return program


def _under(
    runner: problem_runner.ProblemRunner,
    file_paths: Sequence[str],
    policy_path: str,
    plain_size: int,
) -> unit_state.UnitState | None:
    """As the launcher compiles without guards. None where it would keep the plain object."""
    if (policy := loading.load(policy_path)).max_survivor_cost is None:
        with runner.compile(file_paths, runner.advisor(file_paths, policy_path)) as done:
            return unit_state.UnitState(compiled.CompiledModule({}, done.pieces()))
    unit = runner.channel_unit(file_paths, policy_path)
    if lost := survivors.calls(policy, code := unit.measure({})):
        code = unit.measure({call.callee_rule: overruling.HEURISTIC for call in lost})
    return unit_state.UnitState(code) if code.object_size < plain_size else None


def linked_sizes(
    workspace: LearningWorkspace,
    executor: executors.Executor,
    program: programs.Program,
    policy_path: str,
) -> tuple[float, float]:
    """A surveyed corpus's linked bytes, by default and as predicted under a policy."""
    runner, directory = workspace.problem_runner(), workspace.checked_policy(policy_path)
    tasks = {
        name: functools.partial(
            _under, runner, target.module.file_paths, directory, target.plain.object_size
        )
        for name, target in program.targets.items()
        if program.counts(name)
    }
    with fan_out.FanOut(executor, "validate", len(tasks)) as stage:
        states = dict(stage.run(tasks.items(), name=str))
    stage.check(workspace.compiling.max_failure_share)
    for name in tasks:
        program.set_state(
            name, states.get(name) or unit_state.UnitState(program.targets[name].plain)
        )
    return program.default_size, program.default_size - program.saved


class Validation:
    """Each corpus counts alike, whatever its size."""

    def __init__(
        self, workspaces: Sequence[LearningWorkspace], executor: executors.Executor
    ) -> None:
        self._executor = executor
        self._corpora = [(workspace, survey(workspace, executor)) for workspace in workspaces]

    def sizes_under(self, policy_path: str) -> tuple[float, float]:
        """The corpora's default size, and that times the geometric mean of their ratios."""
        sizes = [
            linked_sizes(workspace, self._executor, program, policy_path)
            if program
            else evaluation.totals(evaluation.evaluate(workspace, self._executor, policy_path))
            for workspace, program in self._corpora
        ]
        default = sum(before for before, _ in sizes)
        if any(min(pair) < 0 for pair in sizes):
            return default, sum(after for _, after in sizes)  # A user's costs have no such mean.
        ratios = (after / before if before and after else 1 for before, after in sizes)
        return default, default * statistics.geometric_mean(ratios)
