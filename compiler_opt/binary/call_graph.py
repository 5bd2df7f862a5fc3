"""Who calls whom in a binary, with how much stack, and how deep that can get."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import rustworkx

from compiler_opt.binary.image import Atom

# In a larger recursion, only so many of its members are tried as the end of the deepest way.
_MOST_ENDS = 40
_PER_BYTE = 1 << 20  # The weight of a byte in a way's length, where a call weighs 1.


@dataclasses.dataclass(eq=False, repr=False)  # It would spell out every way through the graph.
class Function:
    """Depths are bytes of its own stack at a call, with the return address."""

    name: str
    frame: int = 0
    calls: dict[Function, int] = dataclasses.field(default_factory=dict)  # The deepest of each.
    callees: list[Function] = dataclasses.field(default_factory=list)  # One for each call.
    at_pointer: int | None = None  # At its deepest call through a pointer.
    at_library: int | None = None  # At its deepest call out of the binary.
    unknown: str = ""  # What in its code could not be followed. Its figures may then be too small.
    is_taken: bool = False
    is_pointed_to: bool = False  # Taken, other than by the processor's own table of vectors.
    may_run_again: bool = False  # Taken, other than by the table of constructors, which runs once.
    is_start: bool = False  # The entry or `main`, which no pointer of the program's own leads to.
    is_exported: bool = False
    # Those whose addresses it has, or can read from the variables that it names.
    holds: set[Function] = dataclasses.field(default_factory=set)
    computes: set[Function] = dataclasses.field(default_factory=set)  # With no relocation.
    has_variable_frame: bool = False
    has_trap: bool = False
    has_return: bool = False  # Or a tail call to unknown code.
    tail_calls: set[Function] = dataclasses.field(default_factory=set)
    atom: Atom | None = None
    inside: Atom | None = None  # In place of `atom`, for an entry that starts none.

    def own_callees(self) -> list[Function]:
        """One for each call, as if none had been outlined."""
        return [
            each
            for callee in self.callees
            for each in (
                callee.own_callees() if callee.atom and callee.atom.is_outlined else [callee]
            )
        ]

    def add_call(self, callee: Function, depth: int) -> None:
        self.calls[callee] = max(self.calls.get(callee, depth), depth)
        self.callees.append(callee)


POINTER = Function("a pointer")  # In a graph, it stands between such a call and its targets.
Edges = dict[Function, dict[Function, int]]
_Node = TypeVar("_Node")


class Depth(NamedTuple):
    """The most stack below a function: by direct calls, at unknown code, and at a recursion."""

    direct: int
    at_unknown: int | None
    at_recursion: int | None


def _larger(*depths: int | None) -> int | None:
    return max((depth for depth in depths if depth is not None), default=None)


class CallGraph:
    """A recursion has no worst case, so within one each function counts by the shortest way there.

    What a turn of it takes is guarded apart.
    """

    def __init__(self, functions: Iterable[Function]) -> None:
        self.functions = list(functions)
        self._cycles: dict[Function, Container[Function]] = {}
        self._ways: dict[Function, dict[Function, int]] = {}  # To the end of its deepest chain.
        self.named: dict[str, list[Function]] = collections.defaultdict(list)
        self.callers: dict[Function, list[Function]] = collections.defaultdict(list)
        for function in self.functions:
            for name in function.atom.names if function.atom else [function.name]:
                self.named[name].append(function)
            for callee in function.calls:
                self.callers[callee].append(function)

    @functools.cached_property
    def roots(self) -> list[Function]:
        """The functions that may be entered other than by a direct call."""
        return [
            f
            for f in self.functions
            if f.is_taken or f.is_start or f.is_exported or {*self.callers.get(f, ())} <= {f}
        ]

    @functools.cached_property
    def direct_edges(self) -> Edges:
        return {function: function.calls for function in self.functions}

    @functools.cached_property
    def possible_edges(self) -> Edges:
        """A call through a pointer may lead to any function whose address is taken."""
        edges = {
            f: f.calls if f.at_pointer is None else f.calls | {POINTER: f.at_pointer}
            for f in self.functions
        }
        return edges | {POINTER: dict.fromkeys(self.pointer_targets, 0)}

    @functools.cached_property
    def pointer_targets(self) -> list[Function]:
        return [f for f in self.functions if f.is_pointed_to and not f.is_start]

    def leading_to(self, ends: Iterable[Function]) -> dict[Function, Function]:
        """For each function that is one of `ends` or leads to one by direct calls, the nearest."""
        nearest = {function: function for function in ends}
        for function in (pending := list(nearest)):
            for caller in self.callers.get(function, ()):
                if caller not in nearest:
                    nearest[caller] = nearest[function]
                    pending.append(caller)
        return nearest

    @functools.cached_property
    def returning(self) -> set[Function]:
        """The functions that may return."""
        returners = [function for function in self.functions if function.has_return]
        seen = set(returners)
        for function in returners:
            more = {c for c in self.callers.get(function, ()) if function in c.tail_calls} - seen
            seen |= more
            returners += more
        return seen

    @functools.cached_property
    def depths(self) -> dict[Function, Depth]:
        by_function: dict[Function, Depth] = {}
        graph = weighted(self.direct_edges)
        for numbers in rustworkx.strongly_connected_components(graph):  # Callees come first.
            own = {graph[n]: self._below(graph[n], by_function) for n in sorted(numbers)}
            if numbers[1:] or graph.has_edge(numbers[0], numbers[0]):
                own = {f: d._replace(at_recursion=d.at_recursion or 0) for f, d in own.items()}
            by_function |= self._within(own) if numbers[1:] else own
        return by_function

    def _within(self, own: dict[Function, Depth]) -> dict[Function, Depth]:
        """For a cycle, given each member's depth by the calls that leave it."""
        members = sorted(own, key=lambda function: function.name)
        # A row for each figure of a Depth, and a column for each member.
        rows = [[-np.inf if each is None else each for each in own[f]] for f in members]
        most = (figures := np.array(rows).T).copy()
        ends = np.unique(np.argsort(-figures, kind="stable")[:, :_MOST_ENDS]).tolist()
        for at, lengths in zip(
            ends, _lengths_to(members, (members[at] for at in ends)), strict=True
        ):
            ways = np.fromiter(map(lengths.__getitem__, members), np.int64) // _PER_BYTE
            reached = figures[:, [at]] + ways
            for start in np.flatnonzero(reached[0] > most[0]).tolist():
                self._ways[members[start]] = lengths
            most = np.maximum(most, reached)
        self._cycles |= dict.fromkeys(members, own)
        return {
            function: Depth(int(direct), *(None if each < -1e18 else int(each) for each in others))
            for function, (direct, *others) in zip(members, most.T.tolist(), strict=True)
        }

    def deepest_chain(self, function: Function) -> Iterator[tuple[Function, int]]:
        """The functions on the way to a depth by direct calls, each with the bytes that it adds."""
        depths = self.depths
        while True:
            lengths = self._ways.get(function, {})
            while lengths.get(function):
                left = lengths[function]
                ways = (c for c in function.calls if lengths.get(c) == left - _length(function, c))
                callee = next(ways)
                yield function, max(function.calls[callee], 0)
                function = callee
            cycle = self._cycles.get(function, [function])
            out = {c: at + depths[c].direct for c, at in function.calls.items() if c not in cycle}
            if not out or out[callee := max(out, key=out.__getitem__)] <= function.frame:
                yield function, function.frame
                return
            yield function, function.calls[callee]
            function = callee

    @staticmethod
    def _below(function: Function, known: Mapping[Function, Depth]) -> Depth:
        calls = [(known[callee], at) for callee, at in function.calls.items() if callee in known]
        unknown = (d.at_unknown + at for d, at in calls if d.at_unknown is not None)
        return Depth(
            max([function.frame, *(depth.direct + at for depth, at in calls)]),
            _larger(
                function.at_pointer,
                function.at_library,
                function.frame if function.unknown else None,
                *unknown,
            ),
            _larger(*(d.at_recursion + at for d, at in calls if d.at_recursion is not None)),
        )

    def through(self, targets: Iterable[Function]) -> int:
        """The most stack below a pointer that may lead to some functions, and each to any."""
        taken = [self.depths[function] for function in targets]
        last = max((depth.direct - (depth.at_unknown or 0) for depth in taken), default=0)
        return sum(depth.at_unknown or 0 for depth in taken) + max(last, 0)

    @functools.cached_property
    def _through_pointers(self) -> int:
        return self.through(self.pointer_targets)

    def worst_case(self, function: Function, below_pointer: int | None = None) -> int:
        """A bound on the stack that a function needs in this binary, unless it recurses.

        By default, a pointer may lead to any function whose address is taken.
        """
        direct, at_unknown, _ = self.depths[function]
        if at_unknown is None:
            return direct
        below = self._through_pointers if below_pointer is None else below_pointer
        is_counted = function.is_pointed_to and not function.is_start
        return max(direct, below + (0 if is_counted else at_unknown))


