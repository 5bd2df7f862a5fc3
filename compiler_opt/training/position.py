"""How far a run has come: the part of a checkpoint that is not weights."""

from __future__ import annotations

import dataclasses
from typing import Any

from compiler_opt import results


@dataclasses.dataclass
class Position:
    algorithm: str = ""  # With the snapshot's identity, what must be the same for a run to resume.
    snapshot: str | None = None
    round: int = 0
    step: int = 0
    compiles: int = 0
    seconds: float = 0.0
    best_round: int | None = None
    best_score: float | None = None
    # By a module's key, its default size and its moving average.
    sizes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # By a module's key, each function's moving average, where functions are the episodes.
    averages: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    curve: results.Curve = dataclasses.field(default_factory=list)
    # For each copy of a module, whose side of the held-out split it is on. See held_out.py.
    originals: dict[str, str] = dataclasses.field(default_factory=dict)
    measure: str = ""  # Changes with the user's own runner or cost, by which `best_score` is.

    def take_steps(self, count: int) -> range:
        self.step += count
        return range(self.step - count, self.step)

    def to_json(self) -> dict[str, Any]:
        """The keys are the checkpoint's format."""
        return {
            "purpose": {"snapshot": self.snapshot, "agent": self.algorithm},
            "round": self.round,
            "step": self.step,
            "compiles": self.compiles,
            "seconds": self.seconds,
            "best_round": self.best_round,
            "best_score": self.best_score,
            "sizes": self.sizes,
            "averages": self.averages,
            "originals": self.originals,
            "measure": self.measure,
            "curve": self.curve,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Position:
        """Raises KeyError, TypeError or ValueError if the record is not whole."""
        return cls(
            algorithm=record["purpose"]["agent"],
            snapshot=record["purpose"]["snapshot"],
            round=int(record["round"]),
            step=int(record["step"]),
            compiles=int(record["compiles"]),
            seconds=float(record["seconds"]),
            best_round=record["best_round"],
            best_score=record["best_score"],
            sizes=dict(record["sizes"]),
            averages=dict(record.get("averages", {})),
            originals=dict(record.get("originals", {})),
            measure=record.get("measure", ""),
            curve=list(record["curve"]),
        )
