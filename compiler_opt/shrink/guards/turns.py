"""One turn of a recursion takes little more stack than it did, and under rules no more.

Inlining adds and removes functions, so turns are compared by their steps between the functions
that both binaries have.

A call through a pointer leads to each function whose address the caller, or a caller of that, can
be seen to hold. It may also lead to any other whose address is taken. Either way, the function must
have the call's type. Much of a large program is on a cycle of the second kind, and few of those can
run. The same goes for a cycle through an error handler that never returns. A long turn of either
kind is the least likely, since most end in an allocator's hook or a virtual destructor, so it has a
wider allowance. A cycle that needs both, as from a failed assertion through its hook, is no turn.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping

import rustworkx

from compiler_opt.binary import call_graph
from compiler_opt.binary.call_graph import POINTER, CallGraph, Edges, Function, cycles, recursions
from compiler_opt.llvm.ir_bodies import Signature
from compiler_opt.shrink.guards import stack
from compiler_opt.shrink.guards.comparison import Comparison, Violation
from compiler_opt.shrink.guards.source_calls import SourceCalls

GUARD = "recursion"
_ALLOWANCE_SHARE = 0.05  # With no floor in bytes, which would let a small turn grow by half.
_FEW_CALLERS = 4  # With more, a function is a utility, such as an allocator, that gets no callback.
_SHORT_TURN = 3  # Frames, such as those of a handler, its helper and their dispatcher.
_LEVELS_INLINED = 3  # How far to follow calls that the old function did not make.


class _Pointer(Function):
    """Stands between the calls of one signature and their targets."""


def _is_pointer(function: Function) -> bool:
    return function is POINTER or isinstance(function, _Pointer)


def _repeated_calls(graph: CallGraph, source: SourceCalls) -> Edges:
    """The direct calls, less the vectors, and those that a turn cannot make a second time."""
    edges = {f: dict(f.calls) for f in graph.functions if not source.is_vector(f)}
    for function, calls in edges.items():
        for callee in source.once(function):
            del calls[callee]
    return edges


def _without_errors(graph: CallGraph, edges: Edges) -> Edges:
    """Less the steps from a function that may return to one that never does."""
    returning = graph.returning
    return {
        function: {c: at for c, at in calls.items() if c in returning or function not in returning}
        for function, calls in edges.items()
    }


def _with_held_pointers(graph: CallGraph, source: SourceCalls, direct: Edges) -> Edges:
    edges = {function: dict(calls) for function, calls in direct.items()}
    for function in direct:
        if function.at_pointer is not None:
            callers, calls = graph.callers.get(function, []), source.pointer_calls(function)
            for holder in (function, *(callers if len(callers) <= _FEW_CALLERS else ())):
                for target in sorted(holder.holds, key=lambda target: target.name):
                    if any(source.may_lead(call, target) for call in calls):
                        edges[function].setdefault(target, function.at_pointer)
    return edges


def _with_all_pointers(graph: CallGraph, source: SourceCalls, direct: Edges) -> Edges:
    edges = {function: dict(calls) for function, calls in direct.items()}
    pointers = dict[Signature, Function]()
    for function in direct:
        if function.at_pointer is not None:
            for call in sorted(source.pointer_calls(function)):
                pointer = pointers.setdefault(call, _Pointer(POINTER.name))
                edges[function][pointer] = function.at_pointer
    targets = [function for function in graph.pointer_targets if function.may_run_again]
    for call, pointer in pointers.items():
        edges[pointer] = {target: 0 for target in targets if source.may_lead(call, target)}
    return edges


def _graphs(graph: CallGraph, source: SourceCalls) -> Iterator[Edges]:
    """The evident calls, then those with the errors, and then those with all the pointers."""
    direct = _repeated_calls(graph, source)
    usual = _without_errors(graph, direct)
    yield _with_held_pointers(graph, source, usual)
    yield _with_held_pointers(graph, source, direct)
    yield _with_all_pointers(graph, source, usual)


def recursive_names(graph: CallGraph, source: SourceCalls) -> set[str]:
    """The functions that can be seen to call themselves."""
    members = (function for cycle in cycles(next(_graphs(graph, source))) for function in cycle)
    return {name for function in members if function.atom for name in function.atom.names}


class _Steps:
    """The new binary's ways from one surviving function to the next, and what they took before."""

    def __init__(self, pair: Comparison, new: Edges, is_wide: bool = False) -> None:
        self.is_wide = is_wide
        self._pair, self._old, self.new = pair, pair.old.graph.possible_edges, new
        self._recursive = {function for members in cycles(self._old) for function in members}
        self.via: dict[tuple[Function, Function], list[Function]] = {}
        self._known: dict[Function, dict[Function, int]] = {}

    def survives(self, function: Function) -> bool:
        return _is_pointer(function) or function in self._pair.predecessors

    def heaviest(self, start: Function, members: set[Function]) -> dict[Function, int]:
        """The steps from a function, through what is new or was inlined into it."""
        weights, pending = dict[Function, int](), [([start], 0)]
        deepest, known = {start: 0}, self.before(start)
        for path, depth in pending:
            for callee, more in self.new[path[-1]].items():
                if callee not in members:
                    continue
                is_direct = callee in path[-1].calls
                was_inlined = is_direct and callee not in known and len(path) <= _LEVELS_INLINED
                if self.survives(callee) and (callee is start or not was_inlined):
                    if depth + more >= weights.get(callee, depth + more):
                        weights[callee], self.via[start, callee] = depth + more, path
                elif callee not in path and depth + more > deepest.get(callee, -1):
                    deepest[callee] = depth + more
                    pending.append(([*path, callee], depth + more))
        return weights

    def before(self, start: Function) -> Mapping[Function, int]:
        """The lightest way that led to each function, through what is inlined now."""
        if _is_pointer(start):
            return self.new[start]
        if start not in self._known:
            self._known[start] = self._lightest(start)
        return self._known[start]

    def _lightest(self, start: Function) -> dict[Function, int]:
        pair, reached, order = self._pair, dict[Function, int](), itertools.count()
        origin = pair.predecessors[start]
        inlined, called = set(pair.inlined(origin)), set(start.own_callees())
        heap = [(depth, next(order), callee) for callee, depth in self._old[origin].items()]
        heapq.heapify(heap)
        seen = set()
        # A call that was there already is compared with itself.
        for callee, depth in self._old[origin].items():
            if now := POINTER if callee is POINTER else pair.successors.get(callee):
                reached[now] = max(reached.get(now, depth), depth)
        while heap:
            depth, _, function = heapq.heappop(heap)
            if function in seen:
                continue
            seen.add(function)
            now = POINTER if function is POINTER else pair.successors.get(function)
            if now:
                reached.setdefault(now, depth)
            if function is not POINTER and (function in inlined or now not in called):
                for callee, more in self._old[function].items():
                    heapq.heappush(heap, (depth + more, next(order), callee))
        return reached

    def was(self, start: Function, end: Function, now: int) -> int:
        """What a step took. One that the old binary lacks cannot run, or was part of a loop."""
        atoms = (function.atom or function.inside for function in self.via[start, end])
        if all(atom and atom.unit not in self._pair.changed_units for atom in atoms):
            return now  # The very same code, though its labels may have no counterparts.
        known = self.before(start)
        if end in known or _is_pointer(start):
            return known.get(end, now)
        if POINTER in known and (end not in start.calls or end.is_taken):
            return known[POINTER]  # The call may have become a direct one.
        return now if self._pair.predecessors[start] in self._recursive else 0


