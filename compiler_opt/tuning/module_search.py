"""One round of the search in one module. A worker runs this."""

from __future__ import annotations

import dataclasses
import functools
import time
import zlib
from collections.abc import Iterable

from compiler_opt.llvm import options as llvm_options
from compiler_opt.size import compiled, credit
from compiler_opt.tuning import flips, prospects, ranking, settings, trials

_LEAST_OPTION_GAIN = 0.25  # In bytes, for an option to be worth a compile.
_LEAST_BYTES_FOR_OPTIONS = 100  # The ranking overrates them for a unit of a few instructions.


@dataclasses.dataclass(frozen=True)
class Round:
    """A task that spends some compiles on a module, and returns its new state."""

    job: trials.ModuleJob
    options: settings.Tune
    seed: int
    compiles: int
    ends_at: float  # By the wall clock, since a worker may be another machine.
    share: tuple[int, int] = (0, 1)  # Of n workers on one unit, the ith takes every nth key.

    def __call__(self) -> trials.ModuleState:
        return Climber(self, trials.TrialRunner(self.job, self.seed)).run()


def _alone(flip: flips.Flip) -> str:
    """The key of a trial that had a compile to itself."""
    return f"alone {flip.rule} {flip.key}"


def _total(chosen: Iterable[flips.Flip]) -> float:
    return sum(flip.expected_gain for flip in chosen)


