"""Finds the settings that made a binary break a guard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler_opt.binary.image import base_name
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.search.program import Program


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
    program: Program, violations: Sequence[Violation]
) -> dict[tuple[str, Setting], Violation]:
    """The settings that should go, each with its target's name, and their violations."""
    at_fault: dict[tuple[str, Setting], Violation] = {}
    for violation in violations:
        blamed = list(_nearby(program, violation, options=False))
        for each in blamed or _nearby(program, violation, options=True):
            at_fault.setdefault(each, violation)
    if not at_fault:  # With no suspect, the half that saved least must go.
        targets = program.targets.items()
        keys = sorted((t.state.saved.get(k, 0), n, k) for n, t in targets for k in t.state.settings)
        return {(name, key): violations[0] for _, name, key in keys[: len(keys) // 2 + 1]}
    return at_fault


def _nearby(
    program: Program, violation: Violation, *, options: bool
) -> Iterator[tuple[str, Setting]]:
    """In each target that has a violation's functions: their rules, or its least useful option."""
    for name, target in program.targets.items():
        state = target.state
        names = {*state.code.frames, *target.plain.frames} if state.settings else set()
        functions = [each for each in names if base_name(each) in violation.functions]
        if not functions or not target.guards:
            continue
        if options:
            keys = sorted(
                (k for k in state.settings if not k.function), key=lambda k: state.saved.get(k, 0)
            )
            yield from ((name, key) for key in keys[: (len(keys) + 1) // 2])
        else:
            suspects = target.guards.suspects(state.code, functions)
            rules = [key for key in state.settings if key.function in suspects and not key.changes]
            own = [key for key in state.settings if key.changes in functions]
            yield from ((name, key) for key in (*rules, *own))
