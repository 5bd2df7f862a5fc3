"""Screens rules in a search, where no binary comes out, by holding a compile against the plain one.

It names the calls at fault at once, so that few rules are left for the binary's guards to refuse.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.compiling import compiled
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.screen import kept_names

FRAME_ALLOWANCE_BYTES = 128
SECTION, FRAME, RECURSION, SYMBOL, KEEP = "section", "frame", "recursion", "symbol", "keep"
HARDENING, SPEED = "hardening", "speed"
CANARY_FAILURES = frozenset(("__stack_chk_fail", "__stack_chk_fail_local"))

_Inlinings = collections.Counter[tuple[str, str]]  # By (caller, callee).


class Known(NamedTuple):
    """What only the binary shows of its functions, by their names."""

    placed: Set[str] = frozenset()
    replaceable: Set[str] = frozenset()  # By a program that loads it, or by --wrap.
    recursive: Set[str] = frozenset()
    hot: Set[str] = frozenset()


class Violation(NamedTuple):
    """A broken guard, the function or symbol at which it broke, and what happened to that."""

    guard: str
    name: str
    detail: str
    suspects: frozenset[str]  # The callees whose changed inlining may have caused it.
    likeliest: frozenset[str] = frozenset()

    def blame(self, settings: Iterable[Setting]) -> list[Setting]:
        """Those of some settings that should go first."""
        ordered = sorted(settings)
        suspected = [key for key in ordered if key.function in self.suspects and not key.changes]
        likeliest = [key for key in suspected if key.function in self.likeliest]
        return likeliest or suspected or [key for key in ordered if key.changes == self.name]


@dataclasses.dataclass(frozen=True)
class Screen:
    """For one module or link, with what it needs to know of the program around that."""

    plain: compiled.CompiledModule
    recursive: Set[str]
    keep: Sequence[str] = ()
    enabled: bool = True  # `keep` and the hot list hold either way.
    frame_allowance: int = FRAME_ALLOWANCE_BYTES
    # Those of `recursive` whose only cycles pass through a function that never returns.
    recursive_on_error: Set[str] = frozenset()
    available: Set[str] = frozenset()  # Symbols that the program takes from libraries.
    required: Set[str] = frozenset()  # Those that other code may take from this module.
    # Of shared functions that this module's plain object has no copy of.
    other_frames: Mapping[str, int] = dataclasses.field(default_factory=dict)
    known: Known = Known()

    def __post_init__(self) -> None:
        plain = self.plain
        if self.enabled and not plain.frames and not plain.calls.keys().isdisjoint(plain.pieces):
            raise errors.ToolchainError(
                "the compiler reported no stack frames, so the guards cannot see them. Use a "
                "release of clang that this one supports, or upgrade compiler-opt."
            )

    def check(self, trial: compiled.CompiledModule) -> list[Violation]:
        """Every way in which a compile of the module breaks a guard."""
        change = self._change(trial)
        violations = [*self._kept(change)]
        if self.enabled:
            violations += [*_sections(change), *self._frames(change), *self._symbols(change)]
            violations += [*_canaries(change), *self._linked(change)]
        return violations

    def suspects(self, trial: compiled.CompiledModule, functions: Iterable[str]) -> set[str]:
        """The callees that are inlined differently in or around some functions."""
        return set().union(*map(self._change(trial).around, functions))

    def _change(self, trial: compiled.CompiledModule) -> _Change:
        old, new = self._plain_inlinings, _inlinings(trial)
        changed = collections.defaultdict(set)  # By caller, the callees.
        for caller, callee in (old - new) + (new - old):
            changed[caller].add(callee)
        return _Change(self.plain, trial, changed)

    @functools.cached_property
    def _plain_inlinings(self) -> _Inlinings:
        return _inlinings(self.plain)

    @functools.cached_property
    def kept_names(self) -> set[str]:
        """The module's functions that match `keep`, or that handle secrets."""
        return {
            name
            for name in self._names
            if kept_names.matches(name, self.keep) or self.enabled and kept_names.is_secret(name)
        }

    @functools.cached_property
    def hot_names(self) -> set[str]:
        return self._names & self.known.hot

    @functools.cached_property
    def _names(self) -> set[str]:
        callees = {call.callee for calls in self.plain.calls.values() for call in calls}
        return callees | self.plain.calls.keys() | self.plain.frames.keys()

    def _kept(self, change: _Change) -> Iterable[Violation]:
        for name in sorted(self.kept_names):
            if suspects := change.around(name):
                yield Violation(KEEP, name, "is to be left alone", suspects)
        for name in sorted(self.hot_names):
            if suspects := change.around(name):
                yield Violation(SPEED, name, "is hot", suspects)

    def _linked(self, change: _Change) -> Iterable[Violation]:
        for name in sorted(self._names & self.known.placed):
            if suspects := change.around(name):
                yield Violation(SECTION, name, "is to stay where and as it is", suspects)
        for name in sorted(self._names & self.known.replaceable):
            if suspects := change.calls_to(name):
                yield Violation(SYMBOL, name, "can be replaced when it is linked", suspects)

    def _frames(self, change: _Change) -> Iterable[Violation]:
        for name, size in change.trial.frames.items():
            is_recursive = name in self.recursive or name in self.known.recursive
            allowance = 0 if is_recursive else self.frame_allowance
            before = self.plain.frames.get(name, self.other_frames.get(name))
            if before is None:
                # It is no longer inlined, so it brings a frame that was part of its callers'.
                # Error handlers seldom nest, so a small one may join their cycles.
                before = 0 if is_recursive else size
                allowance = (
                    self.frame_allowance if name in self.recursive_on_error else -is_recursive
                )
            if size > before + allowance:
                suspects = change.inside(name) if name in self.plain.frames else change.around(name)
                large = {n for n in suspects if 2 * self.plain.frames.get(n, 0) >= size - before}
                detail = f"would have a frame of {size} bytes, not {before}"
                if name not in self.plain.frames and not before:
                    detail = "would add its frame to a cycle of calls"
                guard = RECURSION if is_recursive else FRAME
                yield Violation(guard, name, detail, suspects, frozenset(large))

    def _symbols(self, change: _Change) -> Iterable[Violation]:
        plain, trial = self.plain, change.trial
        needed = set(plain.versions.values())
        certain = {name for name, version in trial.versions.items() if version in needed}
        for name in sorted(trial.undefined() - plain.undefined() - certain - set(self.available)):
            users = [user for user, piece in trial.pieces.items() if name in piece.references]
            suspects = change.calls_to(name) or frozenset().union(*map(change.around, users))
            yield Violation(SYMBOL, name, "would be needed, and may not exist", suspects)
        for name in sorted((plain.pieces.keys() - trial.pieces.keys()) & self.required):
            suspects = change.calls_to(name) or frozenset().union(*change.changed.values())
            yield Violation(SYMBOL, name, "would go, and other files need it", suspects)


