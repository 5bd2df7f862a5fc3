"""Tells from a binary's symbols which modules were linked into it, and in which order."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from compiler_opt.llvm.objects.parts import LOCAL, STRONG, Piece, SymbolTable


def linked_modules(image: SymbolTable, modules: Mapping[str, Mapping[str, Piece]]) -> list[str]:
    """The modules that are in the binary, in the order of their code."""
    definers = collections.Counter(name for pieces in modules.values() for name in pieces)
    evidence = {}
    for module, pieces in modules.items():
        found = [
            name
            for name, piece in pieces.items()
            if name in image.symbols and (piece.linkage == STRONG or definers[name] == 1)
        ]
        strong = {name for name in found if pieces[name].linkage == STRONG}
        # A library outside the corpus may supply a weak symbol, so those alone prove little.
        if strong or any(pieces[name].linkage == LOCAL for name in found):
            sizes = {name: {size for _, size in image.symbols[name]} for name in found}
            exact = sum(pieces[name].symbol_size in sizes[name] for name in found)
            code = [name for name in found if pieces[name].size and name not in image.folded]
            addresses = sorted(image.symbols[name][0][0] for name in code or found)
            evidence[module] = (exact, len(found), strong, addresses[len(addresses) * 3 // 4])
    # Of several modules that define `main`, say, only the one that fits best was linked.
    claimed: set[str] = set()
    linked = []
    for module in sorted(evidence, key=lambda m: (-evidence[m][0], -evidence[m][1], m)):
        strong = evidence[module][2]
        if not strong or not strong <= claimed:
            claimed |= strong
            linked.append(module)
    return sorted(linked, key=lambda module: evidence[module][3])
