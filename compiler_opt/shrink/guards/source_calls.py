"""What the source says of a binary's calls: what was inlined where, and where a pointer can lead.

No binary says what it has inlined. So whatever a function calls in its source, and no longer calls
in its code, is taken to be inside it. A callee that it still calls may be inside it too, but the
ways through that callee are in the binary's own graph.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Set

from compiler_opt.base import graphs
from compiler_opt.binary import execution
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.image import Atom, Image, base_name
from compiler_opt.binary.machines import machine
from compiler_opt.llvm.ir_bodies import ANY, Body, Signature
from compiler_opt.shrink.guards.sources import Source


class SourceProgram:
    """The bodies of a build's compiles. Static functions of one name are taken together."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.units = {unit for unit, source in sources.items() if source.bodies is not None}
        self._calls_to = functools.cache(self._find_calls_to)
        self._cast = {name for source in sources.values() for name in source.cast}
        self._bodies: dict[str, dict[str, Body]] = collections.defaultdict(dict)
        for unit, source in sources.items():
            for name, body in (source.bodies or {}).items():
                self._bodies[base_name(name)][unit] = body

    def bodies(self, name: str) -> Mapping[str, Body]:
        """By unit."""
        return self._bodies.get(base_name(name), {})

    def every(self, names: Iterable[str]) -> list[Body]:
        """The bodies of some symbols."""
        return [body for name in names for body in self.bodies(name).values()]

    def signatures(self, name: str) -> set[Signature]:
        """A function's, or that of what an alias stands for."""
        aliased = (callee for b in self.every([name]) if b.signature is None for callee in b.calls)
        return {b.signature for b in self.every([name, *aliased]) if b.signature is not None}

    def calls_to(self, name: str) -> frozenset[Signature]:
        """The program's calls through pointers that may lead to a function.

        Those are the calls of its own type. If it is cast, or there are none, they are those that
        supply its arguments, since a callback may ignore the last. Failing that, they are all.
        """
        is_cast = not self._cast.isdisjoint(_identifiers(name))
        sets = [self._calls_to(each, is_cast) for each in self.signatures(name)]
        return frozenset([ANY, *self.signatures(name)]).union(*sets or [self._pointer_calls])

    def _find_calls_to(self, own: Signature, is_cast: bool) -> Set[Signature]:
        calls, fixed = self._pointer_calls, tuple(p for p in own.parameters if p != "...")
        exact = {call for call in calls if not is_cast and _has_type(call, own)}
        return exact or {call for call in calls if call.parameters[: len(fixed)] == fixed} or calls

    @functools.cached_property
    def _pointer_calls(self) -> set[Signature]:
        return {call for body in self.every(self._bodies) for call in body.pointer_calls} - {ANY}


def _identifiers(symbol: str) -> list[str]:
    """A mangled name has each after its length."""
    starts = re.finditer(r"\d+", symbol) if symbol.startswith("_Z") else ()
    return [base_name(symbol), *(symbol[m.end() :][: int(m[0])] for m in starts)]


def _has_type(call: Signature, function: Signature) -> bool:
    hashes = {call.source_type, function.source_type} - {""}
    return call[:2] == function[:2] and len(hashes) < 2