class Climber:
    """Tries flips on top of those that won before, and keeps the smallest real compile."""

    def __init__(self, task: Round, runner: trials.TrialRunner) -> None:
        self._task, self._runner = task, runner
        self._state = state = self._runner.state
        self._last_compile = state.compiles + task.compiles
        self._best = self._runner.size(state.code)
        # The winners so far. They were not all in one compile, so their code is an estimate.
        self._rules, self._code, self._saved = dict(state.rules), state.code, dict(state.saved)
        self._options: list[flips.Flip] | None = None

    def run(self) -> trials.ModuleState:
        state, first = self._state, self._best
        is_link, chosen = bool(state.code.linked[1]), self._try_options()
        if is_link and not chosen:
            # A link's real size shows gains that credit by function misses.
            while self._has_room(1) and (misjudged := self._untried_alone()):
                self._try_alone(misjudged[0])
        # The last compile is kept to confirm the flips that won separately.
        while self._has_room(2) and (chosen := self._choose(self._code)):
            # Each choice is a new draw. Flips and options could give way to each other for ever.
            has_begun = state.compiles > self._task.job.state.compiles
            if has_begun and _total(chosen) < _total(self._open_options()[:1]):
                break
            self._try(chosen)
        if self._rules != state.rules and self._has_room(1, patience=2):
            if settled := self._runner.settle(self._rules, self._last_compile - state.compiles):
                self._keep_if_best(*settled, self._runner.size(settled[1]))
        for key in self._rules.keys() - state.rules.keys():
            for rule in (self._rules[key], -self._rules[key]):
                state.trials.pop(f"{rule} {key}", None)  # A winner that was lost is news again.
        self._rules, self._code = dict(state.rules), state.code
        chosen = self._try_options()
        state.gain = first - self._best
        state.expected_gain = max(_total(chosen), _total(self._open_options()[:1]))
        if is_link and not state.expected_gain:
            state.expected_gain = _total(self._untried_alone()[:1])
        return state

    def _has_room(self, compiles: int, patience: int = 0) -> bool:
        seconds = (compiles - patience) * self._state.seconds_per_compile
        in_time = time.time() + seconds <= self._task.ends_at
        return in_time and self._state.compiles + compiles <= self._last_compile

    def _is_mine(self, key: str) -> bool:
        index, count = self._task.share
        return count == 1 or zlib.crc32(key.encode(errors="replace")) % count == index

    def _prospects(self, code: compiled.CompiledModule) -> prospects.Prospects:
        return prospects.Prospects(
            dataclasses.replace(self._task.job, state=self._state), self._rules, code
        )

    def _guess(self, among: prospects.Prospects, found: list[flips.Flip]) -> list[float]:
        """The gains to expect of some flips, or of some options."""
        if not found or not self._task.options.ranked:
            return [1.0] * len(found)
        kind = ranking.OPTIONS if llvm_options.is_option(found[0].key) else ranking.FLIPS
        gains = ranking.expected_gains(kind, list(map(among.describe, found)))
        return [among.binaries * gain for gain in gains]

    def _best_first(self, among: prospects.Prospects, found: list[flips.Flip]) -> list[flips.Flip]:
        for flip, gain in zip(found, self._guess(among, found), strict=True):
            flip.expected_gain = gain
        return sorted(found, key=lambda flip: -flip.expected_gain)

    def _choose(self, code: compiled.CompiledModule) -> list[flips.Flip]:
        options, among = self._task.options, self._prospects(code)
        found = self._runner.open_flips(
            code, among.breakdown, functools.partial(self._guess, among)
        )
        found = [flip for flip in found if self._is_mine(flip.key)]
        order = ranking.best_first if options.ranked else ranking.shuffled
        return flips.independent(order(found, self._runner.random), options.flips_per_compile)

    def _is_untried_alone(self, flip: flips.Flip) -> bool:
        return self._task.job.allows(flip.key) and _alone(flip) not in self._state.trials

    def _open_options(self) -> list[flips.Flip]:
        """The best first."""
        if self._options is None:
            index, count = self._task.share
            is_tiny = self._best < _LEAST_BYTES_FOR_OPTIONS
            names = () if is_tiny else self._task.job.llvm_options[index::count]
            found = list(map(flips.without_sites, names))
            found = self._best_first(self._prospects(self._state.code), found)
            self._options = [flip for flip in found if flip.expected_gain >= _LEAST_OPTION_GAIN]
        rules = self._state.rules
        return [f for f in self._options if self._is_untried_alone(f) and f.key not in rules]

    def _try_options(self) -> list[flips.Flip]:
        """Tries each that promises more than a compile full of flips. Returns those flips."""
        chosen, best = self._choose(self._code), self._best
        for option in self._open_options():
            if option.expected_gain > _total(chosen):
                self._try_alone(option)
        return chosen if best == self._best else self._choose(self._code)

    def _untried_alone(self) -> list[flips.Flip]:
        among = self._prospects(self._state.code)
        found = flips.possible(self._state.code, among.breakdown)
        found = [flip for flip in found if self._is_mine(flip.key) and self._is_untried_alone(flip)]
        return self._best_first(among, found)

    def _try_alone(self, flip: flips.Flip) -> None:
        """Tries one change on the best rules, and judges it by the whole result."""
        if not self._has_room(1):
            return
        rules, before = dict(self._state.rules), self._best
        flip.apply(rules)
        code = self._runner.attempt(rules)
        gain = before - self._runner.size(code) if code else 0
        self._state.trials[_alone(flip)] = trials.Trial("", gain, 1)
        if code and gain > 0:
            if violations := self._runner.violations(code):
                self._runner.refuse(flip.key, violations[0], gain)
            else:
                self._saved[flip.key], self._code = gain, code
                self._keep_if_best(rules, code, before - gain)

    def _try(self, chosen: list[flips.Flip]) -> None:
        """Compiles with the flips, and adds the winners to the rules."""
        if (measured := self._runner.measure(chosen, self._rules, self._code)) is None:
            return
        for effect in measured.effects:
            for flip in effect.flips:
                if effect.gain > 0:
                    flip.apply(self._rules)
                    self._saved[flip.key] = effect.gain // len(effect.flips)
                elif flip.answer and flip.is_for_callee and len(effect.flips) == 1:
                    is_refused = any(found.blame([flip.key]) for found in measured.violations)
                    if self._runner.size_model.other_users.get(flip.key) and not is_refused:
                        self._state.drop_costs[flip.key] = -effect.gain
        tried = {flip.key for flip in chosen}
        losers = [effect for effect in measured.effects if effect.flips and effect.gain <= 0]
        if not measured.violations and measured.rules == self._rules:
            self._keep_if_best(self._rules, measured.code, measured.size)
        for violation in measured.violations:
            if not violation.blame(tried) and not any(violation.name in e.names for e in losers):
                # Earlier winners were within a guard one by one, and are not together.
                for key in violation.blame(self._rules):
                    self._runner.refuse(key, violation, self._saved.get(key, 0))
                    del self._rules[key]
        self._code = credit.merge(self._code, measured.code, losers)

    def _keep_if_best(self, rules: flips.Rules, code: compiled.CompiledModule, size: int) -> None:
        if size < self._best:
            self._best, state = size, self._state
            # A rule whose function is no longer called does nothing.
            called = {call.callee_key for calls in code.calls.values() for call in calls}
            self._rules = {
                key: rule
                for key, rule in rules.items()
                if key in called or llvm_options.is_option(key)
            }
            state.rules, state.code = dict(self._rules), code
            state.saved = {key: self._saved.get(key, 0) for key in state.rules}
