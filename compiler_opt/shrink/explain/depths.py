"""The worst-case stack of each root, the calls that lead to it, and why it may have no bound."""

from __future__ import annotations

import itertools

from compiler_opt.base import views
from compiler_opt.binary.bounds import Bounds
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.image import Image
from compiler_opt.shrink.explain import names

_MOST_SHOWN = 100  # Functions of one chain.


def roots(image: Image, graph: CallGraph) -> list[views.Root]:
    """The deepest first. One that is seen to take no stack is left out, unless it is the start."""
    bounds, found = Bounds(image, graph), []
    for function in graph.roots:
        name, depth, (most, reasons) = (
            function.name,
            graph.depths[function].direct,
            bounds.of(function),
        )
        if depth or reasons or function.is_start:
            path = _path(graph, function)
            found.append(
                views.Root(name, names.shown(name), depth, not reasons, most, path, reasons)
            )
    return sorted(found, key=lambda root: (-root.bytes, root.symbol))


def _path(graph: CallGraph, root: Function) -> list[tuple[str, int]]:
    chain = itertools.islice(graph.deepest_chain(root), _MOST_SHOWN)
    path = [(names.shown(function.name), size) for function, size in chain]
    rest = graph.depths[root].direct - sum(size for _, size in path)
    return [*path, ("(further calls)", rest)] if len(path) == _MOST_SHOWN and rest else path
