"""Packs many flips into one compile, and tries new ones on top of those that won."""

from __future__ import annotations

from collections.abc import Sequence

from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.setting import Scope, Setting, Settings
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import credit, flip_history, flips, ranking
from compiler_opt.shrink.search.candidate_features import CandidateFeatures
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_CHANCES, _MOST_HALVINGS = 2, 8
_LEAST_OF_BEST = 0.05
_IN_VAIN, _NEVER = "packed flips in vain", Attempt("", 0, 0)


def _total(chosen: Sequence[flips.Flip]) -> float:
    return sum(flip.expected_gain for flip in chosen)


class PackedFlips(Move):
    """The winners were not all in one compile, so a last one confirms them."""

    def __init__(self, climb: UnitClimb, scope: Scope = Scope.UNIT, worth: float = 1) -> None:
        """It takes the flips of one `scope`, and its promises count `worth` times."""
        self._climb, self._scope, self._worth = climb, scope, worth
        self._in_vain = _IN_VAIN if scope is Scope.UNIT else f"{_IN_VAIN} {scope.value}"
        self._drawn: tuple[CompiledModule | None, list[flips.Flip]] = (None, [])

    def _choose(self, settings: Settings, code: CompiledModule) -> list[flips.Flip]:
        climb, features = self._climb, CandidateFeatures(self._climb, settings, code)
        candidates = flip_history.open_flips(
            climb, code, lambda some: features.gains(ranking.FLIPS, some)
        )
        candidates = [flip for flip in candidates if flip.setting.scope is self._scope]
        if climb.job.traits:  # In a link, the long shots' effects would run into the others'.
            least = _LEAST_OF_BEST * max((flip.expected_gain for flip in candidates), default=0)
            candidates = [flip for flip in candidates if flip.expected_gain >= least]
        order = ranking.best_first if climb.tuning.ranked else ranking.shuffled
        mine = order([flip for flip in candidates if climb.is_mine(flip.setting)], climb.random)
        return flips.independent(mine, climb.tuning.flips_per_compile)

    def _draw(self) -> None:
        if self._drawn[0] is not (code := self._climb.measurement):
            self._drawn = code, self._choose(self._climb.settings, code)

    def promise(self) -> float:
        # A draw is dear, and another move's gain changes it little. So it stands until its turn.
        if self._drawn[0] is None:
            self._draw()
        return self._trust * _total(self._drawn[1])

    @property
    def _trust(self) -> float:
        """Halves with each turn in a row that saves nothing, so that other moves get theirs."""
        times = self._climb.state.trials.get(self._in_vain, _NEVER).times
        return float(0.5 ** min(times, _MOST_HALVINGS)) * self._worth

    def turn(self, rival: float) -> Proposals[None]:
        climb, start, before = self._climb, self._climb.settings, self._climb.measurement
        if self.promise() < rival:
            return
        self._draw()
        winners, estimate, chosen = dict(start), climb.measurement, self._drawn[1]
        while (
            chosen
            and self._trust * _total(chosen) >= rival
            and climb.has_room(2, scope=self._scope)
        ):
            trial = yield flips.applied(chosen, winners)
            effects = flip_history.credit_flips(climb, chosen, estimate, trial)
            self.learn(effects, trial.violations, winners, estimate)
            losers = [effect for effect in effects if effect.flips and effect.gain <= 0]
            estimate = credit.merge(estimate, trial.measurement or estimate, losers)
            self._drawn = None, []
            chosen = self._choose(winners, estimate) if climb.has_room(2, scope=self._scope) else []
        if winners not in (start, climb.settings):
            yield from given.within_guards(climb, winners)
        if estimate is not before:
            times = climb.state.trials.get(self._in_vain, _NEVER).times + 1
            climb.state.trials[self._in_vain] = Attempt(
                "", 0, times if climb.settings is start else 0
            )
        for key in winners.keys() - climb.settings.keys():
            # It is news again, unless its credit has proved false before.
            last = climb.state.trials.get(f"unconfirmed {key}", _NEVER)
            climb.state.trials[f"unconfirmed {key}"] = last._replace(times=last.times + 1)
            for value in (winners[key], -winners[key]) if last.times < _CHANCES else ():
                climb.state.trials.pop(str(flips.Flip(key, value)), None)

    def learn(
        self,
        effects: Sequence[credit.Effect[flips.Flip]],
        violations: Sequence[screen.Violation],
        winners: dict[Setting, int],
        before: CompiledModule,
    ) -> None:
        """Adds to the winners, which gave the code `before`."""
        climb, state = self._climb, self._climb.state
        for effect in effects:
            for flip in effect.flips:
                if effect.gain > 0:
                    flip.apply(winners)
                    state.saved[flip.setting] = effect.gain // len(effect.flips)
                elif flip.answer and flip.is_for_callee and len(effect.flips) == 1:
                    is_refused = any(each.blame([flip.setting]) for each in violations)
                    if climb.job.size_model.other_users.get(flip.setting.name) and not is_refused:
                        state.drop_costs[flip.setting.name] = -effect.gain
        tried = [flip.setting for effect in effects for flip in effect.flips]
        losers = [effect for effect in effects if effect.flips and effect.gain <= 0]
        for violation in violations:
            if not violation.blame(tried) and not any(violation.name in e.names for e in losers):
                # Earlier winners were within a guard one by one, and are not together.
                for key in violation.blame(winners):
                    climb.refuse(key, violation, state.saved.get(key, 0))
                    del winners[key]
