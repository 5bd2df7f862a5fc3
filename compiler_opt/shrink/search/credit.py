"""Gives each flip of a compile its own share of the change in size.

A flip changes its callers, whatever they were inlined into, and the functions that appear or go
as a result. Following those links splits the differences between two compiles into effects that
do not touch, each of which can be kept or dropped alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled
from compiler_opt.compiling.setting import Setting


class Change(Protocol):
    """A new answer for a setting's calls, and the (caller, call) that had another."""

    setting: Setting
    sites: list[tuple[str, compiled.Call]]

    @property
    def answer(self) -> int: ...


_Change = TypeVar("_Change", bound=Change)


@dataclasses.dataclass
class Effect(Generic[_Change]):
    """Flips whose results cannot be told apart, the names that they touch, and the bytes saved."""

    flips: list[_Change] = dataclasses.field(default_factory=list)  # Empty if unexplained.
    names: set[str] = dataclasses.field(default_factory=set)
    gain: int = 0


class _Groups:
    """Union-find over names."""

    def __init__(self) -> None:
        self.parents: dict[str, str] = {}

    def find(self, name: str) -> str:
        while (parent := self.parents.setdefault(name, name)) != name:
            self.parents[name] = name = self.parents[parent]
        return name

    def join(self, first: str, others: Iterable[str]) -> None:
        root = self.find(first)
        for other in others:
            self.parents[self.find(other)] = root


def _inlined(calls: Sequence[compiled.Call]) -> list[str]:
    return [call.callee for call in calls if call.inlined]


def split(
    tried: Sequence[_Change],
    before: compiled.CompiledModule,
    after: compiled.CompiledModule,
    breakdowns: tuple[link_model.SizeBreakdown, link_model.SizeBreakdown],
) -> list[Effect[_Change]]:
    """Splits the difference between two compiles of a module into effects."""
    old, new = (breakdown.accounts for breakdown in breakdowns)
    changed = {name for name in old.keys() | new.keys() if old[name] != new[name]}
    changed |= before.pieces.keys() ^ after.pieces.keys()
    changed |= {
        n
        for n in breakdowns[0].live + breakdowns[1].live
        if breakdowns[0].live[n] != breakdowns[1].live[n]
    }
    groups = _Groups()
    edited = _join_edited_bodies(groups, before, after)
    for flip in tried:
        groups.join(
            f"flip {flip.setting}", (caller for caller, _ in flip.sites if caller in edited)
        )
    answers = {flip.setting: flip.answer for flip in tried}
    for caller in edited:
        for call in after.calls.get(caller, ()):
            fired = (
                k for k in (call.callee_rule, call.site_rule) if answers.get(k) == call.inlined
            )
            groups.join(caller, (f"flip {key}" for key in fired))
    _join_consequences(groups, edited, changed, (before, after), breakdowns)

    effects: dict[str, Effect[_Change]] = collections.defaultdict(Effect)
    for flip in tried:
        effects[groups.find(f"flip {flip.setting}")].flips.append(flip)
    for name in sorted(changed | groups.parents.keys()):
        effect = effects[groups.find(name)]
        effect.names.add(name)
        effect.gain += old[name] - new[name]
    return list(effects.values())


def _join_edited_bodies(
    groups: _Groups, before: compiled.CompiledModule, after: compiled.CompiledModule
) -> set[str]:
    """Returns the functions whose code differs, each joined to those that hold a copy of it."""
    # A body that is in neither object, not even inlined, joins nothing.
    present = compiled.hosts(before).keys() | compiled.hosts(after).keys()
    edited = {
        caller
        for caller in present
        if _inlined(before.calls.get(caller, ())) != _inlined(after.calls.get(caller, ()))
    }
    holders = collections.defaultdict(set)
    for code in (before, after):
        for caller in present:
            for callee in _inlined(code.calls.get(caller, ())):
                holders[callee].add(caller)
    pending = list(edited)
    while pending:
        function = pending.pop()
        groups.join(function, holders[function])
        pending += holders[function] - edited
        edited |= holders[function]
    return edited


def _join_consequences(
    groups: _Groups,
    edited: set[str],
    changed: set[str],
    compiles: tuple[compiled.CompiledModule, compiled.CompiledModule],
    breakdowns: tuple[link_model.SizeBreakdown, link_model.SizeBreakdown],
) -> None:
    """Joins whatever came or went to the functions that began or ceased to need it."""
    pending, seen = list(edited), set(edited)
    while pending:
        name = pending.pop()
        old, new = (
            set(
                code.pieces[name].references if name in code.pieces and breakdown.live[name] else ()
            )
            | breakdown.folds.get(name, set())
            for code, breakdown in zip(compiles, breakdowns, strict=True)
        )
        # Sections shared by the whole module, such as its strings, would join everything.
        # A function's own may stay even if it is dead.
        referred = (
            t for code in compiles if name in code.pieces for t in code.pieces[name].references
        )
        own = {target for target in referred if target.startswith(".") and target.endswith(name)}
        targets = ({target for target in old ^ new if not target.startswith(".")} | own) & changed
        groups.join(name, targets)
        pending += targets - seen
        seen |= targets


def merge(
    before: compiled.CompiledModule, after: compiled.CompiledModule, dropped: Iterable[Effect]
) -> compiled.CompiledModule:
    """What a compile without the dropped effects should give, which saves making it."""
    merged = compiled.CompiledModule(dict(after.calls), dict(after.pieces))
    for name in sorted({name for effect in dropped for name in effect.names}):
        merged.calls.pop(name, None)
        merged.pieces.pop(name, None)
        if name in before.calls:
            merged.calls[name] = before.calls[name]
        if name in before.pieces:
            merged.pieces[name] = before.pieces[name]
    return merged
