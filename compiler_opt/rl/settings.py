"""Settings for compiling and collecting. docs/settings.md describes each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from compiler_opt import settings
from compiler_opt.llvm import process
from compiler_opt.problems import catalogue
from compiler_opt.problems.problem import Problem


@settings.group
class Compile:
    """What one compile may use, and how many may fail."""

    deadline_seconds: float = settings.within(300.0, 0.01)
    memory_cap_mb: int = settings.within(8192, 1)
    max_failure_share: float = settings.within(0.25, 0, 1)
    inline: bool = False

    @property
    def limits(self) -> process.Limits:
        return process.Limits(self.deadline_seconds, self.memory_cap_mb << 20)


@settings.group
class Collect:
    """How a compile becomes a trace."""

    moving_average_decay_rate: float = settings.within(0.8, 0, 1)
    sample: bool = False
    call_sites: bool = False
    runner: Callable | None = None
    cost: Callable | None = None
    problem: str | Callable | Problem | None = settings.among(None, catalogue.names)
    reward: Literal["size", "spill_cost"] = "size"
    ir2vec_vocabulary: str | None = None
