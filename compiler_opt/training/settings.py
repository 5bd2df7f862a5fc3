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
    learning_rate_decay: float = settings.within(0.85, 0, 1)  # For each round.


@settings.group
class Ppo:
    """For PPO, which fills in those that are None. Imitation draws from the same `size_buckets`."""

    # "function" shares each function's saving among the decisions around it that differ from the
    # heuristic's. It is the default for inlining by size in ELF or Mach-O objects. "module" is one
    # reward for a compile, as in MLGO, and the default for all else.
    reward: Literal[None, "module", "function"] = None
    # DQN and credit take this too, and the patience.
    modules_per_round: int = settings.within(48, 1)
    size_buckets: int = settings.within(8, 1)  # Modules are drawn evenly from them.
    # When 80% of a round is done, the rest get this share of the time so far, and at least 2 s.
    # None waits, and makes runs repeatable.
    straggler_patience: float | None = settings.within(0.5, 0)
    steps_per_round: int | None = settings.within(None, 1)  # 300 for "function", else 60.
    rounds_per_evaluation: int = settings.within(5, 1)
    # With the module's reward, each round trains on all of them.
    snapshots_kept: int = settings.within(3, 1)
    # 0.0015 for "function", 0.002 for "module", and 0.0003 for register allocation.
    learning_rate: float | None = settings.within(None, 0)
    # For each round, down to 3% of the first rate: 0.93 for "function", else 1.
    learning_rate_decay: float | None = settings.within(None, 0, 1)
    # 0.4, or 0.2 for register allocation.
    importance_ratio_clipping: float | None = settings.within(None, 0)
    # 0.25 for "function", else 0.003.
    entropy_regularization: float | None = settings.within(None, 0)
    # For "module", 0.4: the start samples as that `Collect.exploration` would. Any other start is
    # softened until this share of its samples differs from its greedy choice: 0.2, or 0.03 for
    # register allocation.
    initial_exploration: float | None = settings.within(None, 0, 0.45)


@settings.group
class Imitation:
    """For imitation."""

    first_round_modules: int = settings.within(12, 1)  # Rounds double from this to the next.
    modules_per_round: int = settings.within(400, 1)
    compiles_per_module: int = settings.within(5, 2)  # In one round.
    steps_per_round: int = settings.within(2000, 1)
    snapshots_kept: int = settings.within(20, 1)  # Each round trains on all of them.
    learning_rate: float = settings.within(2e-3, 0)
    learning_rate_decay: float = settings.within(0.8, 0, 1)
    # It is raised for small data, which is easier to overfit.
    weight_decay: float = settings.within(3e-3, 0)
    max_bytes_at_stake: float = settings.within(200.0, 1)  # The most that one decision weighs.
    unmeasured_bytes: float = settings.within(1.0, 0)  # The least.
    # The weight of object bytes beside linked bytes in a flip's gain. One module's flip never frees
    # a shared function, but a policy that flips it everywhere does.
    object_share: float = settings.within(0.7, 0, 1)
    uses_history: bool = False  # Adds the running mean of the compile's observations to the inputs.
    uses_language: bool = True  # Adds whether the source is C.
    # How sure, in logits, the policy must be to leave the heuristic.
    margin: float = settings.within(0.0, 0)
    # How much surer, to refuse a call that the heuristic inlines. That seldom gains.
    refusal_margin: float = settings.within(6.0, 0)
    # The weight of a module's even part of each shared function that it stops calling. That
    # function goes only once the other modules stop too.
    shared_share: float = settings.within(0.0, 0, 1)
    # If a callee is still in the object, and a call to it that was inlined cost more than this, the
    # launcher hands its calls back to the heuristic. An instruction costs about 5.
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
