"""Gives an attribute to the functions that it makes smaller.

It changes no other function. So one trial turns it over everywhere, and a second keeps what paid.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from compiler_opt.compiling import attributes
from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.kinds import Attribute
from compiler_opt.compiling.setting import ON, Setting
from compiler_opt.shrink.search.climb import Move, Proposals
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt


class _Hope(NamedTuple):
    """What a sweep saves: at first of the code and unwind data, and then of what is saved since."""

    code: float
    unwind_data: float
    change: float


_HOPES = {
    attributes.FRAME_POINTER: _Hope(0, 0.2, 0.05),
    attributes.NO_FRAME_POINTER: _Hope(0.01, 0.05, 0.05),
    attributes.NO_TAIL_CALLS: _Hope(0.002, 0, 0.005),
    attributes.NO_JUMP_TABLES: _Hope(0.002, 0, 0.005),
    **dict.fromkeys(attributes.TUNINGS.values(), _Hope(0.005, 0, 0.01)),
    **dict.fromkeys(attributes.ARM_FEATURES, _Hope(0.002, 0, 0.005)),
}
_MOST_SWEEPS = 6
_SLOT_BYTES = 16


def _with_tables(code: CompiledModule, name: str) -> int:
    """A function's bytes, and those of the data that it names."""
    named = (each for each in code.pieces[name].references if each not in code.frames)
    return sum(code.pieces[each].size for each in {name, *named} if each in code.pieces)


class Sweep(Move):
    """A frame may grow for it by one slot, unless it is on a cycle of calls."""

    def __init__(self, attribute: str, climb: UnitClimb) -> None:
        self._attribute, self._climb, self._name = attribute, climb, f"sweep of {attribute}"
        self._is_feature = attribute in attributes.ARM_FEATURES
        # A function has one line for all its features, so one worker sweeps them all.
        index, count = climb.share
        self._is_mine = index == (count - 1 if self._is_feature else 0)

    def _open(self) -> list[str]:
        code, offered = self._climb.measurement, self._climb.job.attributes.get(self._attribute, ())
        return [name for name in sorted(offered) if name in code.frames and name in code.pieces]

    @functools.cached_property
    def _first_promise(self) -> float:
        code, hope = self._climb.measurement, _HOPES[self._attribute]
        live = self._climb.job.size_model.weigh(code.pieces).live
        pieces = (code.pieces[name] for name in self._open() if live[name])
        pieces = (piece for piece in pieces if piece.references)  # Little pays in a leaf.
        return sum(hope.code * p.size + hope.unwind_data * (p.size - p.symbol_size) for p in pieces)

    def promise(self) -> float:
        climb, last = self._climb, self._climb.state.trials.get(self._name)
        if not self._is_mine or not climb.job.attributes.get(self._attribute):
            return 0
        if last is None:
            return self._first_promise
        change = max(last.gain - climb.cost, 0) if last.times < _MOST_SWEEPS else 0
        return int(_HOPES[self._attribute].change * change)

    def _room(self, name: str) -> int:
        guards = self._climb.job.guards
        is_recursive = guards and (name in guards.recursive or name in guards.known.recursive)
        return 0 if is_recursive else _SLOT_BYTES

    def _turned_over(
        self, names: Iterable[str]
    ) -> dict[str, tuple[Setting | None, Setting | None]]:
        """For each function, the setting that goes and the one that comes."""
        job, changes = self._climb.job, dict[str, tuple[Setting | None, Setting | None]]()
        present = {
            key.function: key
            for key in self._climb.settings
            if isinstance(key, Attribute)
            if (key.own_features if self._is_feature else self._attribute in key.parts)
        }
        for name in names:
            old = present.get(name)
            parts = {*(old.parts if old else ())} ^ {self._attribute}
            new = Attribute(f"{name},{self._attribute}", job.scope_of_attributes)
            if self._is_feature:
                text = attributes.with_features(job.features, parts)
                new = Attribute(f"{name},{text}", job.scope_of_compiles)
            if not parts or job.allows(new):
                changes[name] = old, new if parts else None
        return changes

    def turn(self, rival: float) -> Proposals[None]:
        climb, last = self._climb, self._climb.state.trials.get(self._name)
        if not (promise := self.promise()) or promise < rival or not climb.has_room(2):
            return
        start, before, changes = climb.settings, climb.measurement, self._turned_over(self._open())

        def applied(names: Iterable[str]) -> dict[Setting, int]:
            gone, new = zip(*map(changes.__getitem__, names), strict=True)
            kept = {key: start[key] for key in start.keys() - set(gone)}
            return dict(sorted(kept.items())) | dict.fromkeys(filter(None, new), ON)

        after, paid = (yield applied(changes)).measurement if changes else None, []
        for name, (old, new) in changes.items():
            if after and name in after.pieces:
                gain = _with_tables(before, name) - _with_tables(after, name)
                if gain > 0 and after.frames.get(name, 0) - before.frames[name] <= self._room(name):
                    paid.append(name)
                    if new:
                        climb.state.saved[new] = gain + (
                            climb.state.saved.get(old, 0) if old else 0
                        )
        if paid:
            yield from given.within_guards(climb, applied(paid))
        times = (last.times if last else 0) + 1 if paid else _MOST_SWEEPS
        climb.state.trials[self._name] = Attempt("", int(climb.cost), times)


SWEEPS = [functools.partial(Sweep, attribute) for attribute in _HOPES]
