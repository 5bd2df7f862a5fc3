"""What one compile gave: its inlining decisions, the pieces of its object, and its frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from compiler_opt.base import graphs
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.compiling.setting import Scope, Setting
from compiler_opt.llvm import remarks
from compiler_opt.llvm.objects.parts import STRONG, Piece


class Call(NamedTuple):
    """One inlining decision."""

    callee: str
    inlined: int
    heuristic: int
    cost: int  # LLVM's estimate of the growth, at about 5 an instruction.
    scope: Scope = Scope.UNIT
    # Over the channel: the first callee that had these features, and a hash of the caller's.
    alias: str = ""
    site: str = ""
    preference: float = 0.0  # A policy's score for inlining.

    @property
    def callee_rule(self) -> Setting:
        """What decides all calls to the callee."""
        return _rule(self.alias or self.callee, self.scope)

    @property
    def site_rule(self) -> Setting:
        """What decides those in this caller, where they can be told apart."""
        return _rule(f"{self.alias} {self.site}", self.scope) if self.site else self.callee_rule


_rule = functools.lru_cache(maxsize=1 << 14)(InliningRule)


class LinkedSize(NamedTuple):
    """A binary's text, and that less its padding and with any growth of its data."""

    text: int = 0
    flashed: int = 0


@dataclasses.dataclass
class CompiledModule:
    """The measurement of a module or a link."""

    calls: dict[str, list[Call]]  # By caller.
    pieces: dict[str, Piece]
    frames: dict[str, int] = dataclasses.field(default_factory=dict)
    # Only of a plain compile: all that each function calls directly, decided on or not, and the
    # functions that are declared never to return.
    callees: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    never_return: list[str] = dataclasses.field(default_factory=list)
    linked: LinkedSize = LinkedSize()
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # Of a link's imports.
    seconds: float = dataclasses.field(default=0.0, compare=False)  # What the compiler took.
    # Only of a plain compile too: the target, its features, and who may have each attribute.
    triple: str = ""
    features: str = ""
    open_to: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def object_size(self) -> int:
        return sum(piece.size for piece in self.pieces.values())

    def strong_symbols(self) -> set[str]:
        return {name for name, piece in self.pieces.items() if piece.linkage == STRONG}

    def undefined(self) -> set[str]:
        """The symbols that the object needs from others."""
        needed = {name for piece in self.pieces.values() for name in piece.references}
        return needed - self.pieces.keys()


def from_records(pieces: dict[str, Piece], records: bytes, *, is_plain: bool) -> CompiledModule:
    """Describes a compile in which the heuristic decided, with or without rules."""
    module = CompiledModule({}, pieces, remarks.frames(records))
    callees: dict[str, dict[str, None]] = {}
    for caller, callee, inlined, cost in remarks.calls(records):
        if cost is not None:
            module.calls.setdefault(caller, []).append(
                Call(callee, int(inlined), int(inlined), cost)
            )
        if is_plain:
            callees.setdefault(caller, {})[callee] = None
    module.callees = {caller: list(names) for caller, names in callees.items()}
    return module


def inlined_into(module: CompiledModule, functions: Iterable[str]) -> set[str]:
    """Some functions, and all of which they hold a copy."""
    return graphs.reachable(
        functions, lambda name: (call.callee for call in module.calls.get(name, ()) if call.inlined)
    )


def hosts(module: CompiledModule) -> dict[str, set[str]]:
    """For each caller, the functions in the object that hold a copy of its body."""
    result: dict[str, set[str]] = {}
    for host in module.calls.keys() & module.pieces.keys():
        for function in inlined_into(module, [host]) & module.calls.keys():
            result.setdefault(function, set()).add(host)
    return result
