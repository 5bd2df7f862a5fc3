"""Tries at once the options that seldom lose, since each alone would take a link."""

from __future__ import annotations

from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import ON, Scope
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_OF_UNIT, _OF_COMPILES = "bundle of options", "bundle of options before the link"
_USUAL_SHARES = {_OF_UNIT: 0.015, _OF_COMPILES: 0.005}


def for_compiles(climb: UnitClimb) -> list[LlvmOption]:
    """The options that may go to the compiles that feed a link."""
    names = llvm_options.BEFORE_LINK if climb.job.scope_of_compiles is Scope.BEFORE_LINK else ()
    return [LlvmOption(name, Scope.BEFORE_LINK) for name in names]


def _untried(climb: UnitClimb) -> dict[str, list[LlvmOption]]:
    """The bundles that no worker has tried. A link would redo what its compiles were spared."""
    before = for_compiles(climb)
    bundles = {
        _OF_UNIT: [*map(LlvmOption, llvm_options.BUNDLE)],
        _OF_COMPILES: [*before, *(LlvmOption(key.name) for key in before)],
    }
    return {
        name: allowed
        for name, keys in bundles.items()
        if Bundle in climb.job.moves and name not in climb.state.trials
        if climb.settings.keys().isdisjoint(keys) and (allowed := [*filter(climb.job.allows, keys)])
    }


def to_come(climb: UnitClimb) -> set[LlvmOption]:
    """The options that are to wait for their bundles."""
    return {key for keys in _untried(climb).values() for key in keys}


class Bundle(Move):
    """If one loses or breaks a guard, its options are tried one by one as usual."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb = climb

    def promise(self) -> float:
        climb, (index, count) = self._climb, self._climb.share
        shares = map(_USUAL_SHARES.__getitem__, _untried(climb) if index == count - 1 else ())
        return max(shares, default=0) * climb.cost

    def turn(self, rival: float) -> Proposals[None]:
        climb = self._climb
        if (promise := self.promise()) and promise >= rival and climb.has_room(1):
            name, keys = next(iter(_untried(climb).items()))
            trial = yield {**climb.settings, **dict.fromkeys(keys, ON)}
            climb.state.trials[name] = Attempt("", int(trial.gain), 1)
            climb.state.saved |= dict.fromkeys(keys, int(trial.gain) // len(keys))
