"""An online run's corpora: which modules train and which judge, and a round's snapshot."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compiler_opt import errors
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data import corpus
from compiler_opt.data.snapshot import options, writer
from compiler_opt.rl import collector, evaluation
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.training import held_out
from compiler_opt.training.position import Position


class Member(NamedTuple):
    """A module of one of the corpora."""

    corpus_index: int
    module: corpus.Module
    key: str

    @property
    def name(self) -> str:
        return self.module.name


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
    """Their modules, largest first, split into `training` and `held_out`."""

    def __init__(
        self,
        workspaces: Sequence[LearningWorkspace],
        executor: executors.Executor,
        seed: int,
        held_out_share: float,
        snapshot_options: options.Snapshot,
        originals: Mapping[str, str] | None = None,
    ) -> None:
        self.workspaces, self.executor, self._seed = workspaces, executor, seed
        self._snapshot_options = snapshot_options
        members = [
            Member(index, module, workspace.key(module))
            for index, workspace in enumerate(workspaces)
            for module in workspace.corpus.modules
        ]
        members.sort(key=lambda member: -member.module.size())
        names = ((originals or {}).get(member.name, member.name) for member in members)
        numbers = [held_out.lottery_number(os.fsencode(name)) for name in names]
        limit = held_out.limit(held_out_share, min(numbers), max(numbers))
        self.training = [m for m, number in zip(members, numbers, strict=True) if number >= limit]
        self.held_out = [m for m, number in zip(members, numbers, strict=True) if number < limit]
        self.failures: dict[str, str] = {}

    def generator(self, position: Position) -> random.Random:
        """A round's random choices, which are the same when a run resumes."""
        return random.Random(f"{self._seed} {position.round}")

    def sizes_under(self, policy_path: str) -> tuple[float, float]:
        """Default and policy costs of the held-out modules, or else of all."""
        judged, default, size = self.held_out or self.training, 0.0, 0.0
        for index, workspace in enumerate(self.workspaces):
            if modules := [member.module for member in judged if member.corpus_index == index]:
                result = evaluation.evaluate(
                    workspace, self.executor, policy_path, modules, lenient=True
                )
                before, after = evaluation.totals(result)
                default, size = default + before, size + after
        if not default:
            raise errors.TrainingError("no held-out module could be compiled, or has any cost.")
        return default, size

    def checked_policy(self, policy_path: str) -> str:
        """The policy's directory, if every corpus's compiler can run it."""
        return [workspace.checked_policy(policy_path) for workspace in self.workspaces][0]

    def succeeded(
        self, members: Sequence[Member], results: Mapping[Member, Any], stage: fan_out.FanOut
    ) -> Iterator[tuple[Member, Any]]:
        """In the members' order, so that training does not depend on which worker was quicker."""
        self.failures |= {failure["name"]: failure["message"] for failure in stage.failures}
        stage.check(self.workspaces[0].compiling.max_failure_share)
        return ((member, results[member]) for member in members if member in results)

    def write(self, path: str, traces: Sequence[bytes], position: Position) -> None:
        """Commits a round's traces as a snapshot."""
        if not any(traces):
            raise errors.TrainingError(
                f"round {position.round + 1} gave no {self.workspaces[0].problem.name} decisions "
                "to learn from. Is the corpus built with -Oz or -Os?"
            )
        with writer.Writer(path, os.urandom(16).hex(), self._snapshot_options) as run:
            for trace in filter(None, traces):
                run.add(trace)
            first = self.workspaces[0]
            described: dict[str, Any] = {
                "problem": first.problem.name,
                "features": collector.features(first),
            }
            if not first.problem.has_channel:
                described["actions"] = first.problem.choices
            run.commit({"made_by": "train", "round": position.round + 1, **described})