class SourceCalls:
    """For one image. Of a function with no source, any call through a pointer may lead anywhere."""

    def __init__(
        self,
        program: SourceProgram,
        image: Image,
        graph: CallGraph,
        instructions: Callable[[Function], list[str]],
    ) -> None:
        self._program, self._image, self._graph = program, image, graph
        self._instructions = instructions
        self._sees_lto = all(e.unit in program.units for e in image.inputs.loaded if e.is_bitcode)
        self._pointer_calls: dict[Function, frozenset[Signature]] = {}
        self._leading: dict[Function, Set[Signature] | None] = {}

    def _has_source(self, atom: Atom | None) -> bool:
        if not atom or not (atom.unit in self._program.units if atom.unit else self._sees_lto):
            return False
        return bool(atom.names) and all(map(self._program.bodies, atom.names))

    def _inside(self, function: Function, onward: Callable[[Body], Iterable[str]]) -> set[str]:
        assert function.atom
        called = {name for c in function.own_callees() if c.atom for name in c.atom.names}
        return graphs.reachable(
            function.atom.names,
            lambda name: {n for body in self._program.every([name]) for n in onward(body)} - called,
        )

    def inlined(self, function: Function) -> set[str]:
        """What is likely to be inside it. A larger function's call was more likely found dead."""
        if not (atom := function.atom) or not self._has_source(atom):
            return set()

        def fits(name: str) -> bool:
            return all(each.size <= atom.size for each in self._image.named.get(name, ()))

        inside = self._inside(function, lambda body: filter(fits, body.calls))
        return set(filter(self._program.bodies, inside))

    def once(self, function: Function) -> list[Function]:
        """The callees that it calls only to set up a local static, which cannot begin twice."""
        if not self._has_source(function.atom) or not self._has_set_up(function):
            return []
        inside = self._inside(function, lambda body: self._with_direct(body) - body.calls_once)
        again = {n for body in self._program.every(inside) for n in body.calls - body.calls_once}
        return [
            callee
            for callee in function.calls
            if callee.atom and self._has_source(callee.atom)
            if again.isdisjoint(callee.atom.names) and self._taken.isdisjoint(callee.atom.names)
        ]

    @staticmethod
    def _has_set_up(function: Function) -> bool:
        assert function.atom
        named = (t if isinstance(t, str) else t.name for t in function.atom.sites.values())
        return "__cxa_guard_acquire" in named

    def pointer_calls(self, function: Function) -> frozenset[Signature]:
        """Those that a function may make."""
        if function not in self._pointer_calls:
            self._pointer_calls[function] = frozenset(self._find_pointer_calls(function) or [ANY])
        return self._pointer_calls[function]

    def _find_pointer_calls(self, function: Function) -> Set[Signature]:
        if function.atom and function.atom.is_outlined:
            hosts = (each for each in self._graph.callers.get(function, ()) if each is not function)
            return {call for host in hosts for call in self.pointer_calls(host)}
        if not self._has_source(function.atom):
            return set()
        bodies = self._program.every(self._inside(function, self._with_direct))
        held = {name for each in function.holds if each.atom for name in each.atom.names}
        # A long call is made through a register.
        far = (self._program.signatures(name) for body in bodies for name in body.calls & held)
        return set[Signature]().union(*far, *(body.pointer_calls for body in bodies))

    def _with_direct(self, body: Body) -> frozenset[str]:
        """Its callees, and those that the optimiser may have found behind its pointers."""
        return body.calls.union(*(self._made_direct.get(call, ()) for call in body.pointer_calls))

    @functools.cached_property
    def _taken(self) -> set[str]:
        """What the source of the image's functions and variables names, other than by calls."""
        program = self._program
        live = graphs.reachable(
            self._image.named,
            lambda name: (n for body in program.every([name]) for n in (*body.calls, *body.takes)),
        )
        return {name for body in program.every(live) for name in body.takes}

    @functools.cached_property
    def _made_direct(self) -> dict[Signature, set[str]]:
        """The functions whose addresses the source takes, and the binary does not."""
        pointed = {
            name for f in self._graph.functions if f.is_taken and f.atom for name in f.atom.names
        }
        by_signature = collections.defaultdict(set)
        for name in self._taken - pointed:
            for signature in self._program.calls_to(name):
                by_signature[signature].add(name)
        return by_signature

    def may_lead(self, call: Signature, target: Function) -> bool:
        """Whether a call through a pointer can run a function."""
        if target not in self._leading:
            self._leading[target] = self._calls_leading_to(target)
        return (calls := self._leading[target]) is None or call in calls

    def _calls_leading_to(self, target: Function) -> Set[Signature] | None:
        """None stands for all."""
        if target.atom and self._has_source(target.atom):
            return {call for name in target.atom.names for call in self._program.calls_to(name)}
        # A bare jump passes its arguments on, to a function that the first call could reach too.
        is_jump = target.at_pointer is not None and not (target.frame or target.calls)
        return set() if is_jump else None

    def is_vector(self, function: Function) -> bool:
        """Whether it starts on a new stack, or returns from a trap. No turn goes through it."""
        if self._image.is_hosted or self._has_source(function.atom):
            return False
        if function not in self._graph.returning:
            return execution.MOVES_STACK in function.unknown
        return any(map(machine.RETURNS_FROM_TRAP.match, self._instructions(function)))
