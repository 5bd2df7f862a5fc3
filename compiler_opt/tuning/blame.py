"""Finds the rules that made a binary break a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler_opt.guards.comparison import Violation
from compiler_opt.guards.image import base_name
from compiler_opt.llvm.options import is_option
from compiler_opt.plans.rules import BEFORE
from compiler_opt.tuning import program as programs


def rules_at_fault(
    program: programs.Program, violations: Sequence[Violation]
) -> dict[str, dict[str, Violation]]:
    """By target, the keys that should go, each with its violation. There is at least one."""
    found: dict[str, dict[str, Violation]] = {}
    for violation in violations:
        blamed = list(_nearby(program, violation, options=False))
        for name, key in blamed or _nearby(program, violation, options=True):
            found.setdefault(name, {}).setdefault(key, violation)
    if not found:  # With no suspect, the half that saved least must go.
        targets = program.targets.items()
        keys = sorted((t.state.saved.get(k, 0), n, k) for n, t in targets for k in t.state.rules)
        for _, name, key in keys[: len(keys) // 2 + 1]:
            found.setdefault(name, {})[key] = violations[0]
    return found


def _nearby(
    program: programs.Program, violation: Violation, *, options: bool
) -> Iterator[tuple[str, str]]:
    """In each target that has a violation's functions: their rules, or its least useful option."""
    for name, target in program.targets.items():
        state = target.state
        names = {*state.code.frames, *target.plain.frames} if state.rules else set()
        functions = [each for each in names if base_name(each) in violation.functions]
        if not functions or not target.guards:
            continue
        if options:
            keys = sorted(filter(is_option, state.rules), key=lambda key: state.saved.get(key, 0))
            yield from ((name, key) for key in keys[: (len(keys) + 1) // 2])
        else:
            suspects = target.guards.suspects(state.code, functions)
            yield from ((name, key) for key in state.rules if key.removeprefix(BEFORE) in suspects)
