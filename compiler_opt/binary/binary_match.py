"""Checks that a binary was linked from the plain objects of a corpus."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from compiler_opt.binary import link_order, link_roots
from compiler_opt.llvm.objects.parts import LOCAL, STRONG, Piece, SymbolTable

# The linker gives a TrustZone entry's name to its gateway. The code keeps a name with this before.
SECURE_ENTRY = "__acle_se_"


class Match(NamedTuple):
    """How many symbols were compared, and those whose size the corpus does not explain."""

    compared: int
    different: list[str]


def compare(image: SymbolTable, modules: Mapping[str, Mapping[str, Piece]]) -> Match:
    """Compares what the binary's external symbols reach within their own modules.

    Any other name may belong to a library that the corpus does not have.
    """
    sizes: dict[str, set[int]] = {}
    reached: dict[str, str] = {}
    for module in link_order.linked_modules(image, modules):
        pieces = modules[module]
        for name, piece in pieces.items():
            sizes.setdefault(name, set()).add(piece.symbol_size)
        roots = [n for n, piece in pieces.items() if piece.linkage == STRONG and n in image.symbols]
        for name in link_roots.reachable(roots, pieces) & pieces.keys():
            if pieces[name].symbol_size and not name.startswith("."):
                reached[name] = pieces[name].linkage

    def differs(name: str) -> bool:
        if name not in image.symbols:
            return reached[name] != LOCAL  # A link may discard local symbols.
        if SECURE_ENTRY + name in image.symbols:
            return False
        linked = {size for _, size in image.symbols[name]}
        if image.has_exact_sizes:
            return linked.isdisjoint(sizes[name])
        return image.shrinks_code and min(linked) > max(sizes[name])

    return Match(len(reached), sorted(filter(differs, reached)))
