"""What is known of one module, and the compiles that try rules on it. A worker runs this."""

from __future__ import annotations

import dataclasses
import math
import os
import random
import re
import signal
import time
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.guards import screen
from compiler_opt.llvm import options, process
from compiler_opt.plans.rules import BEFORE
from compiler_opt.rl import problem_runner
from compiler_opt.size import compiled, credit, link_model
from compiler_opt.tuning import flips, units

_MAX_ATTEMPTS = 3
_FAILED_COMPILE_GAIN, _REFUSED_GAIN = -1000, -100
# A flip that lost is tried again once its neighbours change, but after most new ones.
_RETRY_DISCOUNT = 0.1
_NEAR_MISS_BYTES = 15
_OUT_OF_ROOM = re.compile("No space left|quota exceeded|File too large|IO failure on output")


class Trial(NamedTuple):
    situation: str
    gain: int
    attempts: int

    def discounted(self, expected_gain: float) -> float:
        """What another attempt is expected to gain."""
        nearness = _NEAR_MISS_BYTES / (_NEAR_MISS_BYTES + abs(min(self.gain, 0)))
        return min(expected_gain, 10) * (_RETRY_DISCOUNT * nearness) ** self.attempts


class Refusal(NamedTuple):
    """Why a guard refused a callee's rule, and the bytes that the rule would have saved."""

    guard: str
    name: str
    detail: str
    cost: int


@dataclasses.dataclass
class ModuleState:
    """The best that is known for a module, and what has been tried."""

    code: compiled.CompiledModule  # A real compile under `rules`, which breaks no guard.
    rules: dict[str, int] = dataclasses.field(default_factory=dict)
    saved: dict[str, int] = dataclasses.field(default_factory=dict)  # By rule, when it was found.
    compiles: int = 0
    gain: int = 0  # In the last round.
    seconds_per_compile: float = 0.0
    expected_gain: float = math.inf  # Of the next compile.
    trials: dict[str, Trial] = dataclasses.field(default_factory=dict)
    # For each shared function, what it would cost this module to stop calling it.
    drop_costs: dict[str, int] = dataclasses.field(default_factory=dict)
    refusals: dict[str, Refusal] = dataclasses.field(default_factory=dict)
    # A policy's score for inlining each callee. None until a policy has been tried.
    preferences: dict[str, float] | None = None

    def with_code_of(self, other: ModuleState) -> ModuleState:
        """What this has learned, with another state's rules."""
        return dataclasses.replace(self, code=other.code, rules=other.rules, saved=other.saved)


@dataclasses.dataclass(frozen=True)
class ModuleJob:
    """All that a worker is told about a module."""

    runner: problem_runner.ProblemRunner
    file_paths: Sequence[str]
    size_model: link_model.SizeModel
    state: ModuleState
    policy_path: str
    guards: screen.Screen | None = None
    dropped: Set[str] = frozenset()  # Functions whose rules failed the user's tests.
    llvm_options: Sequence[str] = ()  # Those that may be set.
    unit: units.Unit | None = None  # In place of the module.

    def allows(self, key: str) -> bool:
        """Whether a rule or an option may be used at all."""
        if key.removeprefix(BEFORE) in self.dropped:
            return False
        return key in self.llvm_options or not options.is_option(key)


class Measurement(NamedTuple):
    rules: flips.Rules
    code: compiled.CompiledModule
    size: int
    effects: list[credit.Effect[flips.Flip]]  # One that broke a guard counts as a loss.
    violations: list[screen.Violation]


