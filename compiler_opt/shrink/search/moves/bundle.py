"""Tries at once the options that seldom lose, since each alone would take a link."""

from __future__ import annotations

from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import Scope
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.search import flips
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_OF_COMPILES = "bundle of options before the link"
# By its name in the search's state: its options, and the share of a unit that it usually saves.
_BUNDLES = {
    "bundle of options": (llvm_options.BUNDLE, 0.015),
    "bundle for the outliner": (llvm_options.FOR_THE_OUTLINER, 0.01),
    "bundle for unwind data": (("-outliner-benefit-threshold=32",), 0.008),
    "bundle of endings": (("-optimise-twice",), 0.007),
    "bundle for short calls": (("-inline-threshold=-25",), 0.004),
    _OF_COMPILES: ((), 0.002),
}


def for_compiles(climb: UnitClimb) -> list[LlvmOption]:
    """The options that may go to the compiles that feed a link."""
    names = llvm_options.BEFORE_LINK if climb.job.scope_of_compiles is Scope.BEFORE_LINK else ()
    return [LlvmOption(name, Scope.BEFORE_LINK) for name in names]


def _untried(climb: UnitClimb) -> dict[str, list[LlvmOption]]:
    """The bundles that no worker has tried. A link would redo what its compiles were spared."""
    before = for_compiles(climb)
    bundles = {name: [*map(LlvmOption, names)] for name, (names, _) in _BUNDLES.items()}
    bundles[_OF_COMPILES] = [*before, *(LlvmOption(key.name) for key in before)]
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
        shares = (_BUNDLES[name][1] for name in _untried(climb) if index == count - 1)
        return max(shares, default=0) * climb.cost

    def turn(self, rival: float) -> Proposals[None]:
        climb = self._climb
        if not (promise := self.promise()) or promise < rival:
            return
        (name, keys), cost = next(iter(_untried(climb).items())), climb.cost
        if climb.has_room(1, scope=keys[0].scope):
            yield from given.within_guards(
                climb, flips.applied(map(flips.Flip, keys), climb.settings)
            )
            gain = int(cost - climb.cost)
            climb.state.trials[name] = Attempt("", gain, 1)
            climb.state.saved |= dict.fromkeys(keys, gain // len(keys))
