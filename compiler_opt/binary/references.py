"""Works out what refers to what with no record of the link, from the addresses in code and data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from compiler_opt.binary import frames
from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.code_reader import CodeReader
from compiler_opt.binary.image import Image
from compiler_opt.llvm.objects import elf_file

_HOLDS_POINTERS = (elf_file.PROGBITS, 14, 15, 16)  # With the arrays of constructors.
ONLY_DESCRIBES = (".eh_frame", ".ARM.ex", ".gcc_except_table", ".sframe", ".interp")
STUBS = (".plt", ".iplt")


class Reference(NamedTuple):
    """The instruction or the word at `site` in `user` names an `address` in `target`."""

    user: Atom
    site: int
    target: Atom
    address: int


class References:
    """Raises CannotSeeError. `imported` has the user, site and name of each to a shared library."""

    def __init__(self, image: Image) -> None:
        self._image, self._reader = image, CodeReader(image)
        self.code, self.callees = self._reader.code, self._reader.callees
        self.all: list[Reference] = []
        self.imported: list[tuple[Atom, int, str]] = []
        self._inner: set[tuple[Atom, int]] = set()  # Addresses of code that start no atom.
        for address, target in self.code.slots.items():
            if (holder := image.at(address)) and not self.code.is_slot(address):
                self._add(holder, address, target)
        for atom in image.atoms:
            for site, address in self._words(atom):
                self._add(atom, site, address)
        self._add_inner_entries()
        for atom, frame in self._reader.read():
            for site, address in sorted(frame.addresses):
                self._add(atom, site, self._in_slot(address, atom))
            self._add_calls(atom, frame)
            self._add_inner_entries()
        self._add_tables_of_offsets()
        self.graph = self._reader.graph()

    def _add_calls(self, user: Atom, frame: frames.Frame) -> None:
        self.all += (Reference(user, user.address, part, part.address) for part in frame.parts)
        for site, _, to, _ in frame.calls:
            if isinstance(to, str):
                self.imported.append((user, site, to))
            elif to:  # A call to 0 is to a weak symbol that nothing defines.
                targets = filter(self.code.is_executable, self._image.holders(to, user))
                self.all += (Reference(user, site, target, to) for target in targets)

    def _add_tables_of_offsets(self) -> None:
        """To save relocations, clang makes a table of strings one of offsets from its start."""
        unnamed = (each for each in self.all if not each.target.symbol and not each.address % 4)
        tables = {each.address: each.target for each in unnamed if not self.code.is_fixed}
        for start, atom in tables.items():
            for site in range(start, atom.address + atom.size, 4):
                offset = self.code.read(site, -4, atom, may_vary=False)
                to = start + offset & self.code.machine.mask if isinstance(offset, int) else start
                target = self._image.at(to)
                if to == start or site != start and site in tables or not target:
                    break
                if (
                    target.source.output != ".rodata"
                    or target.symbol
                    or not self._is_text(to, target)
                ):
                    break
                self.all.append(Reference(atom, site, target, to))

    def _is_text(self, address: int, atom: Atom) -> bool:
        text, end, _ = self._image.content(atom, address, 256).partition(b"\0")
        return bool(end) and text.isascii() and text.decode().strip().isprintable()

    def _in_slot(self, address: int, user: Atom) -> int | str | None:
        """Code that names a slot of the linker's table refers to what is in it."""
        if self.code.is_slot(address):
            return self.code.read(address, self.code.machine.word, user, may_vary=True)
        return address

    def _words(self, atom: Atom) -> Iterator[tuple[int, int]]:
        header, code = self._image.outputs[atom.source.output], self.code
        if header.type not in _HOLDS_POINTERS or not (code.is_fixed or atom.is_writable):
            return
        if atom.source.output.startswith((*ONLY_DESCRIBES, *STUBS, ".got")):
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
            if target.source.output.startswith(STUBS) and not user.source.output.startswith(STUBS):
                behind, _ = self.callees.behind(to & self.callees.mask, user)
                if behind != to & self.callees.mask:
                    self._add(user, site, behind)
                continue
            is_start = to == (
                self.code.pointer_to(target, target.address) if target.is_code else target.address
            )
            if target.is_code and not is_start:
                target.has_jump_table |= not user.is_code or user is target
            else:
                user.sites[site] = target
                user.takes |= {target} if target.is_code else set()
            if is_start or not target.is_code or user is target or self._is_label(to):
                self.all.append(Reference(user, site, target, to))
            if not (target.is_code and is_start) and self.code.is_executable(target):
                self._inner.add((target, to))
        if isinstance(to, str):
            user.sites[site] = to
            self.imported.append((user, site, to))

    def _is_label(self, pointer: int) -> bool:
        return pointer & self.callees.mask in self.code.symbols_at

    def _add_inner_entries(self) -> None:
        """A pointer may lead to assembly that has only a label, or to a function with no symbol."""
        while self._inner:
            atom, pointer = self._inner.pop()
            start = pointer & self.callees.mask
            symbol = self.code.symbols_at.get(start)
            if symbol and symbol.type == elf_file.FUNCTION:
                may_be_code = True
            else:  # Constants may lie between functions, unless they have a section of their own.
                may_be_code = not atom.symbol and bool(symbol or ".rodata" in self._image.outputs)
            if not may_be_code or pointer != self.code.pointer_to(atom, start):
                continue
            if self.code.mode(atom.source.output, start) != "d":
                frame = self._reader.frame(atom, start)
                if (
                    symbol
                    and symbol.type
                    or not frame.problem
                    and (frame.has_return or frame.calls)
                ):
                    function = self._reader.function_at(atom, start)
                    function.is_taken = function.is_pointed_to = True
