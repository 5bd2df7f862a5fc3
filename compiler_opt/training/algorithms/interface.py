"""What the training loop asks of an algorithm. The loop keeps the checkpoints, logs and export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from compiler_opt.policies import network
from compiler_opt.training import dataset
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

Figures = dict[str, float]


class Learner(Protocol):
    """The weights being trained, and all else that must survive a kill. It need not be a model."""

    @property
    def policy(self) -> network.Network: ...

    @property
    def state(self) -> list[np.ndarray]: ...

    def restore(self, state: Sequence[np.ndarray]) -> None: ...


class Start(NamedTuple):
    """Where a new run begins."""

    network: network.Network  # To train. Its inputs and their normalisation are then fixed.
    incumbent: network.Network | None = None  # Judged as round 0, and kept unless it is beaten.


class Verdict(NamedTuple):
    """How good a policy is."""

    score: float | None  # Lower is better. With None, the latest policy counts as the best.
    figures: Figures


class Algorithm:
    """One way to learn. Every process of a run makes the same calls, in the same order."""

    learner: Learner
    default_rounds = 20
    gathers_data = False  # If each round brings new data, a time budget is used to its end.
    rounds_per_evaluation = 1
    uses_rewards = True  # Then those in its snapshots must be of the cost that is set.

    def __init__(self, context: Context) -> None:
        self.context = context

    def begin(self, position: Position) -> Start:
        """Called once, and not again when the run resumes."""
        raise NotImplementedError

    def set_up(self, start: network.Network) -> None:
        """Makes `learner`. A run that resumes then restores it."""
        raise NotImplementedError

    def run_round(self, position: Position) -> Figures:
        """Gets data and learns from it. Advances `position`, except for its round."""
        raise NotImplementedError

    @property
    def policy(self) -> network.Network:
        """The policy to judge and to publish."""
        return self.learner.policy

    def judge(self, policy: network.Network) -> Verdict:
        raise NotImplementedError

    def training_data(self, position: Position) -> dataset.Lanes:
        """The latest round's decisions, on which the best policy is explained and distilled."""
        raise NotImplementedError
