"""Settings for training. docs/settings.md describes each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from compiler_opt.base import settings
from compiler_opt.data.snapshot import options
from compiler_opt.training import catalogue

_Group = TypeVar("_Group")


@settings.group
class Train:
    """What every algorithm shares."""

    agent: str | Callable | None = settings.among(None, catalogue.modules)
    network: Callable | None = None
    rounds: int | None = settings.within(None, 1)
    batch_size: int = settings.within(512, 1)
    hidden_units: Sequence[int] | None = None
    held_out_share: float = settings.within(0.15, 0, 0.9)
    gradient_clipping: float = settings.within(5.0, 1e-9)
    excluded_features: Sequence[str] = ()
    jit_compile: bool = True
    starts_from_clone: bool = True


@settings.group
class Cloning:
    """For cloning, whether alone, before PPO or to distil a policy."""

    steps_per_round: int = settings.within(500, 1)
    learning_rate: float = settings.within(4e-3, 0)
    learning_rate_decay: float = settings.within(0.85, 0, 1)


@settings.group
class Ppo:
    """For PPO, which fills in those that are None. Imitation draws from the same `size_buckets`."""

    reward: Literal[None, "module", "function"] = None
    modules_per_round: int = settings.within(48, 1)
    size_buckets: int = settings.within(8, 1)
    straggler_patience: float | None = settings.within(0.5, 0)
    steps_per_round: int | None = settings.within(None, 1)
    rounds_per_evaluation: int = settings.within(5, 1)
    snapshots_kept: int = settings.within(3, 1)
    learning_rate: float | None = settings.within(None, 0)
    learning_rate_decay: float | None = settings.within(None, 0, 1)
    importance_ratio_clipping: float | None = settings.within(None, 0)
    entropy_regularization: float | None = settings.within(None, 0)
    initial_exploration: float | None = settings.within(None, 0, 0.45)


@settings.group
class Imitation:
    """For imitation."""

    first_round_modules: int = settings.within(12, 1)
    modules_per_round: int = settings.within(400, 1)
    compiles_per_module: int = settings.within(5, 2)
    steps_per_round: int = settings.within(2000, 1)
    snapshots_kept: int = settings.within(20, 1)
    learning_rate: float = settings.within(2e-3, 0)
    learning_rate_decay: float = settings.within(0.8, 0, 1)
    weight_decay: float = settings.within(3e-3, 0)
    max_bytes_at_stake: float = settings.within(200.0, 1)
    unmeasured_bytes: float = settings.within(1.0, 0)
    object_share: float = settings.within(0.7, 0, 1)
    uses_history: bool = False
    uses_language: bool = True
    margin: float = settings.within(0.0, 0)
    refusal_margin: float = settings.within(6.0, 0)
    shared_share: float = settings.within(0.0, 0, 1)
    max_survivor_cost: float | None = settings.within(None, 0)


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """All that a training run is told, apart from how its corpora compile."""

    train: Train = Train()
    cloning: Cloning = Cloning()
    ppo: Ppo = Ppo()
    imitation: Imitation = Imitation()
    snapshot: options.Snapshot = options.Snapshot()
    as_gin: str = ""  # Kept with the run, to repeat it.
    others: Sequence[object] = ()  # The groups that algorithms declare in their own files.

    def of(self, group: type[_Group]) -> _Group:
        """One of `others`, or its defaults."""
        return next((other for other in self.others if isinstance(other, group)), None) or group()