class TrialRunner:
    """Compiles a unit, by default the job's module, and keeps count in a copy of the state."""

    def __init__(self, job: ModuleJob, seed: int = 0, unit: units.Unit | None = None) -> None:
        self.job, self.size_model, old = job, job.size_model, job.state
        self.unit = unit or job.unit or units.ModuleUnit(job.runner.compiler, job.file_paths)
        self.state = dataclasses.replace(
            old,
            gain=0,
            trials=dict(old.trials),
            drop_costs=dict(old.drop_costs),
            refusals=dict(old.refusals),
        )
        self.random = random.Random(os.fsencode(f"{seed} {self.size_model.module} {old.compiles}"))

    def size(self, code: compiled.CompiledModule) -> int:
        return code.linked[1] or self.size_model.weigh(code.pieces).total

    def compile(self, rules: flips.Rules, seconds: float | None = None) -> compiled.CompiledModule:
        self.state.compiles += 1
        started = time.monotonic()
        try:
            code = self.unit.compile(rules, seconds)
        except process.ToolError as error:
            if error.returncode == -signal.SIGXFSZ or _OUT_OF_ROOM.search(error.stderr):
                raise errors.Error(
                    f"a compile of {self.size_model.module} could not write its temporary files. "
                    "Free some space, or set TMPDIR, and run the same command again."
                ) from None
            raise
        self.state.seconds_per_compile = time.monotonic() - started
        return code

    def attempt(self, rules: flips.Rules) -> compiled.CompiledModule | None:
        """Rules that crash the compiler or blow the module up are a loss like any other."""
        try:
            return self.compile(rules, 10 + 20 * self.state.seconds_per_compile)
        except process.ToolError:
            pass
        # Unless the machine is at fault: then known rules fail too, and so does the whole task.
        self.compile(self.state.rules if rules != self.state.rules else {})
        self.state.compiles -= 1
        return None

    def violations(self, code: compiled.CompiledModule) -> list[screen.Violation]:
        return self.job.guards.check(code) if self.job.guards else []

    def settle(
        self, rules: flips.Rules, compiles: int
    ) -> tuple[dict[str, int], compiled.CompiledModule] | None:
        """Compiles under the rules, dropping any that break a guard, at most so many times."""
        kept = {key: rule for key, rule in rules.items() if self.job.allows(key)}
        refused: dict[str, screen.Violation] = {}
        sizes: list[int] = []
        while True:
            if not kept and self.job.guards:
                code = self.job.guards.plain
            elif len(sizes) >= compiles or (found := self.attempt(kept)) is None:
                return None
            else:
                code = found
            sizes.append(self.size(code))
            if not (violations := self.violations(code)):
                break
            for violation in violations:
                # With no suspect, the options must go, or else the half that saved least.
                order = sorted(kept, key=lambda key: (self.state.saved.get(key, 0), key))
                refused |= dict.fromkeys(
                    violation.blame(kept)
                    or list(filter(options.is_option, kept))
                    or order[: len(order) // 2 + 1],
                    violation,
                )
            kept = {key: rule for key, rule in kept.items() if key not in refused}
        for key, violation in refused.items():
            self.refuse(key, violation, max(sizes[-1] - sizes[0], 0) // len(refused))
        return kept, code

    def refuse(self, key: str, violation: screen.Violation, cost: int) -> None:
        self.state.refusals[key] = Refusal(violation.guard, violation.name, violation.detail, cost)

    def open_flips(
        self,
        code: compiled.CompiledModule,
        breakdown: link_model.SizeBreakdown,
        expected_gains: Callable[[list[flips.Flip]], Iterable[float]],
    ) -> list[flips.Flip]:
        """The flips that are new or worth another try, each with its expected gain set."""
        found, earlier = [], []
        for flip in flips.possible(code, breakdown):
            trial = self.state.trials.get(f"{flip.rule} {flip.key}")
            is_open = trial is None or (
                trial.attempts <= _MAX_ATTEMPTS and trial.situation != flip.situation(code.pieces)
            )
            if is_open and self.job.allows(flip.key):
                found.append(flip)
                earlier.append(trial)
        for flip, trial, gain in zip(found, earlier, expected_gains(found), strict=True):
            flip.expected_gain = trial.discounted(gain) if trial else gain
        return found

    def measure(
        self, chosen: Sequence[flips.Flip], rules: flips.Rules, before: compiled.CompiledModule
    ) -> Measurement | None:
        """Compiles with the flips on top of the rules that gave `before`, and credits each."""
        trying = dict(rules)
        for flip in chosen:
            flip.apply(trying)
        if (after := self.attempt(trying)) is None:
            for flip in chosen:
                self._record(flip, before, _FAILED_COMPILE_GAIN)
            return None
        breakdowns = self.size_model.weigh(before.pieces), self.size_model.weigh(after.pieces)
        effects, violations = (
            credit.split(chosen, before, after, breakdowns),
            self.violations(after),
        )
        for effect in filter(lambda effect: effect.flips, effects):
            keys, refused = {flip.key for flip in effect.flips}, dict[str, screen.Violation]()
            for violation in violations:
                blamed = violation.blame(keys) or (keys if violation.name in effect.names else ())
                refused |= dict.fromkeys(blamed, violation)
            if refused:
                for key, violation in refused.items() if effect.gain > 0 else ():
                    self.refuse(key, violation, effect.gain // len(keys))
                effect.gain = _REFUSED_GAIN
            for flip in effect.flips:
                # Flips whose effects met cannot be told apart, so each gets another turn.
                entangled = len(keys) > 1 and effect.gain <= 0 and flip.key not in refused
                self._record(flip, None if entangled else before, effect.gain)
        return Measurement(
            trying, after, after.linked[1] or breakdowns[1].total, effects, violations
        )

    def _record(self, flip: flips.Flip, code: compiled.CompiledModule | None, gain: int) -> None:
        trials, key = self.state.trials, f"{flip.rule} {flip.key}"
        count = trials[key].attempts if key in trials else 0
        if code is None:
            trials[key] = Trial("", 0, count + (key in trials))
        else:
            trials[key] = Trial(flip.situation(code.pieces), gain, count + 1)
        if gain > 0:  # Undoing it is no news.
            trials[f"{-flip.rule} {flip.key}"] = Trial("", -gain, 1)