def cycles(edges: Mapping[_Node, Mapping[_Node, int]]) -> Iterator[list[_Node]]:
    """Each largest group of nodes that all lead to each other, in the order of `edges`."""
    graph = weighted(edges)
    for numbers in rustworkx.strongly_connected_components(graph):
        if numbers[1:] or graph.has_edge(numbers[0], numbers[0]):
            yield [graph[number] for number in sorted(numbers)]


def recursions(edges: Edges) -> Iterator[list[Function]]:
    """The cycles whose turns take stack, as those of a loop of tail calls do not."""
    for members in cycles(edges):
        inside = set(members)
        if any(at > 0 for f in members for callee, at in edges[f].items() if callee in inside):
            yield members


def _lengths_to(members: list[Function], ends: Iterable[Function]) -> Iterator[dict[Function, int]]:
    """For each end, the length of the shortest way there from each member of a cycle."""
    backwards: Edges = {function: {} for function in members}
    for function in members:
        for callee in filter(backwards.__contains__, function.calls):
            backwards[callee][function] = _length(function, callee)
    graph, numbers = weighted(backwards), {function: at for at, function in enumerate(members)}
    for end in ends:
        found = rustworkx.dijkstra_shortest_path_lengths(graph, numbers[end], float)
        yield {members[at]: int(length) for at, length in found.items()} | {end: 0}


def _length(caller: Function, callee: Function) -> int:
    return max(caller.calls[callee], 0) * _PER_BYTE + 1


def weighted(edges: Mapping[_Node, Mapping[_Node, int]]) -> rustworkx.PyDiGraph:
    """A graph whose nodes are numbered in the order of `edges`."""
    graph = rustworkx.PyDiGraph()
    numbers = dict(zip(edges, graph.add_nodes_from(list(edges)), strict=True))
    graph.add_edges_from(
        [
            (numbers[caller], numbers[callee], max(depth, 0))
            for caller, calls in edges.items()
            for callee, depth in calls.items()
            if callee in numbers
        ]
    )
    return graph
