"""Data for cloning, PPO and DQN: a round of whole compiles under a policy, into a snapshot."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.policies import network
from compiler_opt.rl import costs, function_rewards, function_traces
from compiler_opt.training import settings
from compiler_opt.training.context import Context
from compiler_opt.training.corpora import Member, sample_by_size
from compiler_opt.training.position import Position

_STRAGGLER_SHARE = 0.2
_LEAST_PATIENCE_SECONDS = 2


class _Job(NamedTuple):
    members: Sequence[Member]
    policy: str  # A directory, checked against every corpus's compiler.
    seed: int | None = None  # None is greedy.
    patience: float | None = None


class CompileRounds:
    def __init__(self, context: Context, reward: str = "module") -> None:
        if reward == "function":
            advice = "Set Ppo.reward or Dqn.reward to 'module'."
            context.workspaces[0].require_sizes("the reward 'function'", advice)
        self._context, self._corpora = context, context.corpora
        self._function_sizes: dict[Member, Mapping[str, int]] = {}  # Under the heuristic.
        self._plain_costs: dict[Member, costs.Costs] = {}
        self._is_per_function = context.workspaces[0].is_by_function

    def collect_all(self, path: str, policy_path: str, position: Position) -> None:
        """Every module once, greedily."""
        members = self._corpora.training + self._corpora.held_out
        collect = self._of_functions if self._is_per_function else self._by_module
        traces = collect(_Job(members, self._corpora.checked_policy(policy_path)), Position())
        position.compiles += len(members)
        self._corpora.write(path, traces, position)

    def sample(self, policy: network.Network, position: Position, how: settings.Ppo) -> list[str]:
        """Compiles some training modules, sampling, and updates the averages in `position`.

        Returns the snapshots of the rounds that are kept, this one last.
        """
        context = self._context
        path = context.directory.round_path(position.round + 1)
        context.on_chief(lambda: self._sample(path, context.stored(policy), position, how))
        return sorted({*context.directory.keep_rounds(how.snapshots_kept), path})

    def _sample(self, path: str, policy_path: str, position: Position, how: settings.Ppo) -> None:
        generator, sizes = self._corpora.generator(position), position.sizes
        useful = [m for m in self._corpora.training if sizes.get(m.key, [1])[0]]
        members = sample_by_size(useful, how.modules_per_round, how.size_buckets, generator)
        collect = self._credited_by_function if how.reward == "function" else self._by_module
        collect = self._of_functions if self._is_per_function else collect
        policy, seed = self._corpora.checked_policy(policy_path), generator.getrandbits(32)
        traces = collect(_Job(members, policy, seed, how.straggler_patience), position)
        position.compiles += len(members)
        self._corpora.write(path, traces, position)

    def _by_module(self, job: _Job, position: Position) -> list[bytes]:
        runners = [workspace.runner(job.seed) for workspace in self._corpora.workspaces]
        tasks = {
            member: functools.partial(
                runners[member.corpus_index].collect_data,
                member.module.file_paths,
                job.policy,
                *position.sizes.get(member.key, (None, None)),
                module_name=member.name,
            )
            for member in job.members
        }
        traces = []
        for member, (trace, default, average, _) in self._run(tasks, job.patience):
            traces.append(trace)
            position.sizes[member.key] = [default, average]
        return traces

    def _credited_by_function(self, job: _Job, position: Position) -> list[bytes]:
        tasks = {
            member: functools.partial(
                function_rewards.collect,
                self._corpora.workspaces[member.corpus_index].problem_runner(job.seed),
                member.module.file_paths,
                job.policy,
                member.name,
                self._function_sizes.get(member),
            )
            for member in job.members
        }
        traces = []
        for member, (trace, function_sizes) in self._run(tasks, job.patience):
            self._function_sizes[member] = function_sizes
            traces.append(trace)
            if not trace:
                position.sizes[member.key] = [0, 0]  # It is not drawn again.
        return traces

    def _of_functions(self, job: _Job, position: Position) -> list[bytes]:
        """For a problem whose episodes are functions."""
        workspaces = self._corpora.workspaces
        tasks = {
            member: functools.partial(
                function_traces.collect,
                workspaces[member.corpus_index].problem_runner(job.seed),
                workspaces[0].collecting,
                member.module.file_paths,
                member.name,
                job.policy,
                self._plain_costs.get(member),
                position.averages.get(member.key, {}),
            )
            for member in job.members
        }
        traces = []
        for member, measured in self._run(tasks, job.patience):
            self._plain_costs[member], position.averages[member.key] = (
                measured.plain,
                measured.averages,
            )
            traces += measured.serialized
            if not measured.averages:
                position.sizes[member.key] = [0, 0]
        return traces

    def _run(
        self, tasks: Mapping[Member, executors.Task], patience: float | None
    ) -> Iterator[tuple[Member, Any]]:
        """Once most are done, the rest get `patience` times the time so far."""
        most = math.ceil(len(tasks) * (1 - _STRAGGLER_SHARE))
        started, deadline, results = time.monotonic(), [math.inf], {}
        with fan_out.FanOut(self._corpora.executor, "collect", len(tasks)) as stage:
            for member, result in stage.run(tasks.items(), deadline=lambda: deadline[0]):
                results[member] = result
                if patience is not None and stage.finished >= most and math.isinf(deadline[0]):
                    now = time.monotonic()
                    deadline[0] = now + max(patience * (now - started), _LEAST_PATIENCE_SECONDS)
        return self._corpora.succeeded(list(tasks), results, stage)