def check(pair: Comparison) -> Iterator[Violation]:
    if pair.has_same_code:
        return
    steps = _Steps(pair, pair.new.graph.direct_edges)
    new = {f: calls for f, calls in steps.new.items() if f.atom and not steps.survives(f)}
    for members in recursions(new):
        ways = [stack.Way(members, 1)]
        yield stack.blame(pair, GUARD, members[0], "would be a new recursion", ways)
    graphs = _graphs(pair.new.graph, pair.new.source_calls(pair.program))
    for at, calls in enumerate([next(graphs)] if pair.is_for_rules else graphs):
        steps = _Steps(pair, calls, is_wide=at > 0)
        for members in cycles(calls):
            inside = set(members)
            edges = {f: steps.heaviest(f, inside) for f in members if steps.survives(f)}
            yield from _grown(pair, steps, edges)


def _grown(pair: Comparison, steps: _Steps, edges: Edges) -> Iterator[Violation]:
    """Takes each step that grew with the lightest way back, on which the growth counts most."""
    graph, numbers = call_graph.weighted(edges), {f: at for at, f in enumerate(edges)}
    backwards = graph.copy()
    backwards.reverse()
    for start, ends in edges.items():
        grown = [end for end in ends if steps.was(start, end, ends[end]) < ends[end]]
        if not grown:
            continue
        ways = rustworkx.dijkstra_shortest_paths(backwards, numbers[start], weight_fn=float)
        for end in (end for end in grown if end is start or numbers[end] in ways):
            way = [] if end is start else [graph[at] for at in ways[numbers[end]]][:0:-1]
            turn = list(itertools.pairwise([start, *way, start]))
            if violation := _judge(pair, steps, edges, turn):
                yield violation
                break


def _judge(
    pair: Comparison, steps: _Steps, edges: Edges, turn: list[tuple[Function, Function]]
) -> Violation | None:
    now = sum(edges[a][b] for a, b in turn)
    was = sum(steps.was(a, b, edges[a][b]) for a, b in turn)
    functions = [f for step in turn for f in steps.via[step] if not _is_pointer(f)]
    allowance = max(pair.limits.turn_allowance_bytes, _ALLOWANCE_SHARE * was)
    if steps.is_wide:
        if pair.old.image.is_hosted and len(functions) > _SHORT_TURN:
            allowance = max(allowance, pair.limits.long_turn_allowance_share * was)
    elif pair.is_for_rules or not was:  # A loop of tail calls takes no stack, however long.
        allowance = 0
    if now <= was + allowance:
        return None
    how = " that a pointer or an error might close" if steps.is_wide else ""
    detail = f"would take {now:,} bytes of stack for each turn of a recursion{how}, not {was:,}"
    return stack.blame(
        pair, GUARD, functions[0], detail, [stack.Way(functions, now - was - allowance)]
    )
