"""Works out what refers to what with no record of the link, from the addresses in code and data."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.code_reader import CodeReader
from compiler_opt.binary.image import Image
from compiler_opt.llvm.objects import elf_file

_HOLDS_POINTERS = (elf_file.PROGBITS, 14, 15, 16)  # With the arrays of constructors.
_ONLY_DESCRIBES = (".eh_frame", ".ARM.ex", ".gcc_except_table", ".sframe", ".interp")
_STUBS = (".plt", ".iplt")


class References:
    """Raises CannotSeeError. `uses` says of each reference whether it is to its target's start."""

    def __init__(self, image: Image) -> None:
        self._image, self._reader = image, CodeReader(image)
        self._code = self._reader.code
        self.uses: dict[Atom, dict[Atom, bool]] = collections.defaultdict(dict)
        self._inner: set[tuple[Atom, int]] = set()  # Addresses of code that start no atom.
        for address, target in self._code.slots.items():
            if (holder := image.at(address)) and not self._code.is_slot(address):
                self._add(holder, address, target)
        for atom in image.atoms:
            for site, address in self._words(atom):
                self._add(atom, site, address)
        self._add_inner_entries()
        for atom, frame in self._reader.read():
            for site, address in sorted(frame.addresses):
                self._add(atom, site, self._in_slot(address, atom))
            self._add_inner_entries()
        self.graph = self._reader.graph()
        for function in self.graph.functions:
            if user := function.atom or function.inside:
                callees = (each.atom or each.inside for each in function.calls)
                self.uses[user] |= dict.fromkeys(filter(None, callees), True)

    def _in_slot(self, address: int, user: Atom) -> int | str | None:
        """Code that names a slot of the linker's table refers to what is in it."""
        if self._code.is_slot(address):
            return self._code.read(address, self._code.machine.word, user, may_vary=True)
        return address

    def _words(self, atom: Atom) -> Iterator[tuple[int, int]]:
        header, code = self._image.outputs[atom.source.output], self._code
        if header.type not in _HOLDS_POINTERS or not (code.is_fixed or atom.is_writable):
            return
        if atom.source.output.startswith((*_ONLY_DESCRIBES, *_STUBS, ".got")):
            return
        content, width = code.content(atom), 8 if self._image.file.wide else 4
        for start, end, mode in code.spans(atom) if atom.is_code else [(0, atom.size, "d")]:
            start += -(atom.address + start) % width
            count = max(end - start, 0) // width if mode == "d" else 0
            words = np.frombuffer(content[start:end], f"<u{width}", count)
            for at in np.flatnonzero(words).tolist():
                yield atom.address + start + at * width, int(words[at])

    def _add(self, user: Atom, site: int, to: int | str | None) -> None:
        for target in self._image.holders(to, user) if isinstance(to, int) else ():
            assert isinstance(to, int)
            if target.source.output.startswith(_STUBS) and not user.source.output.startswith(
                _STUBS
            ):
                behind, _ = self._reader.callees.behind(to & self._reader.callees.mask, user)
                if behind != to & self._reader.callees.mask:
                    self._add(user, site, behind)
                continue
            is_start = to == (
                self._code.pointer_to(target, target.address) if target.is_code else target.address
            )
            if target.is_code and not is_start:
                target.has_jump_table |= not user.is_code or user is target
            else:
                user.sites[site] = target
                user.takes |= {target} if target.is_code else set()
                self.uses[user][target] = is_start or self.uses[user].get(target, False)
            if not (target.is_code and is_start) and self._code.is_executable(target):
                self._inner.add((target, to))
        if isinstance(to, str):
            user.sites[site] = to

    def _add_inner_entries(self) -> None:
        """A pointer may lead to assembly that has only a label, or to a function with no symbol."""
        while self._inner:
            atom, pointer = self._inner.pop()
            start = pointer & self._reader.callees.mask
            symbol = self._code.symbols_at.get(start)
            if symbol and symbol.type == elf_file.FUNCTION:
                may_be_code = True
            else:  # Constants may lie between functions, unless they have a section of their own.
                may_be_code = not atom.symbol and bool(symbol or ".rodata" in self._image.outputs)
            if not may_be_code or pointer != self._code.pointer_to(atom, start):
                continue
            if self._code.mode(atom.source.output, start) != "d":
                frame = self._reader.frame(atom, start)
                if (
                    symbol
                    and symbol.type
                    or not frame.problem
                    and (frame.has_return or frame.calls)
                ):
                    function = self._reader.function_at(atom, start)
                    function.is_taken = function.is_pointed_to = True
