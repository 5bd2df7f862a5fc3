"""Who calls whom in a binary, with how much stack, and how deep that can get."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import rustworkx

from compiler_opt.binary import frames, instructions
from compiler_opt.binary.image import Atom, CannotSeeError, Image
from compiler_opt.llvm.objects import relocations

_MAPPING = re.compile(r"\$([adtx])(\..*|rv.*)?")
_THUNK = re.compile(r"__\w+?Thunk_(.+)|__(.+)_(?:veneer|from_thumb|from_arm)", re.S)
_SAVES = re.compile(r"__riscv_(save|restore)_(\d+)")


@dataclasses.dataclass(eq=False)
class Function:
    """Depths are bytes of its own stack at a call, with the return address."""

    name: str
    frame: int = 0
    calls: dict[Function, int] = dataclasses.field(default_factory=dict)  # The deepest of each.
    callees: list[Function] = dataclasses.field(default_factory=list)  # One for each call.
    at_pointer: int | None = None  # At its deepest call through a pointer.
    at_library: int | None = None  # At its deepest call out of the binary.
    is_taken: bool = False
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
        return edges | {POINTER: {f: 0 for f in self.functions if f.is_taken and not f.is_start}}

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
            members = graph.subgraph(numbers)
            own = [self._below(function, by_function) for function in members.nodes()]
            if own[1:] or members[0] in members[0].calls:
                own = [each._replace(at_recursion=each.at_recursion or 0) for each in own]
            ways = rustworkx.all_pairs_dijkstra_path_lengths(members, float) if own[1:] else {0: {}}
            for start, function in enumerate(members.nodes()):
                reached = [(own[at], int(way)) for at, way in (*ways[start].items(), (start, 0))]
                by_function[function] = Depth(
                    max(depth.direct + way for depth, way in reached),
                    _larger(*(d.at_unknown + w for d, w in reached if d.at_unknown is not None)),
                    _larger(
                        *(d.at_recursion + w for d, w in reached if d.at_recursion is not None)
                    ),
                )
        return by_function

    @staticmethod
    def _below(function: Function, known: Mapping[Function, Depth]) -> Depth:
        calls = [(known[callee], at) for callee, at in function.calls.items() if callee in known]
        unknown = (d.at_unknown + at for d, at in calls if d.at_unknown is not None)
        return Depth(
            max([function.frame, *(depth.direct + at for depth, at in calls)]),
            _larger(function.at_pointer, function.at_library, *unknown),
            _larger(*(d.at_recursion + at for d, at in calls if d.at_recursion is not None)),
        )

    @functools.cached_property
    def _through_pointers(self) -> int:
        """A pointer may lead to any function whose address is taken, and that to each other."""
        taken = [self.depths[function] for function in self.functions if function.is_taken]
        last = max((depth.direct - (depth.at_unknown or 0) for depth in taken), default=0)
        return sum(depth.at_unknown or 0 for depth in taken) + max(last, 0)

    def worst_case(self, function: Function) -> int:
        """A bound on the stack that a function needs in this binary, unless it recurses."""
        direct, at_unknown, _ = self.depths[function]
        if at_unknown is None:
            return direct
        return max(direct, self._through_pointers + (0 if function.is_taken else at_unknown))


def cycles(edges: Mapping[_Node, Mapping[_Node, int]]) -> Iterator[list[_Node]]:
    """Each largest group of nodes that all lead to each other, in the order of `edges`."""
    graph = weighted(edges)
    for numbers in rustworkx.strongly_connected_components(graph):
        if numbers[1:] or graph.has_edge(numbers[0], numbers[0]):
            yield [graph[number] for number in sorted(numbers)]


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


class Reader:
    """Raises CannotSeeError for a machine whose code cannot be read."""

    def __init__(self, image: Image) -> None:
        file, self._image = image.file, image
        attributes = (h for h in file.headers if file.name(h) == ".riscv.attributes")
        machine = instructions.machine_for(file.machine, b"".join(map(file.content, attributes)))
        if machine is None or file.order != "<":
            raise CannotSeeError(
                "frames can be read only for x86, and for little-endian Arm, AArch64 and RISC-V"
            )
        self._machine, self._word = machine, 8 if file.wide else 4
        self._contents = {name: file.content(header) for name, header in image.outputs.items()}
        self.functions = {a: Function(a.name, atom=a) for a in image.atoms if a.is_code}
        self._ordered = sorted(self.functions, key=lambda atom: atom.address)
        self._starts = [atom.address for atom in self._ordered]
        marks = sorted((s.value, m[1]) for s in image.symbols if (m := _MAPPING.fullmatch(s.name)))
        self._marks, self._mark_starts = marks, [address for address, _ in marks]
        if file.machine == relocations.ARM and not marks:
            raise CannotSeeError("it has no mapping symbols to tell its code from its constants")
        self._thunks, self._prologues = dict[int, str](), dict[int, int]()
        for symbol in image.symbols:
            if thunk := _THUNK.fullmatch(symbol.name):
                self._thunks[symbol.value] = thunk[1] or thunk[2]
            elif saves := _SAVES.fullmatch(symbol.name):
                count = ((int(saves[2]) + 1) * self._word + 15) // 16 * 16
                count = count if saves[1] == "save" else 0
                self._prologues[symbol.value] = max(self._prologues.get(symbol.value, 0), count)

    def _spans(self, atom: Atom, *, of_data: bool = False) -> list[tuple[int, int, str]]:
        first = bisect.bisect_right(self._mark_starts, atom.address)
        last = bisect.bisect_left(self._mark_starts, atom.address + atom.size)
        marks = [(0, self._marks[first - 1][1] if first else "x")]
        marks += [(address - atom.address, mode) for address, mode in self._marks[first:last]]
        ends = [*(start for start, _ in marks[1:]), atom.size]
        spans = ((a, b, mode) for (a, mode), b in zip(marks, ends, strict=True))
        return [span for span in spans if (span[2] == "d") == of_data]

    def code(self, atom: Atom) -> bytes:
        offset = atom.address - self._image.outputs[atom.source.output].address
        return self._contents[atom.source.output][offset : offset + atom.size]

    def constants(self, atom: Atom) -> list[tuple[int, int]]:
        """The offsets between which a function has data."""
        return [span[:2] for span in self._spans(atom, of_data=True)]

    def instructions(self, atom: Atom) -> Iterator[tuple[int, int, str, str]]:
        machine = self._machine(self._word, self.code(atom), atom.address)
        return (row for span in self._spans(atom) for row in machine.decode(*span))

    def graph(self) -> CallGraph:
        for taken in (each for atom in self._image.atoms for each in atom.takes):
            self.functions[taken].is_taken = True
        for atom, function in self.functions.items():
            function.is_start = atom is self._image.entry or "main" in atom.names
            function.is_exported = not self._image.exports.keys().isdisjoint(atom.names)
            self._read(atom)
        self._add_holdings()
        return CallGraph(self.functions.values())

    def _at(self, address: int) -> Atom | None:
        if name := self._thunks.get(address):
            return next(iter(self._image.named.get(name, ())), None)
        atom = self._ordered[bisect.bisect_right(self._starts, address) - 1]
        return atom if atom.address <= address < atom.address + atom.size else None

    def _read(self, atom: Atom) -> None:
        function = self.functions[atom]
        machine = self._machine(self._word, self.code(atom), atom.address)
        bounds = range(atom.address, atom.address + atom.size)
        frame = frames.read(
            machine, bounds, self._spans(atom), atom.has_jump_table, self._prologues
        )
        function.frame, function.has_trap = frame.size, frame.has_trap
        function.has_return = frame.has_return
        function.has_variable_frame = machine.has_variable_frame
        for address in frame.addresses:
            if (taken := self._at(address)) and taken.address == address:
                self.functions[taken].is_taken = True
                function.computes.add(self.functions[taken])
        function.holds |= function.computes
        for call in frame.calls:
            direct = None if call.target is None else self._at(call.target)
            # A thunk or a table of the linker's may stand between. The relocation has the name.
            named = (atom.sites[at] for at in range(call.start, call.end) if at in atom.sites)
            target = next(named, None) if not direct or call.target in self._thunks else None
            if (target := target or direct) in self.functions:
                function.add_call(self.functions[target], call.depth)
                function.tail_calls |= {self.functions[target]} if call.is_tail else set()
                continue
            function.has_return |= call.is_tail
            if call.target is None and not isinstance(target, str):
                function.at_pointer = _larger(function.at_pointer, call.depth)
            else:
                function.at_library = _larger(function.at_library, call.depth)

    def _add_holdings(self) -> None:
        """A variable may hold what it starts with, and what any function that names it holds."""
        held: dict[Atom, set[Function]] = collections.defaultdict(set)
        for atom, function in self.functions.items():
            function.holds |= {self.functions[taken] for taken in atom.takes}
            for target in atom.sites.values():
                if isinstance(target, Atom) and target.is_writable and not target.is_code:
                    held[target] |= function.holds

        @functools.cache
        def within(variable: Atom) -> frozenset[Function]:
            parts = [variable, *(t for t in variable.sites.values() if isinstance(t, Atom))]
            parts = [part for part in parts if not part.is_code]
            taken = (self.functions[each] for part in parts for each in part.takes)
            return frozenset((*held[variable], *taken))

        for atom, function in self.functions.items():
            for target in set(atom.sites.values()):
                if isinstance(target, Atom) and not target.is_code:
                    function.holds |= within(target)
