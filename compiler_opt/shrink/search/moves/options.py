"""Tries LLVM's options, each in a compile of its own."""

from __future__ import annotations

import dataclasses

from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import Scope
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.search import flips, ranking
from compiler_opt.shrink.search.candidate_features import CandidateFeatures
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.moves import alone, bundle
from compiler_opt.shrink.search.unit_climb import UnitClimb

_LEAST_GAIN = 0.25  # In bytes, for an option to be worth a compile.
# The ranking was not fitted to these, so each is expected to save one share of its unit.
UNRANKED = (
    *("-link-twice", "-clean-up", "-sink-last", "-lsr-preferred-addressing-mode=postindexed"),
    *("-addr-sink-using-gep=false", "-min-jump-table-entries=16"),
    *("-inline-threshold=-25", llvm_options.BOUND, *llvm_options.FOR_THE_OUTLINER),
    *(option for option in llvm_options.REASONS if option.startswith("-outliner")),
)
_UNRANKED_SHARE = 0.0005
_SHARE_FOR_UNDOING = 0.05
_LEAST_BYTES = 100  # The ranking overrates them for a unit of a few instructions.


def _undoing(option: flips.Flip) -> flips.Flip:
    gain = _SHARE_FOR_UNDOING * option.expected_gain
    return dataclasses.replace(option, value=-option.value, expected_gain=gain)


class Options(Move):
    """The most promising first."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb, (index, count) = climb, climb.share
        names = climb.job.llvm_options[index::count] if climb.cost >= _LEAST_BYTES else ()
        features = CandidateFeatures(climb, climb.settings, climb.measurement)
        keys = [LlvmOption(name) for name in names if name != llvm_options.BOUND]
        keys += [key for key in bundle.for_compiles(climb) if key.name in names]
        ranked = features.best_first(ranking.OPTIONS, [*map(flips.Flip, keys)])
        for option in ranked:
            if option.setting.name in UNRANKED or option.setting.scope is Scope.BEFORE_LINK:
                option.expected_gain = _UNRANKED_SHARE * climb.cost
        ranked.sort(key=lambda option: -option.expected_gain)
        self._ranked = [option for option in ranked if option.expected_gain >= _LEAST_GAIN]

    def _open(self) -> list[flips.Flip]:
        climb = self._climb
        # One that came in a bundle may have lost, unseen.
        changes = (
            _undoing(f) if f.setting in climb.settings else f
            for f in alone.untried(climb, self._ranked)
        )
        waiting = bundle.to_come(climb)
        return alone.untried(climb, (flip for flip in changes if flip.setting not in waiting))

    def promise(self) -> float:
        return max((option.expected_gain for option in self._open()), default=0)

    def turn(self, rival: float) -> Proposals[None]:
        for option in self._open():
            if option.expected_gain >= rival and self._climb.has_room(
                1, scope=option.setting.scope
            ):
                yield from alone.try_alone(self._climb, option)
