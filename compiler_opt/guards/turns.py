"""One turn of a recursion takes little more stack than it did, and under rules no more.

Inlining adds and removes functions, so turns are compared by their steps between the functions
that both binaries have. A call through a pointer may lead to any function whose address is taken.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping

import rustworkx

from compiler_opt.guards import call_graph, stack
from compiler_opt.guards.call_graph import CallGraph, Function
from compiler_opt.guards.comparison import Comparison, Violation

GUARD = "recursion"
_ALLOWANCE_BYTES, _ALLOWANCE_SHARE = 16, 0.05
_POINTER = Function("a pointer")
_Edges = dict[Function, dict[Function, int]]


def _edges(graph: CallGraph) -> _Edges:
    found = {function: dict(function.calls) for function in graph.functions}
    for function in graph.functions:
        if function.at_pointer is not None:
            found[function][_POINTER] = function.at_pointer
    return found | {_POINTER: {function: 0 for function in graph.functions if function.is_taken}}


def _cycles(edges: _Edges) -> Iterator[list[Function]]:
    graph = call_graph.weighted(edges)
    for numbers in rustworkx.strongly_connected_components(graph):
        members = [graph[number] for number in sorted(numbers)]
        if members[1:] or members[0] in edges[members[0]]:
            yield members


def recursive_names(graph: CallGraph) -> set[str]:
    """The functions that may come to call themselves."""
    atoms = (function.atom for members in _cycles(_edges(graph)) for function in members)
    return {name for atom in atoms if atom for name in atom.names}


class _Steps:
    """The new binary's ways from one surviving function to the next, and what they took before."""

    def __init__(self, pair: Comparison) -> None:
        self._pair, self._old, self.new = pair, _edges(pair.old.graph), _edges(pair.new.graph)
        self.via: dict[tuple[Function, Function], list[Function]] = {}
        self._known: dict[Function, dict[Function, int]] = {}

    def survives(self, function: Function) -> bool:
        return function is _POINTER or function in self._pair.predecessors

    def heaviest(self, start: Function, members: set[Function]) -> dict[Function, int]:
        found, pending = dict[Function, int](), [([start], 0)]
        deepest = {start: 0}
        for path, depth in pending:
            for callee, more in self.new[path[-1]].items():
                if callee not in members:
                    continue
                if self.survives(callee):
                    if depth + more >= found.get(callee, depth + more):
                        found[callee], self.via[start, callee] = depth + more, path
                elif callee not in path and depth + more > deepest.get(callee, -1):
                    deepest[callee] = depth + more
                    pending.append(([*path, callee], depth + more))
        return found

    def before(self, start: Function) -> Mapping[Function, int]:
        """The lightest way that led to each function, through what is inlined now."""
        if start is _POINTER:
            return dict.fromkeys(self.new[_POINTER], 0)
        if start not in self._known:
            self._known[start] = self._lightest(start)
        return self._known[start]

    def _lightest(self, start: Function) -> dict[Function, int]:
        pair, found, order = self._pair, dict[Function, int](), itertools.count()
        origin = pair.predecessors[start]
        inlined, called = set(pair.inlined(origin)), self.new[start]
        heap = [(depth, next(order), callee) for callee, depth in self._old[origin].items()]
        heapq.heapify(heap)
        seen = set()
        # A call that was there already is compared with itself.
        for callee, depth in self._old[origin].items():
            if now := _POINTER if callee is _POINTER else pair.successors.get(callee):
                found[now] = max(found.get(now, depth), depth)
        while heap:
            depth, _, function = heapq.heappop(heap)
            if function in seen:
                continue
            seen.add(function)
            now = _POINTER if function is _POINTER else pair.successors.get(function)
            if now:
                found.setdefault(now, depth)
            if function is not _POINTER and (function in inlined or now not in called):
                for callee, more in self._old[function].items():
                    heapq.heappush(heap, (depth + more, next(order), callee))
        return found

    def was(self, start: Function, end: Function) -> int | None:
        known = self.before(start)
        # A call through a pointer may have become a direct one.
        return known.get(end, known.get(_POINTER))


def check(pair: Comparison) -> Iterator[Violation]:
    if pair.has_same_code:
        return
    steps = _Steps(pair)
    for members in _cycles({f: calls for f, calls in steps.new.items() if not steps.survives(f)}):
        yield stack.blame(pair, GUARD, members[0], "would be a new recursion", members, 1)
    for members in _cycles(steps.new):
        inside = set(members)
        edges = {f: steps.heaviest(f, inside) for f in members if steps.survives(f)}
        yield from _grown(pair, steps, edges)


def _grown(pair: Comparison, steps: _Steps, edges: _Edges) -> Iterator[Violation]:
    """Takes each step that grew with the lightest way back, on which the growth counts most."""
    graph, numbers = call_graph.weighted(edges), {f: at for at, f in enumerate(edges)}
    backwards = graph.copy()
    backwards.reverse()
    for start, ends in edges.items():
        grown = [end for end in ends if (was := steps.was(start, end)) is None or was < ends[end]]
        if not grown:
            continue
        ways = rustworkx.dijkstra_shortest_paths(backwards, numbers[start], weight_fn=float)
        for end in grown:
            way = [] if end is start else [graph[at] for at in ways[numbers[end]]][:0:-1]
            turn = list(itertools.pairwise([start, *way, start]))
            if violation := _judge(pair, steps, edges, turn):
                yield violation
                break


def _judge(
    pair: Comparison, steps: _Steps, edges: _Edges, turn: list[tuple[Function, Function]]
) -> Violation | None:
    now, parts = sum(edges[a][b] for a, b in turn), [steps.was(a, b) for a, b in turn]
    was = 0 if None in parts else sum(part or 0 for part in parts)
    # A loop of tail calls takes no stack however long it runs, so it has no allowance.
    allowance = 0 if pair.is_for_rules or not was else max(_ALLOWANCE_BYTES, _ALLOWANCE_SHARE * was)
    if now <= was + allowance:
        return None
    functions = [f for step in turn for f in steps.via[step] if f is not _POINTER]
    how = " through a pointer" if any(end is _POINTER for _, end in turn) else ""
    detail = f"would take {now:,} bytes of stack for each turn of a recursion{how}, not {was:,}"
    return stack.blame(pair, GUARD, functions[0], detail, functions, now - was - allowance)
