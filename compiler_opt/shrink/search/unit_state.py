"""What the search knows of one module or link. The fields' names are the checkpoint's format."""

from __future__ import annotations

import math
from typing import NamedTuple

import msgspec

from compiler_opt.compiling import compiled
from compiler_opt.compiling.setting import Setting


class Attempt(NamedTuple):
    """How a flip last did, among which neighbours, and how often it has been tried."""

    neighbourhood: str
    gain: int
    times: int


class Refusal(NamedTuple):
    """Why a guard refused a setting, and the bytes that the setting would have saved."""

    guard: str
    name: str
    detail: str
    cost: int


class UnitState(msgspec.Struct, forbid_unknown_fields=True):
    """The best that is known for a unit, and what has been tried."""

    code: compiled.CompiledModule  # A real compile under `settings`, which breaks no guard.
    settings: dict[Setting, int] = {}
    saved: dict[Setting, int] = {}  # What each saved when it was found.
    compiles: int = 0
    gain: int = 0  # In the last round.
    seconds_per_compile: float = 0.0
    expected_gain: float = math.inf  # Of the next compile.
    trials: dict[str, Attempt] = {}
    # For each shared function, what it would cost this module to stop calling it.
    drop_costs: dict[str, int] = {}
    refusals: dict[Setting, Refusal] = {}
    # A policy's score for inlining each callee. None until a policy has been tried.
    preferences: dict[str, float] | None = None

    def with_code_of(self, other: UnitState) -> UnitState:
        """What this has learned, with another state's settings."""
        return msgspec.structs.replace(
            self, code=other.code, settings=other.settings, saved=other.saved
        )

    def copy(self) -> UnitState:
        """One that can be changed."""
        fields = msgspec.structs.astuple(self)
        return UnitState(*(dict(f) if isinstance(f, dict) else f for f in fields))  # type: ignore[arg-type]
