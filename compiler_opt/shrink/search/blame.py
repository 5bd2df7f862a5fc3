"""Finds the settings that made a binary break a guard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt.binary.image import base_name
from compiler_opt.compiling.setting import Setting
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.repair import Fix
from compiler_opt.shrink.search.program import Program, Target


class Suspects(NamedTuple):
    """Some settings of one target that stand or fall together, and the bytes that each saved."""

    target: str
    settings: dict[Setting, int]
    saved: dict[Setting, int]

    @property
    def worth(self) -> int:
        return sum(self.saved.values())


def in_groups(
    program: Program, at_fault: Mapping[tuple[str, Setting], Violation]
) -> list[Suspects]:
    """Each option alone, and the rules of each violation together."""
    groups: dict[tuple[str, str], Suspects] = {}
    for (name, key), violation in at_fault.items():
        label = violation.name if key.function else str(key)
        group = groups.setdefault((name, label), Suspects(name, {}, {}))
        state = program.targets[name].state
        group.settings[key], group.saved[key] = state.settings[key], state.saved.get(key, 0)
    return list(groups.values())


def rules_at_fault(
    program: Program, violations: Sequence[Violation], *, is_late: bool = False
) -> dict[tuple[str, Setting], Violation]:
    """The settings that should go, each with its target's name, and their violations.

    If it `is_late`, the next build must pass, so every attribute goes that made a frame larger.
    """
    at_fault: dict[tuple[str, Setting], Violation] = {}
    for violation in violations:
        held = (r for remedy in violation.remedies for r in remedy if r.kind is Fix.HOLD)
        on_the_way = {*violation.functions, *(repair.what for repair in held)}
        blamed = [*_rules(program, violation.functions), *_rules(program, on_the_way, grown=True)]
        for each in blamed or _options(program, violation.functions, is_late=is_late):
            at_fault.setdefault(each, violation)
    for name, key in _rules(program, None, grown=True) if is_late else ():
        if key.changes:
            at_fault.setdefault((name, key), violations[0])
    if not at_fault:  # With no suspect, the half that saved least must go.
        targets = program.targets.items()
        keys = sorted((t.state.saved.get(k, 0), n, k) for n, t in targets for k in t.state.settings)
        return {(name, key): violations[0] for _, name, key in keys[: len(keys) // 2 + 1]}
    return at_fault


def _functions(target: Target, names: Set[str] | None) -> set[str]:
    """Those of a target that has settings. With no names, all."""
    own = {*target.state.code.frames, *target.plain.frames} if target.state.settings else set()
    return {each for each in own if names is None or base_name(each) in names}


def _rules(
    program: Program, names: Set[str] | None, *, grown: bool = False
) -> Iterator[tuple[str, Setting]]:
    """The attributes of some functions, or of those that have `grown`, and the rules nearby."""
    for name, target in program.targets.items():
        state, functions = target.state, _functions(target, names)
        if grown:
            now, was = state.code.frames, target.plain.frames
            functions = {each for each in functions if now.get(each, 0) > was.get(each, 0)}
        if functions and target.guards:
            suspects = target.guards.suspects(state.code, functions)
            for key in state.settings:
                if key.changes in functions if key.changes else key.function in suspects:
                    yield name, key


def _options(program: Program, names: Set[str], *, is_late: bool) -> Iterator[tuple[str, Setting]]:
    """In each target that has some functions, the likeliest of its options, or all."""
    for name, target in program.targets.items():
        if target.guards and _functions(target, names):
            saved, keys = target.state.saved, (k for k in target.state.settings if not k.function)
            ordered = sorted(keys, key=lambda key: saved.get(key, 0))
            yield from ((name, key) for key in (ordered if is_late else likeliest(ordered)))


def likeliest(options: Sequence[Setting]) -> Sequence[Setting]:
    """Those that change inlining, or else the first half of those that can change frames."""
    framing = [key for key in options if key.name not in llvm_options.KEEP_FRAMES] or options
    inlining = [key for key in options if key.name in llvm_options.INLINE]
    return inlining or framing[: (len(framing) + 1) // 2]