@dataclasses.dataclass
class _Change:
    plain: compiled.CompiledModule
    trial: compiled.CompiledModule
    changed: Mapping[str, set[str]]

    @functools.cached_property
    def _callees(self) -> set[str]:
        return set().union(*self.changed.values())

    def calls_to(self, name: str) -> frozenset[str]:
        return frozenset({name} & self._callees)

    def inside(self, name: str) -> frozenset[str]:
        """The callees that are inlined differently anywhere in a function's code."""
        body = compiled.inlined_into(self.plain, [name]) | compiled.inlined_into(self.trial, [name])
        return frozenset(callee for part in body for callee in self.changed.get(part, ()))

    def around(self, name: str) -> frozenset[str]:
        """Those, and the function itself if it is inlined differently, or what brought it along."""
        if not self.calls_to(name):
            return self.inside(name)
        # Its calls are judged again in each function that one of its callers is inlined into.
        callers = {
            caller
            for caller, calls in self.plain.calls.items()
            if any(call.callee == name for call in calls)
        }
        return self.inside(name) | {name} | (callers & self._callees)


def _inlinings(module: compiled.CompiledModule) -> _Inlinings:
    return collections.Counter(
        (caller, call.callee)
        for caller, calls in module.calls.items()
        for call in calls
        if call.inlined
    )


def _sections(change: _Change) -> Iterable[Violation]:
    sides = (change.plain.pieces, change.trial.pieces)
    placed = {name: p.section for side in sides for name, p in side.items() if p.section}
    for name, section in sorted(placed.items()):
        # Sections of one name are told apart by a number, which other changes can shift.
        old, new = (
            {target.partition("#")[0] for target in side[name].references} if name in side else None
            for side in sides
        )
        suspects = change.around(name)
        if suspects or (old is None) != (new is None) or (new or set()) - (old or set()):
            yield Violation(SECTION, name, f"is in the section {section}", suspects)


def _canaries(change: _Change) -> Iterable[Violation]:
    plain, trial = change.plain, change.trial

    def has_canary(code: compiled.CompiledModule, name: str) -> bool:
        return name in code.pieces and not CANARY_FAILURES.isdisjoint(code.pieces[name].references)

    if not (protected := {name for name in plain.pieces if has_canary(plain, name)}):
        return
    for host in sorted(trial.frames.keys() & trial.pieces.keys()):
        is_protected = has_canary(trial, host)
        if is_protected and (host in protected or host not in plain.pieces):
            continue
        absorbed = compiled.inlined_into(trial, [host]) - compiled.inlined_into(plain, [host])
        if moved := absorbed & protected:
            how = "and gain a" if is_protected else "with no"
            detail = f"would hold the buffers of {min(moved)} {how} stack protector"
            yield Violation(HARDENING, host, detail, change.inside(host), frozenset(moved))
