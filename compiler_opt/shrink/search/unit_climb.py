"""The search in one module or link, within a number of compiles. A worker runs this."""

from __future__ import annotations

import dataclasses
import math
import os
import random
import re
import signal
import time
import zlib
from collections.abc import Callable, Mapping, Sequence, Set

from compiler_opt import errors
from compiler_opt.binary import link_model
from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.kinds import Attribute
from compiler_opt.compiling.policy_module import PolicyModule
from compiler_opt.compiling.setting import Scope, Setting, Settings
from compiler_opt.compiling.unit import Unit
from compiler_opt.llvm import process
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import climb, flips
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.shrink.search.unit_state import Refusal, UnitState

SLOW = "build time"  # As a guard.
_SLOW_RATIO, _SLOW_SECONDS = 2, 0.5
_PRICE_OF_A_COMPILE = 0.01  # The share of a unit's size that its time once more must save.
_LINKS_FOR_COMPILES, _WITH_READING = 2.5, 1.2  # Times what the tool itself takes.
_OUT_OF_ROOM = re.compile("No space left|quota exceeded|File too large|IO failure on output")


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a worker is told about a unit."""

    unit: Unit[CompiledModule]
    size_model: link_model.SizeModel
    state: UnitState
    under_policy: PolicyModule | None = None  # A link has none.
    guards: screen.Screen | None = None
    dropped: Set[str] = frozenset()  # The names of the settings that failed the user's tests.
    llvm_options: Sequence[str] = ()  # Those that may be set.
    attributes: Mapping[str, Set[str]] = dataclasses.field(default_factory=dict)  # And for whom.
    features: str = ""  # The processor's.
    scope_of_compiles: Scope = Scope.UNIT
    scope_of_attributes: Scope = Scope.UNIT
    objective: climb.Objective[CompiledModule] | None = None  # By default, the size model's.
    moves: Sequence[Callable[[UnitClimb], climb.Move]] = ()
    traits: Mapping[str, float] = dataclasses.field(default_factory=dict)  # For the ranking.

    @property
    def policy_module(self) -> PolicyModule:
        assert self.under_policy, "only a module is compiled under a policy"
        return self.under_policy

    def allows(self, key: Setting) -> bool:
        """Whether a setting may be used at all."""
        if isinstance(key, Attribute) and (
            key.own_features not in ("", self.features)
            or any(key.function not in self.attributes.get(part, ()) for part in key.parts)
        ):
            return False
        return key.name not in self.dropped and key.llvm_option in ("", *self.llvm_options)


@dataclasses.dataclass
class UnitClimb(climb.Climb[CompiledModule]):
    """Keeps what it learns in a copy of the job's state."""

    job: Job
    compiles: float = math.inf
    seed: int = 0
    tuning: Tune = Tune()
    ends_at: float = math.inf  # By the wall clock, since a worker may be another machine.
    share: tuple[int, int] = (0, 1)  # Of n workers on one unit, the ith takes every nth setting.
    spare: int = 0  # More compiles, with which to bring what was found within the guards.

    def __post_init__(self) -> None:
        job, state = self.job, self.job.state
        objective = job.objective or (lambda code: job.size_model.weigh(code.pieces).total)
        super().__init__(job.unit, objective, state.settings, state.code)
        self.state = state.copy()
        self._possible: tuple[CompiledModule | None, list[flips.Flip]] = None, []
        self.random = random.Random(
            os.fsencode(f"{self.seed} {job.size_model.module} {state.compiles}")
        )

    def result(self) -> UnitState:
        """The state, with the best settings."""
        state = self.state
        state.settings, state.code = dict(self.settings), self.measurement
        state.saved = {key: state.saved.get(key, 0) for key in self.settings}
        state.gain = 0
        return state

    def has_room(self, compiles: int, patience: int = 0, scope: Scope = Scope.UNIT) -> bool:
        """For so many more, with new settings of a scope. The last `patience` may end late."""
        seconds = (compiles - patience) * self.state.seconds_per_compile
        seconds *= _LINKS_FOR_COMPILES if scope is Scope.BEFORE_LINK else 1
        made = self.state.compiles - self.job.state.compiles - (self.spare if patience else 0)
        return time.time() + seconds <= self.ends_at and made + compiles <= self.compiles

    def is_mine(self, key: Setting) -> bool:
        index, count = self.share
        return count == 1 or zlib.crc32(key.name.encode(errors="replace")) % count == index

    def compile(self, settings: Settings, seconds: float | None = None) -> CompiledModule:
        """Outside the search. Raises process.ToolError."""
        self.state.compiles += 1
        started = time.monotonic()
        try:
            code = self.unit.measure(settings, seconds)
        except process.ToolError as error:
            if error.returncode == -signal.SIGXFSZ or _OUT_OF_ROOM.search(error.stderr):
                raise errors.Error(
                    f"a compile of {self.job.size_model.module} could not write its temporary "
                    "files. Free some space, or set TMPDIR, and run the same command again."
                ) from None
            raise
        took = time.monotonic() - started  # With any compiles before a link, which are kept.
        self.state.seconds_per_compile = min(took, _WITH_READING * code.seconds or took)
        return code

    def measure(self, settings: Settings) -> CompiledModule:
        try:
            return self.compile(settings, 10 + 20 * self.state.seconds_per_compile)
        except process.ToolError as error:
            # If the machine is at fault, known settings fail too, and so does the whole task.
            self.compile(self.settings if settings != self.settings else {})
            self.state.compiles -= 1
            raise climb.TrialError(error.reason) from None

    def violations(self, settings: Settings, measurement: CompiledModule) -> list[screen.Violation]:
        violations = self.job.guards.check(measurement) if self.job.guards else []
        return violations or self._too_slow(settings, measurement)

    def _too_slow(self, settings: Settings, code: CompiledModule) -> list[screen.Violation]:
        """Every later build pays for an option, so one that takes much time must save much."""
        before, new = self.measurement.seconds, settings.keys() - self.settings.keys()
        if not before or code.seconds < _SLOW_RATIO * before + _SLOW_SECONDS:
            return []
        price = _PRICE_OF_A_COMPILE * (code.seconds / before - 1) * self.cost
        if not any(key.llvm_option for key in new) or self.cost - self.objective(code) >= price:
            return []
        detail = f"would take {code.seconds / before:.1f} times as long to compile"
        return [screen.Violation(SLOW, self.job.size_model.module, detail, frozenset())]

    def possible(self, code: CompiledModule) -> list[flips.Flip]:
        """The flips of some code. Several moves ask, and it takes a good part of a trial's time."""
        if self._possible[0] is not code:
            self._possible = code, flips.possible(code, self.job.size_model.weigh(code.pieces))
        return self._possible[1]

    def refuse(self, key: Setting, violation: screen.Violation, cost: float) -> None:
        why = violation.guard, violation.name, violation.detail
        self.state.refusals[key] = Refusal(*why, int(cost))
