"""An interrupt handler changes no register that it has not saved.

The compiler decides what a handler saves before its outliner adds a call or a far jump, and each
of those takes a register.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from compiler_opt.binary.call_graph import Function
from compiler_opt.binary.machines import machine
from compiler_opt.llvm.objects import relocations
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

GUARD = "interrupts"
_STORES = re.compile(r"(?:c\.)?s[wd](?:sp)? (\w+),")
# RISC-V's destination comes first. These write to none.
_WRITES = re.compile(r"(?!(?:c\.)?(?:s[bhwd](?:sp)?|b\w+|jr) )\S+ (ra|[tsa]\d+),")
_LINKS = re.compile(r"(c\.)?(jalr?|call) [^,]*$")


def found_in(side: Side) -> list[Function]:
    """The functions that return from a trap."""
    if side.image.is_hosted:
        return []
    functions = (f for f in side.graph.functions if f.atom and not f.atom.is_outlined)
    return [f for f in functions if any(map(machine.RETURNS_FROM_TRAP.match, _code(side, f)))]


def _outlined(function: Function) -> list[Function]:
    parts = [callee for callee in function.calls if callee.atom and callee.atom.is_outlined]
    return parts + [inner for part in parts for inner in _outlined(part)]


def _code(side: Side, function: Function) -> list[str]:
    return [row for part in (function, *_outlined(function)) for row in side.instructions(part)]


def _unsaved(side: Side, function: Function) -> set[str]:
    """On other processors than RISC-V, any call to outlined code counts as one."""
    if side.image.file.machine != relocations.RISCV:
        return {"the link register"} if _outlined(function) else set()
    saved, changed = set[str](), set[str]()
    for row in _code(side, function):
        if (stored := _STORES.match(row)) and "(sp)" in row:
            saved.add(stored[1])
        elif written := _WRITES.match(row):
            changed |= {written[1]} - saved
        elif _LINKS.match(row):
            changed |= {"ra"} - saved
    return changed


def check(pair: Comparison) -> Iterator[Violation]:
    for old in () if pair.has_same_code else found_in(pair.old):
        if new := pair.successors.get(old):
            if registers := _unsaved(pair.new, new) - _unsaved(pair.old, old):
                detail = f"handles an interrupt, and would change {min(registers)} unsaved"
                yield pair.changed(GUARD, old, detail)
