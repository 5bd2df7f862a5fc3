"""Online training's data: a round of compiles under the current policy, into a snapshot."""

from __future__ import annotations

import functools
import itertools
import math
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import options, writer
from compiler_opt.llvm import protocol
from compiler_opt.rl import collector, environment, evaluation, executors, failures
from compiler_opt.training import dataset, run_directory, settings
from compiler_opt.tuning import search

_STRAGGLER_SHARE = 0.2
_LEAST_PATIENCE_SECONDS = 2


class Member(NamedTuple):
    env: int
    module: corpora.Module
    key: str


def sample_by_size(
    members: Sequence[Member], count: int, buckets: int, generator: random.Random
) -> list[Member]:
    """Takes evenly from buckets of similar size, so that rounds cost alike. Largest first."""
    order = {member: rank for rank, member in enumerate(members)}
    edges = [len(members) * index // buckets for index in range(buckets + 1)]
    piles = [generator.sample(members[a:b], b - a) for a, b in itertools.pairwise(edges)]
    generator.shuffle(piles)
    dealt = [member for turn in itertools.zip_longest(*piles) for member in turn if member]
    return sorted(dealt[:count], key=order.__getitem__)


class Corpora:
    """The corpora of an online run, split into training and held-out modules."""

    def __init__(
        self, envs: Sequence[environment.Environment], executor: executors.Executor, seed: int
    ) -> None:
        self.envs, self._executor, self._seed = envs, executor, seed
        self.features = [
            protocol.TensorSpec.from_json(spec) for spec in collector.features(envs[0])
        ]
        members = [
            Member(index, module, env.key(module))
            for index, env in enumerate(envs)
            for module in env.corpus.modules
        ]
        members.sort(key=lambda member: -member.module.size())
        numbers = [dataset.lottery_number(os.fsencode(m.module.name)) for m in members]
        limit = dataset.held_out_below(settings.Train().held_out_share, min(numbers), max(numbers))
        self.training = [m for m, number in zip(members, numbers, strict=True) if number >= limit]
        self.held_out = [m for m, number in zip(members, numbers, strict=True) if number < limit]
        self.failures: dict[str, str] = {}
        self._explorers: dict[int, search.Search] = {}
        self._survey_compiles = 0

    def judge(self, policy_path: str) -> tuple[int, int]:
        """The held-out modules' default and policy sizes; all modules' if none is held out."""
        judged, default, size = self.held_out or self.training, 0, 0
        for index, env in enumerate(self.envs):
            if modules := [member.module for member in judged if member.env == index]:
                result = evaluation.evaluate(
                    env, self._executor, policy_path, modules, lenient=True
                )
                default, size = default + result["default_size"], size + result["policy_size"]
        if not default:
            raise errors.TrainingError("no held-out module could be compiled.")
        return default, size

    def collect_all(self, path: str, policy_path: str, position: run_directory.Position) -> None:
        """Every module once, greedily: what cloning learns from."""
        self._collect(path, self.training + self.held_out, policy_path, None, None, position)

    def collect_sample(self, path: str, policy_path: str, position: run_directory.Position) -> None:
        """A round of PPO. It updates the moving averages in `position`."""
        how, generator = settings.Ppo(), random.Random(f"{self._seed} {position.round}")
        useful = [m for m in self.training if position.sizes.get(m.key, [1])[0]]
        chosen = sample_by_size(useful, how.modules_per_round, how.size_buckets, generator)
        self._collect(
            path, chosen, policy_path, generator.getrandbits(32), how.straggler_patience, position
        )

    def _collect(
        self,
        path: str,
        members: Sequence[Member],
        policy_path: str,
        seed: int | None,
        patience: float | None,
        position: run_directory.Position,
    ) -> None:
        runners = [env.runner(seed) for env in self.envs]
        (policy_path, *_) = [env.checked_policy(policy_path) for env in self.envs]

        def task(member: Member) -> executors.Task:
            default, average = position.sizes.get(member.key, (None, None))
            return functools.partial(
                runners[member.env].collect_data,
                *(member.module.file_paths, policy_path, default, average),
                module_name=member.module.name,
            )

        started, deadline, results = time.monotonic(), [math.inf], {}
        tasks = ((member, task(member)) for member in members)
        for member, result in executors.fan_out(self._executor, tasks, lambda: deadline[0]):
            results[member] = result
            if patience is not None and len(results) == math.ceil(
                len(members) * (1 - _STRAGGLER_SHARE)
            ):
                now = time.monotonic()
                deadline[0] = now + max(patience * (now - started), _LEAST_PATIENCE_SECONDS)
        position.compiles += len(members)
        traces = []
        for member, (trace, default, average, _) in self._succeeded(members, results):
            traces.append(trace)
            position.sizes[member.key] = [default, average]
        self._write(path, traces, position)

    def measure_flips(
        self, path: str, policy_path: str, position: run_directory.Position, seconds: float
    ) -> None:
        """A round of imitation. Gains are link-aware where a corpus knows its binaries."""
        deadline = time.monotonic() + seconds
        how, generator = settings.Imitation(), random.Random(f"{self._seed} {position.round}")
        chosen = sample_by_size(
            self.training, how.modules_per_round, settings.Ppo().size_buckets, generator
        )
        jobs = {}
        for member in chosen:
            directory = self.envs[member.env].checked_policy(policy_path)
            explorer, seed = self._explorer(member.env), generator.getrandbits(32)
            if job := explorer.exploration(
                member.module.name, directory, how.compiles_per_module, seed
            ):
                jobs[member] = job
        results: dict[Member, Any] = {}
        with progress.Progress("measure", len(jobs), "modules") as bar:
            for member, result in executors.fan_out(
                self._executor, jobs.items(), lambda: deadline if results else math.inf
            ):
                results[member] = result
                bar.advance()
        traces = []
        for member, (state, measured) in self._succeeded(list(jobs), results):
            position.compiles += state.compiles - jobs[member].state.compiles
            self._explorers[member.env].follow(member.module.name, state)
            traces += measured
        position.compiles += self._survey_compiles
        self._survey_compiles = 0
        # Once every flip has been measured, the earlier rounds' are still there to learn from.
        if traces or not position.round:
            self._write(path, traces, position)

    def _succeeded(
        self, members: Sequence[Member], results: Mapping[Member, Any]
    ) -> Iterator[tuple[Member, Any]]:
        """In the members' order, so that training does not depend on which worker was quicker."""
        failed = failures.Failures(len(members))
        for member in filter(results.__contains__, members):
            if isinstance(result := results[member], executors.Failure):
                failed.add(member.module.name, result)
                self.failures[member.module.name] = result.message
            else:
                yield member, result
        failed.check()

    def _explorer(self, index: int) -> search.Search:
        if index not in self._explorers:
            env = self.envs[index]
            env.compiler.require_heuristic()
            binaries = env.corpus.origin.get("binaries", [])
            if not all(map(os.path.exists, binaries)):
                progress.say(f"warning: {env.corpus.path}'s binary is gone; counting object bytes.")
                binaries = []
            explorer = search.Search(
                env.corpus, env.inlining_runner(), self._executor, search.Budget()
            )
            explorer.survey(binaries)
            self._explorers[index] = explorer
            self._survey_compiles += explorer.compiles
        return self._explorers[index]

    def _write(self, path: str, traces: Sequence[bytes], position: run_directory.Position) -> None:
        if not any(traces):
            raise errors.TrainingError(
                f"round {position.round + 1} gave no inlining decisions to learn from. "
                "Is the corpus built with -Oz or -Os?"
            )
        with writer.Writer(path, os.urandom(16).hex(), options.Snapshot()) as run:
            for trace in filter(None, traces):
                run.add(trace)
            features = [spec.to_json() for spec in self.features]
            run.commit({"made_by": "train", "round": position.round + 1, "features": features})
