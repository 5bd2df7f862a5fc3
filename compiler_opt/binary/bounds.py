"""Whether a function's stack has a bound, and why it may have none."""

from __future__ import annotations

from typing import NamedTuple

from compiler_opt.binary.call_graph import POINTER, CallGraph, Function, recursions
from compiler_opt.binary.image import Image
from compiler_opt.llvm.demangle import demangle

_UNKNOWN = "could not be followed"
_POINTER, _OUTSIDE = "calls through a pointer", "calls code outside the binary"


class Bound(NamedTuple):
    """The `most` bytes that a function can need, or None. `reasons` say why its depth by direct
    calls is not that, and are empty if it is."""

    most: int | None
    reasons: list[str]


class Bounds:
    """Shared libraries' frames are not counted. Other code outside, as in ROM, leaves no bound."""

    def __init__(self, image: Image, graph: CallGraph) -> None:
        self._graph, functions = graph, graph.functions
        faults = {
            "is part of a recursion": [f for each in recursions(graph.direct_edges) for f in each],
            "has a frame of variable size": [f for f in functions if f.has_variable_frame],
            _UNKNOWN: [f for f in functions if f.unknown],
            _POINTER: [f for f in functions if f.at_pointer is not None],
            _OUTSIDE: [f for f in functions if f.at_library is not None],
        }
        self._culprits = {why: graph.leading_to(each) for why, each in faults.items()}
        harmless = (_POINTER, _OUTSIDE) if ".dynamic" in image.outputs else (_POINTER,)
        self._endless = [why for why in faults if why not in harmless]
        self._behind_pointers = self._find_behind_pointers()

    def of(self, function: Function) -> Bound:
        found = [why for why, nearest in self._culprits.items() if function in nearest]
        reasons = [" ".join(self._reason(function, why)) for why in found]
        if any(why in self._endless for why in found):
            return Bound(None, reasons)
        if found and self._behind_pointers:  # A library may call back through one.
            return Bound(None, [*reasons, self._behind_pointers])
        return Bound(self._graph.worst_case(function), reasons)

    def calls_out(self, function: Function) -> bool:
        """Whether it may reach code that is not in the binary, whose frames no bound counts."""
        outside = self._culprits[_OUTSIDE]
        has_pointer = function in self._culprits[_POINTER]
        return function in outside or has_pointer and bool(outside)

    def _reason(self, start: Function, why: str) -> tuple[str, str]:
        culprit = self._culprits[why][start]
        return demangle(culprit.name), f"{why}: {culprit.unknown}" if why == _UNKNOWN else why

    def _find_behind_pointers(self) -> str:
        """Why a call through a pointer has no bound, if it has none."""
        for why in self._endless:
            for target in filter(self._culprits[why].__contains__, self._graph.pointer_targets):
                return "a pointer may lead to {}, which {}".format(*self._reason(target, why))
        for members in (each for each in recursions(self._graph.possible_edges) if POINTER in each):
            name = next(function.name for function in members if function.is_pointed_to)
            return f"a pointer may close a recursion through {demangle(name)}"
        return ""
