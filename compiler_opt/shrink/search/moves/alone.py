"""Gives one flip a trial to itself. A link's real size shows gains that credit misses."""

from __future__ import annotations

from collections.abc import Iterable

from compiler_opt.shrink.search import flips, ranking
from compiler_opt.shrink.search.candidate_features import CandidateFeatures
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_LAST_RESORT = 1e-9


def untried(climb: UnitClimb, changes: Iterable[flips.Flip]) -> list[flips.Flip]:
    """Those that have not had a trial to themselves."""
    allowed = (flip for flip in changes if climb.job.allows(flip.setting))
    return [flip for flip in allowed if f"alone {flip}" not in climb.state.trials]


def try_alone(climb: UnitClimb, flip: flips.Flip) -> Proposals[None]:
    """On top of the best settings."""
    trial = yield flips.applied([flip], climb.settings)
    climb.state.trials[f"alone {flip}"] = Attempt("", int(trial.gain), 1)
    if trial.gain > 0 and trial.violations:
        climb.refuse(flip.setting, trial.violations[0], trial.gain)
    elif trial.gain > 0:
        climb.state.saved[flip.setting] = int(trial.gain)


class Alone(Move):
    """Has its turn when no other move has anything left."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb, self._is_spent = climb, False

    def _open(self) -> list[flips.Flip]:
        climb = self._climb
        possible = climb.possible(climb.measurement)
        return untried(climb, (flip for flip in possible if climb.is_mine(flip.setting)))

    def promise(self) -> float:
        return 0 if self._is_spent else _LAST_RESORT

    def turn(self, rival: float) -> Proposals[None]:
        climb = self._climb
        while not rival and climb.has_room(1):
            self._is_spent = not (candidates := self._open())
            if self._is_spent:
                return
            features = CandidateFeatures(climb, climb.settings, climb.measurement)
            yield from try_alone(self._climb, features.best_first(ranking.FLIPS, candidates)[0])
