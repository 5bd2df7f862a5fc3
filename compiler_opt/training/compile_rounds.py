"""A round of whole compiles under a policy, into a snapshot."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.policies import network
from compiler_opt.problems import inlining
from compiler_opt.rl import costs, function_rewards, function_traces
from compiler_opt.rl.exploration import Exploration, Watch
from compiler_opt.training.context import Context
from compiler_opt.training.corpora import Member, sample_by_size
from compiler_opt.training.position import Position

Reward = Literal["module", "function"]
_STRAGGLER_SHARE = 0.2
_LEAST_PATIENCE_SECONDS = 2
_EXPLORATION = 0.3  # Where Collect.exploration is 0. As in configs/explore.gin.


class _Job(NamedTuple):
    members: Sequence[Member]
    policy: str  # A directory, checked against every corpus's compiler.
    seed: int | None = None  # None is greedy.
    patience: float | None = None
    exploration: Exploration | None = None


def reward_for(context: Context, chosen: Reward | None) -> Reward:
    """Unless one is chosen: by function where the bytes of a module's functions are at hand."""
    if chosen:
        return chosen
    is_inlining = context.problem.name == inlining.INLINING.name and not context.snapshot_paths
    can_share = is_inlining and all(map(function_rewards.is_possible, context.workspaces))
    return "function" if can_share else "module"


class CompileRounds:
    """Collects a run's rounds. `Ppo`'s settings say how modules are drawn, for every algorithm."""

    def __init__(self, context: Context, reward: Reward = "module", *, warns: bool = True) -> None:
        """It `warns` if the first round explores nothing."""
        if reward == "function":
            advice = "Set Ppo.reward or Dqn.reward to 'module'."
            context.workspaces[0].require_sizes("the reward 'function'", advice)
        self._context, self._corpora = context, context.corpora
        self._function_sizes: dict[Member, Mapping[str, int]] = {}  # Under the heuristic.
        self._plain_costs: dict[Member, costs.Costs] = {}
        self._collect = self._credited_by_function if reward == "function" else self._by_module
        if context.workspaces[0].is_by_function:
            self._collect = self._of_functions
        self._watch = Watch(context.problem, "Raise the algorithm's exploration.")
        self._watch.is_done = not warns

    def collect_all(self, path: str, policy_path: str, position: Position) -> None:
        """Every module once, greedily."""
        members = self._corpora.training + self._corpora.held_out
        traces = self._collect(_Job(members, self._corpora.checked_policy(policy_path)), Position())
        position.compiles += len(members)
        self._corpora.write(path, traces, position)

    def sample(self, policy: network.Network, position: Position) -> list[str]:
        """Compiles some training modules, sampling the policy, and updates the moving averages.

        Returns the snapshots of the latest rounds, this one last.
        """
        return self._round(policy, position, 0, self._context.settings.ppo.snapshots_kept)

    def explore(
        self, policy: network.Network | None, position: Position, kept: int, chance: float = 0
    ) -> list[str]:
        """As `sample`, but explores around a policy's decisions, or with None, the start's."""
        chance = chance or self._context.workspaces[0].collecting.exploration or _EXPLORATION
        return self._round(policy, position, chance, kept)

    def _round(
        self, policy: network.Network | None, position: Position, chance: float, kept: int
    ) -> list[str]:
        context, corpora, how = self._context, self._corpora, self._context.settings.ppo
        path = context.directory.round_path(position.round + 1)

        def record() -> None:
            generator = corpora.generator(position)
            useful = [m for m in corpora.training if position.sizes.get(m.key, [1])[0]]
            members = sample_by_size(useful, how.modules_per_round, how.size_buckets, generator)
            stored = context.stored(policy) if policy else context.given_policy_path
            job = _Job(members, corpora.checked_policy(stored), patience=how.straggler_patience)
            seed = generator.getrandbits(32)
            job = (
                job._replace(exploration=Exploration(chance, seed))
                if chance
                else job._replace(seed=seed)
            )
            traces = self._collect(job, position)
            position.compiles += len(members)
            corpora.write(path, traces, position)
            self._watch.see(filter(None, traces))
            self._watch.finish()

        context.on_chief(record)
        return sorted({*context.directory.keep_rounds(kept), path})

    def _by_module(self, job: _Job, position: Position) -> list[bytes]:
        runners = [
            workspace.runner(job.seed, job.exploration) for workspace in self._corpora.workspaces
        ]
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
                self._corpora.workspaces[member.corpus_index].problem_runner(
                    job.seed, job.exploration
                ),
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
                workspaces[member.corpus_index].problem_runner(job.seed, job.exploration),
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
