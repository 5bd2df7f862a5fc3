"""Gives a frame pointer to the functions where it saves more unwind data than it adds code.

It changes no other function. So one trial turns it over everywhere, and a second keeps what paid.
"""

from __future__ import annotations

from collections.abc import Collection

from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.plans import rules
from compiler_opt.plans.kinds.attribute import Attribute
from compiler_opt.plans.setting import ON, Setting, Settings
from compiler_opt.tuning.climb import Move, Proposals
from compiler_opt.tuning.moves import given
from compiler_opt.tuning.unit_climb import UnitClimb
from compiler_opt.tuning.unit_state import Attempt

_SWEEP = "sweep of frame pointers"
# What a sweep saves: at first of the unwind data, and later of what has been saved since.
_SHARE_OF_UNWIND_DATA, _SHARE_OF_CHANGE = 0.2, 0.05
_MOST_SWEEPS = 6
_SLOT_BYTES = 16


class FramePointers(Move):
    """A frame may grow for it by one slot, unless it is on a cycle of calls."""

    def __init__(self, climb: UnitClimb) -> None:
        self._climb = climb

    def _open(self, code: CompiledModule) -> list[Setting]:
        job, live = self._climb.job, self._climb.job.size_model.weigh(code.pieces).live
        barred = {*job.guards.kept_names, *job.guards.known.placed} if job.guards else set()
        names = (n for n in code.frames.keys() & code.pieces.keys() if live[n] and n not in barred)
        free = (n for n in sorted(names) if rules.can_name(n) and not code.pieces[n].section)
        return list(filter(job.allows, (Attribute(f"{n},{rules.FRAME_POINTER}") for n in free)))

    def _room(self, name: str) -> int:
        guards = self._climb.job.guards
        is_recursive = guards and (name in guards.recursive or name in guards.known.recursive)
        return 0 if is_recursive else _SLOT_BYTES

    def promise(self) -> float:
        climb, last = self._climb, self._climb.state.trials.get(_SWEEP)
        if not climb.job.attributes or climb.share[0] or last and last.times >= _MOST_SWEEPS:
            return 0
        if last:
            return _SHARE_OF_CHANGE * max(last.gain - climb.cost, 0)
        pieces = (climb.measurement.pieces[key.function] for key in self._open(climb.measurement))
        return _SHARE_OF_UNWIND_DATA * sum(piece.size - piece.symbol_size for piece in pieces)

    def turn(self, rival: float) -> Proposals[None]:
        climb, last = self._climb, self._climb.state.trials.get(_SWEEP)
        if self.promise() <= rival or not climb.has_room(2):
            return
        start, before, keys = climb.settings, climb.measurement, self._open(climb.measurement)
        after = (yield _turned_over(start, keys)).measurement
        paid = {}
        for key in keys:
            if after and (name := key.function) in after.pieces:
                gain = before.pieces[name].size - after.pieces[name].size
                if gain > 0 and after.frames.get(name, 0) - before.frames[name] <= self._room(name):
                    paid[key] = gain
        if paid:
            climb.state.saved |= paid
            yield from given.within_guards(climb, _turned_over(start, paid))
        # Where nothing pays, as without unwind tables, later sweeps would find no more.
        times = (last.times if last else 0) + 1 if paid else _MOST_SWEEPS
        climb.state.trials[_SWEEP] = Attempt("", int(climb.cost), times)


def _turned_over(settings: Settings, keys: Collection[Setting]) -> dict[Setting, int]:
    turned = set(keys)
    kept = {key: value for key, value in settings.items() if key not in turned}
    return kept | {key: ON for key in keys if key not in settings}
