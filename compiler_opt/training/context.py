"""What an algorithm is given: where it runs, its data, its settings and its directory."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from compiler_opt import errors
from compiler_opt.compiling.workers import executors
from compiler_opt.data.snapshot import options
from compiler_opt.llvm import protocol
from compiler_opt.policies import graph, loading, network, storage
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.problems import problem as problems
from compiler_opt.rl import own_runner
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.training import dataset, run_directory, strategy
from compiler_opt.training.corpora import Corpora
from compiler_opt.training.settings import RunSettings
from compiler_opt.training.validation import Validation


@dataclasses.dataclass(frozen=True)
class FitContext:
    """Enough to fit a network to data that is in memory."""

    placement: strategy.Placement
    settings: RunSettings
    problem: problems.Problem
    features: Sequence[protocol.TensorSpec]  # Those in the data.
    seed: int = 0

    def design(self, width: int) -> graph.Design | None:
        """`Train.network`'s, for inputs of some width."""
        if (chosen := self.settings.train.network) is None:
            return None
        made = own_runner.build("Train.network", chosen) if isinstance(chosen, type) else chosen
        return graph.record(functools.partial(own_runner.build, "Train.network", made), width)

    def has_design(self, policy: network.Network) -> bool:
        """Whether a network is `Train.network`'s. With that unset, any is."""
        design, shapes = self.design(len(policy.mean)), [k.shape for k, _ in policy.layers[:-1]]
        return design is None or (design.graph, design.shapes) == (policy.graph, shapes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context(FitContext):
    """A run learns from `snapshot_paths`, or if there are none, by compiling `workspaces`."""

    directory: run_directory.RunDirectory
    deadline: float = math.inf  # On time.monotonic's clock.
    snapshot_paths: Sequence[str] = ()
    workspaces: Sequence[LearningWorkspace] = ()
    executor: executors.Executor = dataclasses.field(default_factory=executors.InlineExecutor)
    given_policy_path: str = ""  # Empty for the heuristic.
    validation: Sequence[
        LearningWorkspace
    ] = ()  # These judge rounds, in place of held-out modules.
    originals: Mapping[str, str] = dataclasses.field(default_factory=dict)  # See held_out.py.

    @functools.cached_property
    def corpora(self) -> Corpora:
        share = 0 if self.validation else self.settings.train.held_out_share
        return Corpora(
            self.workspaces, self.executor, self.seed, share, self._snapshot_options, self.originals
        )

    @functools.cached_property
    def judges(self) -> Corpora | Validation:
        return Validation(self.validation, self.executor) if self.validation else self.corpora

    @property
    def _snapshot_options(self) -> options.Snapshot:
        chosen = self.settings.snapshot
        if self.snapshot_paths:
            return chosen
        # The run's own snapshots are where its directory says.
        return dataclasses.replace(chosen, snapshot_name=None, reader_path_prefix="")

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def on_chief(self, work: Callable[[], object]) -> None:
        """Runs `work` in the chief. The other processes wait, and then see the files it wrote."""
        self._together(work if self.placement.is_chief else None, self.directory.upload)
        self._together(self.directory.download)

    def _together(self, *steps: Callable[[], object] | None) -> None:
        """A barrier after some steps. If they fail in one process, all processes stop."""
        failed = True
        try:
            for step in filter(None, steps):
                step()
            failed = False
        finally:
            failed = bool(self.placement.sum(np.array([float(failed)]))[0])
        if failed:
            raise errors.TrainingError("another process of this run stopped. Its output says why.")

    def warm_network(self) -> network.Network | None:
        """The given policy, if its weights are of a kind that can be trained further."""
        given = loading.load(path, self.problem) if (path := self.given_policy_path) else None
        return given if isinstance(given, network.Network) and self.has_design(given) else None

    def stored(self, policy: network.Network) -> str:
        """Puts a policy where compiles can load it, until the next call."""
        path = os.path.join(self.directory.path, "current")
        storage.save(policy, path)
        return path

    def load(
        self, paths: Sequence[str], inputs: network_inputs.Inputs, examples: dataset.Examples
    ) -> dataset.Lanes:
        """Reads this process's share of some snapshots."""
        data = dataset.load(
            self.placement, paths, self._snapshot_options, inputs, examples, self.originals
        )
        if not len(data):
            raise errors.TrainingError(f"{paths[-1]} holds no decisions to learn from.")
        return data
