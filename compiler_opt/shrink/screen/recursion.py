"""Finds the functions that can come to call themselves, through direct calls in any module."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from compiler_opt.binary import call_graph
from compiler_opt.compiling import compiled
from compiler_opt.llvm.objects.parts import LOCAL, Piece

Node = tuple[str, str]  # (module, name), with no module for an external function.


def recursive_functions(
    modules: Mapping[str, compiled.CompiledModule], *, through_errors: bool = True
) -> dict[str, set[str]]:
    """For each plain compile, those of its functions that lie on a cycle of calls.

    Without `through_errors`, a cycle through a function that never returns does not count.
    """
    edges: dict[Node, dict[Node, int]] = collections.defaultdict(dict)
    for module, code in modules.items():
        ends = set(() if through_errors else code.never_return)
        aliases = {name: p.references[:1] for name, p in code.pieces.items() if _is_alias(code, p)}
        for caller, callees in (*code.callees.items(), *aliases.items()):
            called = (name for name in callees if name not in ends)
            edges[node(module, code, caller)] |= {node(module, code, name): 0 for name in called}
    cyclic = {member for members in call_graph.cycles(edges) for member in members}
    return {
        module: {name for name in code.callees if node(module, code, name) in cyclic}
        for module, code in modules.items()
    }


def _is_alias(code: compiled.CompiledModule, piece: Piece) -> bool:
    if piece.size or not piece.references or piece.references[0] not in code.frames:
        return False
    return 0 < piece.symbol_size == code.pieces.get(piece.references[0], piece).symbol_size


def node(module: str, code: compiled.CompiledModule, name: str) -> Node:
    # A function that was inlined everywhere has no linkage to show. Taking it for external can
    # only add cycles.
    piece = code.pieces.get(name)
    return module if piece and piece.linkage == LOCAL else "", name
