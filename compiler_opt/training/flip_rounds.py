"""Imitation's data: a round of flips of the current policy's decisions, into a snapshot."""

from __future__ import annotations

import functools
import math
import time
from typing import Any

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled
from compiler_opt.compiling.policy_module import PolicyModule
from compiler_opt.compiling.workers import fan_out
from compiler_opt.rl.link_runner import PolicyLink
from compiler_opt.shrink.search import exploration, unit_climb, unit_state
from compiler_opt.shrink.search import program as programs
from compiler_opt.training import settings
from compiler_opt.training.corpora import Corpora, Member, sample_by_size
from compiler_opt.training.position import Position
from compiler_opt.training.validation import survey


class FlipRounds:
    """Rounds start small and double, so that a young policy's worst habits are soon corrected."""

    def __init__(self, corpora: Corpora, how: settings.Imitation, size_buckets: int) -> None:
        self._corpora, self._how, self._size_buckets = corpora, how, size_buckets
        # By corpus; None if it has no binary.
        self._surveys: dict[int, programs.Program | None] = {}
        self._states: dict[Member, unit_state.UnitState] = {}  # Of modules that no survey has.

    def measure(self, path: str, policy_path: str, position: Position, seconds: float) -> None:
        how, deadline = self._how, time.monotonic() + seconds
        count = min(how.first_round_modules << position.round, how.modules_per_round)
        most = min(how.modules_per_round, len(self._corpora.training))
        traces = self._flips(count, policy_path, position, deadline)
        while not traces and not position.round and count < most:
            count = min(2 * count, how.modules_per_round)  # Many modules have no decisions.
            traces = self._flips(count, policy_path, position, deadline)
        # Once every flip has been measured, the earlier rounds' are still there to learn from.
        if traces or not position.round:
            self._corpora.write(path, traces, position)

    def _flips(
        self, count: int, policy_path: str, position: Position, deadline: float
    ) -> list[bytes]:
        corpora, how = self._corpora, self._how
        generator = corpora.generator(position)
        chosen = sample_by_size(corpora.training, count, self._size_buckets, generator)
        # A survey compiles every module, which the first small rounds are not worth.
        is_small = count < how.modules_per_round
        if not is_small or count * how.compiles_per_module >= len(corpora.training):
            for index in sorted({member.corpus_index for member in chosen} - self._surveys.keys()):
                self._surveys[index] = surveyed = survey(
                    corpora.workspaces[index], corpora.executor
                )
                position.compiles += surveyed.compiles if surveyed else 0
        directory = corpora.checked_policy(policy_path)
        jobs = {m: job for m in chosen if (job := self._job(m, directory))}
        tasks = {
            member: functools.partial(
                exploration.explore, job, how.compiles_per_module, generator.getrandbits(32)
            )
            for member, job in jobs.items()
        }
        results: dict[Member, Any] = {}
        with fan_out.FanOut(corpora.executor, "measure", len(tasks)) as stage:
            for member, result in stage.run(
                tasks.items(), deadline=lambda: deadline if stage.finished else math.inf
            ):
                results[member] = result
        traces = []
        for member, (state, measured) in corpora.succeeded(list(tasks), results, stage):
            position.compiles += state.compiles - jobs[member].state.compiles
            if surveyed := self._surveys.get(member.corpus_index):
                surveyed.set_state(member.module.name, state)
            else:
                self._states[member] = state
            traces += measured
        return traces

    def _job(self, member: Member, directory: str) -> unit_climb.Job | None:
        """None for a module that is known not to reach a binary."""
        workspace, name = self._corpora.workspaces[member.corpus_index], member.module.name
        workspace.support.require_default()
        if surveyed := self._surveys.get(member.corpus_index):
            return surveyed.job(name, directory) if surveyed.counts(name) else None
        state = self._states.get(member) or unit_state.UnitState(compiled.CompiledModule({}, {}))
        given = workspace.module_compiler, workspace.problem, member.module.file_paths, directory
        module = PolicyModule(*given)
        if workspace.is_linked:
            module = PolicyLink(*given, runner=workspace.problem_runner())
        size_model = link_model.SizeModel(name, None, {})
        return unit_climb.Job(module.channel_unit(), size_model, state, module)
