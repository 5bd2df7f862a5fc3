"""Gives each flip of a compile its own share of the change in size.

A flip changes its callers, whatever they were inlined into, and the functions that appear or go
as a result. Following those links splits the differences between two builds into effects that
do not touch, each of which can be kept or dropped alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from compiler_opt.tuning import flips, link_model


@dataclasses.dataclass
class Effect:
    flips: list[flips.Flip] = dataclasses.field(default_factory=list)  # Empty if unexplained.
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


def _inlined(calls: Sequence[flips.Call]) -> list[str]:
    return [call.callee for call in calls if call.inlined]


def split(
    tried: Sequence[flips.Flip],
    before: flips.Build,
    after: flips.Build,
    bills: tuple[link_model.Bill, link_model.Bill],
) -> list[Effect]:
    old, new = (bill.accounts for bill in bills)
    changed = {name for name in old.keys() | new.keys() if old[name] != new[name]}
    changed |= before.pieces.keys() ^ after.pieces.keys()
    changed |= {n for n in bills[0].live + bills[1].live if bills[0].live[n] != bills[1].live[n]}
    groups = _Groups()
    edited = _join_edited_bodies(groups, before, after)
    for flip in tried:
        groups.join("flip " + flip.key, (caller for caller, _ in flip.sites if caller in edited))
    keys = {flip.key: flip.answer for flip in tried}
    for caller in edited:
        for call in after.calls.get(caller, ()):
            fired = (k for k in (call.callee_key, call.call_key) if keys.get(k) == call.inlined)
            groups.join(caller, ("flip " + key for key in fired))
    _join_consequences(groups, edited, changed, (before, after), bills)

    effects: dict[str, Effect] = collections.defaultdict(Effect)
    for flip in tried:
        effects[groups.find("flip " + flip.key)].flips.append(flip)
    for name in changed | groups.parents.keys():
        effect = effects[groups.find(name)]
        effect.names.add(name)
        effect.gain += old[name] - new[name]
    return list(effects.values())


def _join_edited_bodies(groups: _Groups, before: flips.Build, after: flips.Build) -> set[str]:
    """Returns the functions whose code differs, each joined to those that hold a copy of it."""
    # A body that is in neither object, not even inlined, joins nothing.
    present = flips.hosts(before).keys() | flips.hosts(after).keys()
    edited = {
        caller
        for caller in present
        if _inlined(before.calls.get(caller, ())) != _inlined(after.calls.get(caller, ()))
    }
    holders = collections.defaultdict(set)
    for build in (before, after):
        for caller in present:
            for callee in _inlined(build.calls.get(caller, ())):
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
    builds: tuple[flips.Build, flips.Build],
    bills: tuple[link_model.Bill, link_model.Bill],
) -> None:
    """Joins whatever came or went to the functions that began or ceased to need it."""
    pending, seen = list(edited), set(edited)
    while pending:
        name = pending.pop()
        old, new = (
            set(build.pieces[name].references if name in build.pieces and bill.live[name] else ())
            | bill.folds.get(name, set())
            for build, bill in zip(builds, bills, strict=True)
        )
        # Sections shared by the whole module, such as its strings, would join everything.
        own = {target for target in old | new if target.startswith(".") and target.endswith(name)}
        targets = ({target for target in old ^ new if not target.startswith(".")} | own) & changed
        groups.join(name, targets)
        pending += targets - seen
        seen |= targets


def merge(before: flips.Build, after: flips.Build, dropped: Iterable[Effect]) -> flips.Build:
    """What a compile without the dropped effects should give, which saves making it."""
    merged = flips.Build(dict(after.calls), dict(after.pieces))
    for name in {name for effect in dropped for name in effect.names}:
        merged.calls.pop(name, None)
        merged.pieces.pop(name, None)
        if name in before.calls:
            merged.calls[name] = before.calls[name]
        if name in before.pieces:
            merged.pieces[name] = before.pieces[name]
    return merged
