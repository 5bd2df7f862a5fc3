"""One round of search on one module. This is what a worker runs."""

from __future__ import annotations

import dataclasses
import math
import random
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt.llvm import process
from compiler_opt.rl import inlining_runner
from compiler_opt.tuning import credit, flip_traces, flips, link_model, ranking, settings

# A flip that lost is tried again once its neighbours change, but after most new ones.
_RETRY_DISCOUNT = 0.1
_NEAR_MISS_BYTES = 15


class Trial(NamedTuple):
    situation: str
    gain: int
    attempts: int


@dataclasses.dataclass
class State:
    """The best that is known for a module, and what has been tried."""

    build: flips.Build
    rules: dict[str, int] = dataclasses.field(default_factory=dict)
    follows_policy: bool | None = None  # None until the policy has been tried.
    started: bool = False  # Whether `build` has its calls.
    compiles: int = 0
    gain: int = 0  # In the last round.
    seconds_per_compile: float = 0.0
    promise: float = 0.0  # Bytes that the next compile is expected to save.
    trials: dict[str, Trial] = dataclasses.field(default_factory=dict)
    # For each shared function, what it would cost this module to stop calling it.
    offers: dict[str, int] = dataclasses.field(default_factory=dict)
    wins: dict[str, tuple[str, str, int, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Job:
    runner: inlining_runner.InliningRunner
    file_paths: Sequence[str]
    scale: link_model.Scale
    state: State
    options: settings.Tune
    policy_path: str
    seed: int
    compiles: int
    ends_at: float  # By the wall clock, since a worker may be another machine.
    keep_flips: bool = False
    forced: Mapping[str, int] | None = None  # Rules to compile with, in place of a search.
    explores: bool = False  # Measure random flips of the policy's decisions, and keep none.

    def __call__(self) -> tuple[State, list[bytes]]:
        """Returns the new state, and a trace for each compile of flips if they are kept."""
        return _Round(self).run()


class _Round:
    def __init__(self, job: Job) -> None:
        self._job = job
        old = job.state
        self._state = dataclasses.replace(
            old, gain=0, trials=dict(old.trials), offers=dict(old.offers), wins=dict(old.wins)
        )
        self._last_compile = old.compiles + job.compiles
        self._random = random.Random(f"{job.seed} {job.scale.module} {old.compiles}")
        self._traces: list[bytes] = []
        self._best: float = 0

    def run(self) -> tuple[State, list[bytes]]:
        state, job = self._state, self._job
        if job.forced is not None:
            state.rules = {
                k: v for k, v in state.rules.items() if k.split(" ")[0] not in job.forced
            }
            state.rules |= job.forced
            state.build = self._compile(state.rules).build
            return state, []
        if job.explores:
            return self._explore()
        first = job.scale.weigh(state.build.pieces).total
        if not state.started and self._has_room(1):
            self._start()
        self._best = job.scale.weigh(state.build.pieces).total
        rules, build, wins = dict(state.rules), state.build, dict(state.wins)
        # The last compile is kept to confirm the flips that won separately.
        while self._has_room(2) and (chosen := self._choose(build)):
            build = self._try(chosen, rules, build, wins)
        if rules != state.rules and self._has_room(1, patience=2):
            self._keep_if_best(rules, self._attempt(rules), wins)
        state.gain = first - self._best
        state.promise = sum(flip.promise for flip in self._choose(state.build))
        return state, self._traces

    def _explore(self) -> tuple[State, list[bytes]]:
        state = self._state
        state.follows_policy, state.started, self._best = True, True, -math.inf
        state.build = build = self._compile({}).build
        while self._has_room(1) and (chosen := self._choose(build)):
            self._try(chosen, {}, build, {})
        return state, self._traces

    def _has_room(self, compiles: int, patience: int = 0) -> bool:
        seconds = (compiles - patience) * self._state.seconds_per_compile
        in_time = time.time() + seconds <= self._job.ends_at
        return in_time and self._state.compiles + compiles <= self._last_compile

    def _start(self) -> None:
        """Starts from the better of the heuristic and the policy, or from where a run stopped."""
        state, scale = self._state, self._job.scale
        state.started = True
        if self._job.policy_path and state.follows_policy is None:
            state.follows_policy = True
            found = self._attempt({})
            if (
                found
                and scale.weigh(found.build.pieces).total <= scale.weigh(state.build.pieces).total
            ):
                state.build = found.build
                return
            state.follows_policy = False
        state.started = self._has_room(1, patience=2)
        if state.started:
            state.build = self._compile(state.rules).build

    def _compile(self, rules: flips.Rules, seconds: float | None = None) -> flips.Observed:
        state, job = self._state, self._job
        state.compiles += 1
        started = time.monotonic()
        observed = flips.compile_with(
            job.runner, job.file_paths, rules, job.policy_path, bool(state.follows_policy), seconds
        )
        state.seconds_per_compile = time.monotonic() - started
        return observed

    def _attempt(self, rules: flips.Rules) -> flips.Observed | None:
        """Rules that crash the compiler or blow the module up are a loss like any other."""
        try:
            return self._compile(rules, 10 + 20 * self._state.seconds_per_compile)
        except process.ToolError:
            return None

    def _choose(self, build: flips.Build) -> list[flips.Flip]:
        """The most promising flips whose footprints do not overlap."""
        scale, options = self._job.scale, self._job.options
        bill = scale.weigh(build.pieces)
        candidates = []
        for flip in flips.possible(build, bill.live):
            trial = self._state.trials.get(f"{flip.answer} {flip.key}")
            if trial and (trial.attempts > 3 or trial.situation == flip.situation(build.pieces)):
                continue
            if self._job.explores:
                flip.promise = ranking.doubt(flip)
            else:
                flip.promise = ranking.promise(flip, build, bill, scale) if options.ranked else 1.0
            if trial:
                nearness = _NEAR_MISS_BYTES / (_NEAR_MISS_BYTES + abs(min(trial.gain, 0)))
                flip.promise = (
                    min(flip.promise, 10) * (_RETRY_DISCOUNT * nearness) ** trial.attempts
                )
            candidates.append(flip)
        if options.ranked and not self._job.explores:
            candidates.sort(
                key=lambda flip: (
                    -flip.promise / len(flip.footprint) ** 0.5 * self._random.uniform(1, 1.1)
                )
            )
        else:  # A weighted shuffle.
            candidates.sort(key=lambda flip: self._random.expovariate(flip.promise))
        chosen: list[flips.Flip] = []
        taken: set[str] = set()
        relied_on: set[str] = set()
        for flip in candidates:
            if taken.isdisjoint(flip.footprint) and relied_on.isdisjoint(flip.footprint):
                if len(chosen) < options.flips_per_compile and taken.isdisjoint(flip.depends_on):
                    chosen.append(flip)
                    taken |= flip.footprint
                    relied_on |= flip.depends_on
        return chosen

    def _try(
        self,
        chosen: list[flips.Flip],
        rules: dict[str, int],
        build: flips.Build,
        wins: dict[str, tuple[str, str, int, int]],
    ) -> flips.Build:
        """Compiles with the flips, adds the winners to `rules`, and returns their build."""
        state, scale = self._state, self._job.scale
        trying = dict(rules)
        for flip in chosen:
            flip.apply(trying)
        observed = self._attempt(trying)
        if observed is None:
            for flip in chosen:
                self._record(flip, build, -1000)
            return build
        bills = scale.weigh(build.pieces), scale.weigh(observed.build.pieces)
        effects = credit.split(chosen, build, observed.build, bills)
        dropped = [effect for effect in effects if effect.flips and effect.gain <= 0]
        for effect in effects:
            for flip in effect.flips:
                # Flips whose effects met cannot be told apart, so each gets another turn.
                entangled = len(effect.flips) > 1 and effect.gain <= 0
                self._record(flip, None if entangled else build, effect.gain)
                caller, call = flip.sites[0]
                if effect.gain > 0:
                    flip.apply(rules)
                    callers = len({caller for caller, _ in flip.sites})
                    where = caller if callers == 1 else f"{callers} callers"
                    wins[flip.key] = (
                        call.callee,
                        where,
                        flip.answer,
                        effect.gain // len(effect.flips),
                    )
                elif flip.answer and flip.is_for_callee and not entangled:
                    if scale.other_users.get(call.callee):
                        state.offers[call.callee] = -effect.gain
        if self._job.keep_flips:
            self._traces += flip_traces.encode(scale, observed, effects, build, self._random)
        self._keep_if_best(trying, observed, wins, bills[1].total)
        return credit.merge(build, observed.build, dropped)

    def _record(self, flip: flips.Flip, build: flips.Build | None, gain: int) -> None:
        trials, key = self._state.trials, f"{flip.answer} {flip.key}"
        count = trials[key].attempts if key in trials else 0
        if build is None:
            trials[key] = Trial("", 0, count + (key in trials))
        else:
            trials[key] = Trial(flip.situation(build.pieces), gain, count + 1)
        if gain > 0:  # Undoing it is no news.
            trials[f"{1 - flip.answer} {flip.key}"] = Trial("", -gain, 1)

    def _keep_if_best(
        self,
        rules: flips.Rules,
        observed: flips.Observed | None,
        wins: Mapping[str, tuple[str, str, int, int]],
        total: int | None = None,
    ) -> None:
        if observed is not None:
            total = self._job.scale.weigh(observed.build.pieces).total if total is None else total
            if total < self._best:
                self._best, state = total, self._state
                state.rules, state.build, state.wins = dict(rules), observed.build, dict(wins)
