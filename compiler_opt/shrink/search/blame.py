"""Finds the rules that made a binary break a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler_opt.binary.image import base_name
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.search import program as programs


def rules_at_fault(
    program: programs.Program, violations: Sequence[Violation]
) -> dict[str, dict[Setting, Violation]]:
    """By target, the settings that should go, each with its violation. There is at least one."""
    at_fault: dict[str, dict[Setting, Violation]] = {}
    for violation in violations:
        blamed = list(_nearby(program, violation, options=False))
        for name, key in blamed or _nearby(program, violation, options=True):
            at_fault.setdefault(name, {}).setdefault(key, violation)
    if not at_fault:  # With no suspect, the half that saved least must go.
        targets = program.targets.items()
        keys = sorted((t.state.saved.get(k, 0), n, k) for n, t in targets for k in t.state.settings)
        for _, name, key in keys[: len(keys) // 2 + 1]:
            at_fault.setdefault(name, {})[key] = violations[0]
    return at_fault


def _nearby(
    program: programs.Program, violation: Violation, *, options: bool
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
