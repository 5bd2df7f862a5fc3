"""Works out what refers to what in a bare image, from the addresses in its code and its data."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator

import numpy as np

from compiler_opt.binary import addresses, call_graph
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm.objects import elf_file, relocations

_FIXED = 2  # A file's type, unless it can be loaded anywhere.
_HOLDS_POINTERS = (elf_file.PROGBITS, 14, 15, 16)  # With the arrays of constructors.
_ONLY_DESCRIBES = (".eh_frame", ".ARM.ex", ".gcc_except_table", ".sframe", ".interp")
_STUBS = (".plt", ".iplt")


class References:
    """Raises CannotSeeError. `uses` says of each reference whether it is to its target's start."""

    def __init__(self, image: Image) -> None:
        self._image, self._reader, file = image, call_graph.Reader(image), image.file
        self.uses: dict[Atom, dict[Atom, bool]] = collections.defaultdict(dict)
        self._word, self._is_fixed = 8 if file.wide else 4, file.kind == _FIXED
        self._thumb = file.machine == relocations.ARM
        self._base = next((s.value for s in image.symbols if s.name == "__global_pointer$"), 0)
        self._slots = dict(self._relocated())
        stubs = (atom for atom in image.atoms if atom.source.output.startswith(_STUBS))
        self._stubs = sorted(
            (at, to) for atom in stubs for at, to, _ in self._named(atom) if to in self._slots
        )
        for address, target in self._slots.items():
            if (holder := image.at(address)) and not _is_table(holder):
                self._add(holder, address, target)
        for atom in image.atoms:
            for site, address, goes in self._named(atom) if atom.is_code else ():
                self._add(atom, site, self._behind(address), goes)
            for site, address in self._words(atom):
                self._add(atom, site, address, is_word=True)
        self.graph = self._reader.graph()
        for function in self.graph.functions:
            callees = (each.atom for each in (*function.calls, *function.computes) if each.atom)
            if function.atom:
                self.uses[function.atom] |= dict.fromkeys(callees, True)

    def _named(self, atom: Atom) -> Iterator[addresses.Named]:
        scanner = addresses.SCANNERS[self._image.file.machine]
        return scanner(self._reader.instructions(atom), self._is_fixed, self._base)

    def _relocated(self) -> Iterator[tuple[int, int | str]]:
        """What the loader puts at each address: another, or that of a library's symbol."""
        image = self._image
        for header in image.outputs.values():
            if header.type in (relocations.RELA, relocations.REL):
                has_addends = header.type == relocations.RELA
                rows = image.file.encoding.fixed(image.file.content(header), has_addends)
                for address, number, addend, _ in rows:
                    if number:
                        symbol = image.dynamic[number]
                        yield address, symbol.value + addend if symbol.section else symbol.name
                    elif has_addends:
                        yield address, addend

    def _behind(self, address: int) -> int | str:
        """What the linker's stub or slot at an address stands for."""
        if (holder := self._image.at(address)) and holder.source.output.startswith(_STUBS):
            place = bisect.bisect_left(self._stubs, (address, 0))
            return self._slots[self._stubs[place][1]] if place < len(self._stubs) else address
        if holder and _is_table(holder):
            content = self._reader.code(holder)[address - holder.address :][: self._word]
            return self._slots.get(address, int.from_bytes(content, "little"))
        return address

    def _words(self, atom: Atom) -> Iterator[tuple[int, int]]:
        header = self._image.outputs[atom.source.output]
        if header.type not in _HOLDS_POINTERS or not (self._is_fixed or atom.is_writable):
            return
        if atom.source.output.startswith((*_ONLY_DESCRIBES, *_STUBS)) or _is_table(atom):
            return
        content, width = self._reader.code(atom), self._word
        for start, end in self._reader.constants(atom) if atom.is_code else [(0, atom.size)]:
            start += -(atom.address + start) % width
            words = np.frombuffer(content[start:end], f"<u{width}", max(end - start, 0) // width)
            for at in np.flatnonzero(words).tolist():
                yield atom.address + start + at * width, int(words[at])

    def _add(
        self, user: Atom, site: int, to: int | str, goes: bool = False, *, is_word: bool = False
    ) -> None:
        if isinstance(to, str):
            user.sites[site] = to
            return
        if (target := self._image.at(to)) is None:
            return
        is_start = to - target.address == (self._thumb and target.is_code and is_word)
        is_start |= self._thumb and target.is_code and not is_word and to - 1 == target.address
        if target.is_code and not is_start:
            target.has_jump_table |= not goes and (not user.is_code or user is target)
        elif target is not user or not goes:
            user.sites[site] = target
            user.takes |= {target} if target.is_code and not goes else set()
            self.uses[user][target] = is_start or self.uses[user].get(target, False)


def _is_table(atom: Atom) -> bool:
    return atom.source.output.startswith(".got")
