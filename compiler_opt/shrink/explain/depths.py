"""The worst-case stack of each root, the calls that lead to it, and why it may have no bound."""

from __future__ import annotations

from collections.abc import Iterable

import rustworkx

from compiler_opt.base import views
from compiler_opt.binary import call_graph
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.image import Image
from compiler_opt.shrink.explain import names

_RECURSION, _VARIABLE = "is part of a recursion", "has a frame of variable size"


def roots(image: Image, graph: CallGraph) -> list[views.Root]:
    """The deepest first."""
    functions, edges = graph.functions, call_graph.weighted({f: f.calls for f in graph.functions})
    cycles = ([edges[n] for n in part] for part in rustworkx.strongly_connected_components(edges))
    recursive = {f for cycle in cycles if _takes_stack({*cycle}) for f in cycle}
    culprits = {
        _RECURSION: _nearest(graph, (f for f in functions if f in recursive)),
        _VARIABLE: _nearest(graph, (f for f in functions if f.has_variable_frame)),
        "calls through a pointer": _nearest(
            graph, (f for f in functions if f.at_pointer is not None)
        ),
        "calls code outside the binary": _nearest(
            graph, (f for f in functions if f.at_library is not None)
        ),
    }
    endless = {*culprits[_RECURSION], *culprits[_VARIABLE]}
    any_pointer_is_endless = any(function.is_taken for function in endless)
    exported = {symbol.name for symbol in image.dynamic if symbol.section and symbol.binding}
    found = []
    for function in functions:
        is_start = function.atom is image.entry or function.name in (
            "main",
            *exported & {function.name},
        )
        if not (is_start or function.is_taken or {*graph.callers.get(function, ())} <= {function}):
            continue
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


def _nearest(graph: CallGraph, culprits: Iterable[Function]) -> dict[Function, Function]:
    """For each function that leads to any of some others, the nearest of those."""
    nearest = {function: function for function in culprits}
    pending = list(nearest)
    for function in pending:
        for caller in graph.callers.get(function, ()):
            if caller not in nearest:
                nearest[caller] = nearest[function]
                pending.append(caller)
    return nearest


def _path(graph: CallGraph, function: Function) -> list[tuple[str, int]]:
    path, seen = list[tuple[str, int]](), {function}
    while True:
        ways = {c: at + graph.depths[c].direct for c, at in function.calls.items() if c not in seen}
        callee = max(ways, key=ways.__getitem__, default=None)
        if callee is None or ways[callee] <= function.frame:
            return [*path, (names.shown(function.name), function.frame)]
        path.append((names.shown(function.name), function.calls[callee]))
        seen.add(function := callee)
