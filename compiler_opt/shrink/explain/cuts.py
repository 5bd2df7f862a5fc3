"""The references that alone keep the most bytes.

A reference alone keeps what cannot be reached without it. In the tree of dominators that is all
below its target, provided that whatever else holds the target lies below it too.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import rustworkx

from compiler_opt.base import views
from compiler_opt.binary import call_graph, callees
from compiler_opt.shrink.explain import sites, suspects
from compiler_opt.shrink.explain.holding import Holding, Node, Use
from compiler_opt.shrink.explain.memories import Memories
from compiler_opt.shrink.explain.parts import Part

_MOST_CUTS, _LEAST_BYTES = 200, 16
_SAME_CUT = 0.9  # A cut that has this share of one around it is the same saving again.
_TOP = "above the roots"


class _Cut(NamedTuple):
    user: Part
    target: Part
    use: Use


class _Tree:
    """Each node's `parent` is the nearest that lies on every way to it."""

    def __init__(self, holding: Holding, memories: Memories) -> None:
        edges: dict[Node, Iterable[Node]] = {_TOP: holding.roots, **holding.edges}
        graph = call_graph.weighted({n: dict.fromkeys(out, 0) for n, out in edges.items()})
        above = rustworkx.immediate_dominators(graph, 0)
        self.parent: dict[Node, Node] = {graph[n]: graph[above[n]] for n in sorted(above) if n}
        children = collections.defaultdict(list)
        for node, parent in self.parent.items():
            children[parent].append(node)
        self.order: list[Node] = []  # All that is below a node directly follows it.
        pending: list[Node] = [_TOP]
        while pending:
            self.order.append(node := pending.pop())
            pending += children[node]
        self._place = {node: at for at, node in enumerate(self.order)}
        self._count = dict.fromkeys(self.order, 1)
        self.flash, self.ram = dict.fromkeys(self.order, 0), dict.fromkeys(self.order, 0)
        for node in reversed(self.order[1:]):
            flash, ram = memories.taken(node.atom, node.size) if isinstance(node, Part) else (0, 0)
            for totals, own in ((self.flash, flash), (self.ram, ram), (self._count, 0)):
                totals[node] += own
                totals[self.parent[node]] += totals[node]

    def is_below(self, node: Node, other: Node) -> bool:
        return 0 <= self._place[node] - self._place[other] < self._count[other]


def find(holding: Holding, memories: Memories, places: sites.Sites) -> list[views.Cut]:
    """The largest first."""
    tree = _Tree(holding, memories)
    cuts: dict[Node, _Cut] = {
        cut.target: cut for cut in _alone(holding, tree) if _can_be_cut(cut, holding, tree)
    }
    around: dict[Node, _Cut | None] = {_TOP: None}  # The nearest cut that is listed, at or above.
    listed: list[tuple[_Cut, _Cut | None]] = []
    for node in tree.order[1:]:
        around[node] = outer = around[tree.parent[node]]
        if (cut := cuts.get(node)) and not (outer and _repeats(cut, outer, tree)):
            around[node] = cut
            listed.append((cut, outer))
    listed.sort(key=lambda pair: -tree.flash[pair[0].target])
    ranks = {cut.target: at for at, (cut, _) in enumerate(listed[:_MOST_CUTS], 1)}
    return [
        views.Cut(
            cut.user.name,
            cut.target.name,
            tree.flash[cut.target],
            tree.ram[cut.target],
            place,
            outer and ranks[outer.target],
        )
        for (cut, outer), place in zip(
            listed,
            places.of([(cut.user, cut.use.site) for cut, _ in listed[:_MOST_CUTS]]),
            strict=False,
        )
    ]


def _alone(holding: Holding, tree: _Tree) -> Iterator[_Cut]:
    holders = collections.Counter[Node](holding.roots.keys())
    for node, targets in holding.edges.items():
        holders.update(target for target in targets if not tree.is_below(node, target))
    for node, parent in tree.parent.items():
        if isinstance(node, Part) and isinstance(parent, Part) and holders[node] == 1:
            if use := holding.edges[parent].get(node):
                yield _Cut(parent, node, use)


def _can_be_cut(cut: _Cut, holding: Holding, tree: _Tree) -> bool:
    """Not if the way to `main` takes it, or if it is in a library that came with the compiler."""
    mains = (holding.parts.at(atom, atom.address) for atom in holding.image.named.get("main", ()))
    if tree.flash[cut.target] < _LEAST_BYTES or any(tree.is_below(m, cut.target) for m in mains):
        return False
    # A function's unlikely blocks and the pointer to a personality routine are the compiler's.
    is_made = callees.is_fragment(cut.target.atom) or cut.user.atom.symbol.startswith("DW.ref.")
    return not is_made and not cut.user.piece.is_of_toolchain


def _repeats(cut: _Cut, outer: _Cut, tree: _Tree) -> bool:
    """Of a chain of wrappers, the first is listed, and the one that calls a library."""
    if tree.flash[cut.target] < _SAME_CUT * tree.flash[outer.target]:
        return False
    return _calls_library(outer) or not _calls_library(cut)


def _calls_library(cut: _Cut) -> bool:
    return cut.user.piece.library != cut.target.piece.library or suspects.is_one(cut.target)
