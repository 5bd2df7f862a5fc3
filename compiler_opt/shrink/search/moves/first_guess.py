"""Inlines at once all that the ranking favours in a link, and then keeps what seems to have paid.

Packed flips may not share a caller, and in a large program a few functions call nearly everything.
These may, so each one's gain is only an estimate. A second link shows what the winners really save.
"""

from __future__ import annotations

from compiler_opt.compiling import survivors
from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.setting import Scope
from compiler_opt.shrink.search import flips, ranking
from compiler_opt.shrink.search.candidate_features import CandidateFeatures
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_LEAST_GAIN = 2  # Expected, in bytes.
_MOST_COPIED_BYTES = 200  # A larger loss would hide the gains of others in its callers.
_CLEAR_LOSS = -20
_WORTH = 2.5  # As for a link's packed flips, which have fewer to offer and so come after.
_NAME = "first guess"


class FirstGuess(Move):
    """Each callee is guessed once. One that holds or is held by another waits for a later turn."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb = climb
        self._drawn: tuple[CompiledModule | None, list[flips.Flip]] = (None, [])

    def _is_open(self, flip: flips.Flip) -> bool:
        climb, key = self._climb, flip.setting
        if key.scope is not Scope.UNIT or not flip.answer or key in climb.settings:
            return False
        piece, tried = climb.measurement.pieces.get(key.name), climb.state.trials
        is_small = piece and (flip.copies - 1) * piece.symbol_size <= _MOST_COPIED_BYTES
        is_new = f"{_NAME} {key}" not in tried and str(flip) not in tried
        return bool(is_small) and is_new and climb.is_mine(key) and climb.job.allows(key)

    def _draw(self) -> list[flips.Flip]:
        climb, code = self._climb, self._climb.measurement
        if self._drawn[0] is not code:
            features = CandidateFeatures(climb, climb.settings, code)
            ranked = features.best_first(
                ranking.FLIPS, [*filter(self._is_open, climb.possible(code))]
            )
            chosen, hosts = dict[str, flips.Flip](), set[str]()
            for flip in (each for each in ranked if each.expected_gain >= _LEAST_GAIN):
                callee = flip.setting.name
                own = (flip.footprint | flip.depends_on) - {callee}
                if callee not in chosen and callee not in hosts and own.isdisjoint(chosen):
                    chosen[callee] = flip
                    hosts |= own
            self._drawn = code, [*chosen.values()]
        return self._drawn[1]

    def promise(self) -> float:
        chosen = self._draw() if self._drawn[0] is None else self._drawn[1]
        return _WORTH * sum(flip.expected_gain for flip in chosen)

    def turn(self, rival: float) -> Proposals[None]:
        climb, start, before = self._climb, self._climb.settings, self._climb.measurement
        if self.promise() < rival or not climb.has_room(2) or not (chosen := self._draw()):
            return
        self._drawn = None, []
        trial = yield flips.applied(chosen, start)
        gains = self._gains(chosen, before, trial.measurement) if trial.measurement else {}
        keys = [flip.setting for flip in chosen]
        refused = {key: each for each in trial.violations for key in each.blame(keys)}
        winners, history = [], climb.state.trials
        for flip in chosen:
            key, gain = flip.setting, int(gains.get(flip.setting.name, 0))
            history[f"{_NAME} {key}"] = Attempt("", gain, 1)
            if gain > 0 and key in refused:
                climb.refuse(key, refused[key], gain)
            elif gain > 0:
                winners.append(flip)
                climb.state.saved[key] = gain
            elif gain <= _CLEAR_LOSS:
                history[str(flip)] = Attempt("", gain, 1)
        if winners and (settings := flips.applied(winners, start)) != climb.settings:
            yield from given.within_guards(climb, settings)

    def _gains(
        self, chosen: list[flips.Flip], before: CompiledModule, after: CompiledModule
    ) -> dict[str, float]:
        sites = (site for flip in chosen for site in flip.sites)
        old, new = (self._climb.job.size_model.weigh(code.pieces) for code in (before, after))
        return survivors.gains(before, after, sites, old.share, new.share)
