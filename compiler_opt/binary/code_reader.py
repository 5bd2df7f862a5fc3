"""Reads a binary's code into its call graph."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

from compiler_opt.binary import callees, frames
from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.code import Code
from compiler_opt.binary.image import Image
from compiler_opt.binary.recorded_frames import RecordedFrames


class CodeReader:
    """Raises CannotSeeError for a machine whose code cannot be read."""

    def __init__(self, image: Image) -> None:
        self._image, self.code = image, Code(image)
        self.frame = functools.cache(self._read)
        self.callees = callees.Callees(self.code, self.frame)
        self._functions = {
            (atom, atom.address): Function(atom.name, atom=atom)
            for atom in image.atoms
            if atom.is_code
        }
        self._frames: dict[Function, tuple[Atom, int, frames.Frame]] = {}
        # What starts with data is a table, unless something calls it.
        self._pending = collections.deque(
            (atom, start)
            for atom, start in self._functions
            if not callees.is_fragment(atom) and self.code.mode(atom.source.output, start) != "d"
        )

    def _read(self, atom: Atom, start: int) -> frames.Frame:
        return frames.read(self.code, self.callees, atom, start)

    def function_at(self, atom: Atom, start: int) -> Function:
        """Assembly may be entered in the middle of a symbol, or where there is none."""
        if (atom, start) not in self._functions:
            symbol = self.code.symbols_at.get(start)
            name = symbol.name if symbol else f"{atom.name}+{start - atom.address:#x}"
            self._functions[atom, start] = Function(name, inside=atom)
        if self._functions[atom, start] not in self._frames:
            self._pending.append((atom, start))
        return self._functions[atom, start]

    def read(self) -> Iterator[tuple[Atom, frames.Frame]]:
        """Each frame that has not been given yet, with those that `function_at` adds meanwhile."""
        while self._pending:
            atom, start = self._pending.popleft()
            if (function := self._functions[atom, start]) not in self._frames:
                frame = self.frame(atom, start)
                self._frames[function] = atom, start, frame
                self._add_calls(function, atom, frame)
                yield atom, frame

    def graph(self) -> CallGraph:
        image = self._image
        collections.deque(self.read(), 0)
        recorded = RecordedFrames(image.file, self.code.machine.pushed_by_call)
        for function, (atom, start, frame) in self._frames.items():
            function.frame, function.has_trap = frame.size, frame.has_trap
            function.has_return |= frame.has_return
            function.has_variable_frame = frame.is_variable
            if function.atom and atom.is_outlined:
                continue  # Each of its callers has followed it.
            function.unknown = frame.problem
            if function.atom and (size := recorded.of(start, atom.size)) > frame.size:
                problem = f"its frame was read as {frame.size:,} bytes, and the compiler recorded"
                function.frame, function.unknown = size, frame.problem or f"{problem} {size:,}"
        for function in self._functions.values():
            names = function.atom.names if function.atom else {function.name}
            function.is_start = function.atom is image.entry is not None or "main" in names
            function.is_exported = not image.exports.keys().isdisjoint(names)
        self._add_taken()
        return CallGraph(self._functions.values())

    def _add_calls(self, function: Function, atom: Atom, frame: frames.Frame) -> None:
        for part in frame.parts:  # Its blocks are the function's, so it has none of its own.
            function.calls[self._functions[part, part.address]] = 0
        for call, depth in sorted(frame.calls.items(), key=lambda item: item[0].start):
            targets = self._targets(atom, call)
            for callee in targets:
                function.add_call(callee, depth)
                function.tail_calls |= {callee} if call.is_tail else set()
            if targets or call.target == 0:  # A weak symbol that nothing defines.
                continue
            function.has_return |= call.is_tail
            if call.target is not None:
                function.at_library = max(function.at_library or 0, depth)
            elif not atom.is_outlined:
                function.at_pointer = max(function.at_pointer or 0, depth)

    def _targets(self, atom: Atom, call: frames.Call) -> list[Function]:
        """Several, where overlays share the address and no relocation tells them apart."""
        if not isinstance(address := call.target, int):
            return []
        holders = list(filter(self.code.is_executable, self._image.holders(address, atom)))
        named = {atom.sites.get(at) for at in range(call.start, call.end)}
        if not address and any(isinstance(each, str) for each in named):
            return []
        starting = [each for each in holders if each.is_code and each.address == address]
        holders = [each for each in holders if each in named] or starting or holders
        return [self.function_at(each, address) for each in holders]

    def _add_taken(self) -> None:
        """Which functions have their addresses taken, and which others may hold those."""
        image, whole = self._image, {f.atom: f for f in self._functions.values() if f.atom}
        takes: dict[Atom, set[Function]] = {}
        for atom in (atom for atom in image.atoms if not callees.is_veneer(atom)):
            takes[atom] = {whole[each] for each in atom.takes if not callees.is_fragment(each)}
        for function, (atom, _, frame) in self._frames.items():
            # Within a section, an address may have no relocation.
            for _, address in frame.addresses if image.has_link and function.atom else ():
                taken = self.code.function_pointed_at(address, atom)
                if taken and taken.source is atom.source and not callees.is_fragment(taken):
                    function.computes.add(whole[taken])
                    takes.setdefault(atom, set()).add(whole[taken])
            if function.atom and frame.only_called:
                called = {
                    f for f in whole[atom].calls if f.atom and f.atom.address in frame.only_called
                }
                takes[atom] = takes.get(atom, set()) - called
        for atom, functions in takes.items():
            is_table_of_vectors = self._is_table_of_vectors(atom)
            for function in functions:
                function.is_taken = True
                function.is_pointed_to |= not is_table_of_vectors
                function.may_run_again |= not atom.source.name.startswith(".init_array")

        # A variable may hold what it starts with, and what any function that names it holds.
        held: dict[Atom, set[Function]] = collections.defaultdict(set)
        for atom, function in whole.items():
            function.holds |= takes.get(atom, set())
            for target in atom.sites.values():
                if isinstance(target, Atom) and target.is_writable and not target.is_code:
                    held[target] |= function.holds

        @functools.cache
        def within(variable: Atom) -> frozenset[Function]:
            parts = [variable, *(t for t in variable.sites.values() if isinstance(t, Atom))]
            taken = (each for part in parts if not part.is_code for each in takes.get(part, ()))
            return frozenset((*held[variable], *taken))

        for atom, function in whole.items():
            for target in set(atom.sites.values()):
                if isinstance(target, Atom) and not target.is_code:
                    function.holds |= within(target)

    def _is_table_of_vectors(self, atom: Atom) -> bool:
        """A Cortex-M's has the entry for its second word. Only the processor calls through it."""
        entry = self._image.entry
        return self.code.is_arm and entry is not None and atom.sites.get(atom.address + 4) is entry
