"""Finds the functions that can come to call themselves, through direct calls in any module."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import rustworkx

from compiler_opt.compiling import compiled
from compiler_opt.llvm.objects.parts import LOCAL

_Node = tuple[str, str]  # (module, name), with no module for an external function.


def recursive_functions(
    modules: Mapping[str, compiled.CompiledModule], *, through_errors: bool = True
) -> dict[str, set[str]]:
    """For each plain compile, those of its functions that lie on a cycle of calls.

    Without `through_errors`, a cycle through a function that never returns does not count.
    """
    graph: dict[_Node, set[_Node]] = collections.defaultdict(set)
    for module, code in modules.items():
        ends = set(() if through_errors else code.never_return)
        for caller, callees in code.callees.items():
            graph[_node(module, code, caller)] |= {
                _node(module, code, name) for name in callees if name not in ends
            }
        for name, piece in code.pieces.items():
            if piece.symbol_size and not piece.size and piece.references:
                if piece.references[0] in code.frames and _is_alias(code, name):
                    graph[_node(module, code, name)].add(_node(module, code, piece.references[0]))
    calls = rustworkx.PyDiGraph()
    nodes = list({*graph, *(target for targets in graph.values() for target in targets)})
    numbers = dict(zip(nodes, calls.add_nodes_from(nodes), strict=True))
    calls.add_edges_from_no_data([(numbers[a], numbers[b]) for a in graph for b in graph[a]])
    cyclic = {
        calls[number]
        for component in rustworkx.strongly_connected_components(calls)
        for number in component
        if len(component) > 1 or calls.has_edge(number, number)
    }
    return {
        module: {name for name in code.callees if _node(module, code, name) in cyclic}
        for module, code in modules.items()
    }


def _is_alias(code: compiled.CompiledModule, name: str) -> bool:
    piece = code.pieces[name]
    return piece.symbol_size == code.pieces.get(piece.references[0], piece).symbol_size


def _node(module: str, code: compiled.CompiledModule, name: str) -> _Node:
    # A function that was inlined everywhere has no linkage to show. Taking it for external can
    # only add cycles.
    piece = code.pieces.get(name)
    return module if piece and piece.linkage == LOCAL else "", name
