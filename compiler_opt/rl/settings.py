"""Settings for collecting. docs/settings.md describes each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from compiler_opt.base import settings
from compiler_opt.problems import catalogue
from compiler_opt.problems.problem import Problem


@settings.group
class Collect:
    """How a compile becomes a trace."""

    moving_average_decay_rate: float = settings.within(0.8, 0, 1)
    exploration: float = settings.within(0.0, 0, 1)
    sample: bool = False
    call_sites: bool = False
    runner: Callable | None = None
    cost: Callable | None = None
    problem: str | Callable | Problem | None = settings.among(None, catalogue.names)
    reward: Literal["size", "spill_cost"] = "size"
    ir2vec_vocabulary: str | None = None
