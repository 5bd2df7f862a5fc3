"""How far a run has come: the part of a checkpoint that is not weights."""

from __future__ import annotations

import dataclasses

from compiler_opt.base import results


@dataclasses.dataclass(frozen=True)
class Purpose:
    """What must be the same for a run to resume: its algorithm, and its snapshot's identity."""

    agent: str = ""
    snapshot: str | None = None


@dataclasses.dataclass
class Position:
    """The fields' names are the checkpoint's format."""

    purpose: Purpose = Purpose()
    round: int = 0
    step: int = 0
    compiles: int = 0
    seconds: float = 0.0
    best_round: int | None = None
    best_score: float | None = None
    # By a module's key, its default size and its moving average.
    sizes: dict[str, list[int | float]] = dataclasses.field(default_factory=dict)
    # By a module's key, each function's moving average, where functions are the episodes.
    averages: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    curve: results.Curve = dataclasses.field(default_factory=list)
    # For each copy of a module, whose side of the held-out split it is on. See held_out.py.
    originals: dict[str, str] = dataclasses.field(default_factory=dict)
    measure: str = ""  # Changes with the user's own runner or cost, by which `best_score` is.

    def take_steps(self, count: int) -> range:
        self.step += count
        return range(self.step - count, self.step)
