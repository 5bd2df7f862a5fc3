"""The worst-case stack of each root, the calls that lead to it, and why it may have no bound."""

from __future__ import annotations

from compiler_opt.base import views
from compiler_opt.binary import call_graph
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.shrink.explain import names

_RECURSION, _VARIABLE = "is part of a recursion", "has a frame of variable size"


def roots(graph: CallGraph) -> list[views.Root]:
    """The deepest first."""
    cycles = (cycle for cycle in call_graph.cycles(graph.direct_edges) if _takes_stack({*cycle}))
    faults = {
        _RECURSION: [function for cycle in cycles for function in cycle],
        _VARIABLE: [f for f in graph.functions if f.has_variable_frame],
        "calls through a pointer": [f for f in graph.functions if f.at_pointer is not None],
        "calls code outside the binary": [f for f in graph.functions if f.at_library is not None],
    }
    culprits = {why: graph.leading_to(functions) for why, functions in faults.items()}
    endless = {*culprits[_RECURSION], *culprits[_VARIABLE]}
    any_pointer_is_endless = any(function.is_taken for function in endless)
    found = []
    for function in graph.roots:
        reasons = [
            f"{names.shown(by[function].name)} {why}"
            for why, by in culprits.items()
            if function in by
        ]
        depth = graph.depths[function]
        is_endless = function in endless or depth.at_unknown is not None and any_pointer_is_endless
        most = None if is_endless else graph.worst_case(function)
        name, path = function.name, _path(graph, function)
        found.append(
            views.Root(name, names.shown(name), depth.direct, not reasons, most, path, reasons)
        )
    return sorted(found, key=lambda root: (-root.bytes, root.symbol))


def _takes_stack(cycle: set[Function]) -> bool:
    """A loop of tail calls takes none."""
    return any(
        callee in cycle and (depth or callee not in function.tail_calls)
        for function in cycle
        for callee, depth in function.calls.items()
    )


def _path(graph: CallGraph, function: Function) -> list[tuple[str, int]]:
    path, seen = list[tuple[str, int]](), {function}
    while True:
        ways = {c: at + graph.depths[c].direct for c, at in function.calls.items() if c not in seen}
        callee = max(ways, key=ways.__getitem__, default=None)
        if callee is None or ways[callee] <= function.frame:
            return [*path, (names.shown(function.name), function.frame)]
        path.append((names.shown(function.name), function.calls[callee]))
        seen.add(function := callee)
