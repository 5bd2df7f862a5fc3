"""A function whose address is taken, and which referred to nothing, still refers to nothing.

A flash driver may copy such a function into RAM and run it there, where a relative call or address
would lead nowhere.
"""

from __future__ import annotations

from collections.abc import Iterator

from compiler_opt.binary.call_graph import Function
from compiler_opt.shrink.guards import placement
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

_VTABLES = ("_ZTV", "_ZTC")


def _refers_to_nothing(function: Function) -> bool:
    if not (atom := function.atom) or function.computes - {function}:
        return False
    return not (atom.sites or function.calls.keys() - {function}) and function.at_library is None


def movable(side: Side) -> list[Function]:
    """The functions that a program could copy. Vtables and vectors are not there for that."""
    takers = (atom for atom in side.image.atoms if not atom.symbol.startswith(_VTABLES))
    taken = {side.functions[target] for atom in takers for target in atom.takes}
    taken.update(target for function in side.graph.functions for target in function.computes)
    return [
        f
        for f in side.graph.functions
        if f in taken and f.is_pointed_to and not f.is_start and _refers_to_nothing(f)
    ]


def check(pair: Comparison) -> Iterator[Violation]:
    for old in () if pair.has_same_code else movable(pair.old):
        if (new := pair.successors.get(old)) and not _refers_to_nothing(new):
            detail = "refers to nothing, so it may be copied and run elsewhere, and would not"
            yield pair.changed(placement.GUARD, old, detail)
