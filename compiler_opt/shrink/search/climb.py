"""The one search: moves propose settings, a unit measures them, and the best trial is kept."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

from compiler_opt.compiling.setting import Settings
from compiler_opt.compiling.unit import Unit

_Measurement = TypeVar("_Measurement")
# What a measurement costs. Lower is better, and only differences mean anything.
Objective = Callable[[_Measurement], int]


class TrialError(Exception):
    """Some settings broke the compiler or the build. That is a loss like any other."""


@dataclasses.dataclass
class Trial(Generic[_Measurement]):
    """What came of a proposal. `gain` is against the best before it."""

    settings: Settings
    measurement: _Measurement | None = None
    cost: int = 0
    gain: float = 0
    error: str = ""  # Why there is no measurement.
    guard: Callable[[], Sequence[Any]] = tuple

    @functools.cached_property
    def violations(self) -> Sequence[Any]:
        """The guards run only when this is asked for."""
        return self.guard()


_Result = TypeVar("_Result")
# Yields settings, and is sent each one's trial.
Proposals = Generator[Settings, Trial[Any], _Result]


class Move(abc.ABC):
    """A way to find better settings."""

    def promise(self) -> float:
        """The bytes that its next trial is expected to save."""
        return 0

    @abc.abstractmethod
    def turn(self, rival: float) -> Proposals[Any]:
        """Proposes for as long as it promises more than `rival`, the best of the other moves."""


class Climb(abc.ABC, Generic[_Measurement]):
    """Holds the best `settings` so far, with their `measurement` and `cost`."""

    def __init__(
        self,
        unit: Unit[_Measurement],
        objective: Objective[_Measurement],
        settings: Settings,
        measurement: _Measurement,
    ) -> None:
        self.unit, self.objective = unit, objective
        self.settings, self.measurement = settings, measurement
        self.cost: float = objective(measurement)

    @abc.abstractmethod
    def violations(self, settings: Settings, measurement: _Measurement) -> Sequence[Any]:
        """Why a trial may not be kept, however small it is."""

    def measure(self, settings: Settings) -> _Measurement:
        """Raises TrialError."""
        return self.unit.measure(settings)

    def run(self, moves: Sequence[Move]) -> None:
        """Gives each move its turn, again and again, until none has a proposal."""
        idle, position = 0, 0
        while idle < len(moves):
            move, position = moves[position % len(moves)], position + 1
            rival = max((other.promise() for other in moves if other is not move), default=0)
            idle = 0 if self.take(move.turn(rival)) else idle + 1

    def take(self, proposals: Proposals[Any]) -> int:
        """Tries each in turn. Returns how many there were."""
        trial: Any = None
        count = 0
        while True:
            try:
                settings = proposals.send(trial)
            except StopIteration:
                return count
            trial, count = self._try(dict(settings)), count + 1

    def _try(self, settings: Settings) -> Trial[_Measurement]:
        try:
            measurement = self.measure(settings)
        except TrialError as error:
            return Trial(settings, error=str(error))
        cost, guard = self.objective(measurement), lambda: self.violations(settings, measurement)
        trial = Trial(settings, measurement, cost, self.cost - cost, guard=guard)
        if (cost, len(settings)) < (self.cost, len(self.settings)) and not trial.violations:
            self.settings, self.measurement, self.cost = settings, measurement, cost
        return trial
