"""Tries at once the options that seldom lose, since each alone would take a link."""

from __future__ import annotations

from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import ON
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_BUNDLE = "bundle of options"
_USUAL_SHARE = 0.015


def is_to_come(climb: UnitClimb) -> bool:
    """Whether some worker has yet to try it."""
    has_some = any(key.llvm_option in llvm_options.BUNDLE for key in climb.settings)
    return Bundle in climb.job.moves and _BUNDLE not in climb.state.trials and not has_some


class Bundle(Move):
    """If it loses or breaks a guard, the options are tried one by one as usual."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb = climb
        self._keys = [key for key in map(LlvmOption, llvm_options.BUNDLE) if climb.job.allows(key)]

    def promise(self) -> float:
        climb, (index, count) = self._climb, self._climb.share
        is_new = is_to_come(climb)
        return _USUAL_SHARE * climb.cost if self._keys and is_new and index == count - 1 else 0

    def turn(self, rival: float) -> Proposals[None]:
        climb = self._climb
        if (promise := self.promise()) and promise >= rival and climb.has_room(1):
            trial = yield {**climb.settings, **dict.fromkeys(self._keys, ON)}
            climb.state.trials[_BUNDLE] = Attempt("", int(trial.gain), 1)
            climb.state.saved |= dict.fromkeys(self._keys, int(trial.gain) // len(self._keys))
