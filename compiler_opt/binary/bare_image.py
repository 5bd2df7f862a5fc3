"""A binary's functions and variables as its own tables show them, with no record of its link."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.binary.image import Atom, base_name
from compiler_opt.builds import link_inputs
from compiler_opt.llvm import link_map, objects
from compiler_opt.llvm.objects import archive, elf_file
from compiler_opt.llvm.objects.elf_file import Header, Symbol

_NO_INPUT = link_inputs.Input("", archive.Member("", ""), "")
_OBJECT_FILE = 1


class BareImage:
    """Its `atoms` cover each loaded section exactly. Those with no symbol are what lies between."""

    def __init__(self, path: str) -> None:
        objects.sections(path)  # Refuses all but ELF.
        self.path, self.file = path, elf_file.ElfFile(files.read_bytes(path))
        file = self.file
        if file.kind == _OBJECT_FILE:
            raise errors.ObjectError(f"{path} is an object file. Give what the linker made of it.")
        if not file.headers:
            raise errors.ObjectError(f"{path} has no section table. Give the linker's own output.")
        table, self.dynamic = file.symbols(elf_file.SYMTAB), file.symbols(elf_file.DYNSYM)
        self.is_stripped = not table
        self.symbols = [symbol for symbol in table or self.dynamic if symbol.section > 0]
        self.table_files: dict[tuple[str, int], str] = {}  # Of each local symbol, and its address.
        source = ""
        for symbol in table:
            source = symbol.name if symbol.type == elf_file.FILE else source
            if not symbol.binding and not symbol.visibility and source:
                self.table_files[symbol.name, symbol.value] = source
        loaded = [(at, h) for at, h in enumerate(file.headers) if h.flags & elf_file.ALLOC]
        self.outputs: dict[str, Header] = {}
        self.atoms: list[Atom] = []
        by_section = collections.defaultdict(list)
        for symbol in filter(_names_something, self.symbols):
            by_section[symbol.section].append(symbol)
        for number, header in loaded:
            name = file.name(header)
            self.outputs[name := f"{name}#{number}" if name in self.outputs else name] = header
            self.atoms += self._atoms(name, header, by_section[number])
        self.named: dict[str, list[Atom]] = {}
        for atom in self.atoms:
            for name in atom.names:
                self.named.setdefault(name, []).append(atom)
        has_place = (a for a in self.atoms if not self.is_per_thread(self.outputs[a.source.output]))
        self._ordered = sorted(has_place, key=lambda atom: atom.address)
        self._starts = [atom.address for atom in self._ordered]

    @staticmethod
    def is_per_thread(header: Header) -> bool:
        """Such a section of zeroes takes no addresses."""
        return bool(header.flags & elf_file.THREAD_LOCAL) and header.type == elf_file.NOBITS

    def at(self, address: int) -> Atom | None:
        place = bisect.bisect_right(self._starts, address) - 1
        atom = self._ordered[place] if place >= 0 else None
        return atom if atom and address < atom.address + atom.size else None

    @property
    def entry(self) -> Atom | None:
        atom = self.at(self.file.entry)
        return atom if atom and atom.is_code else None

    def _atoms(self, output: str, header: Header, symbols: list[Symbol]) -> Iterator[Atom]:
        start, end = header.address, header.address + header.size
        source = link_map.InputSection("", output, start, header.size, output, "")
        has_code = bool(header.flags & elf_file.EXECUTE)
        if header.flags & elf_file.THREAD_LOCAL:
            base = min(h.address for h in self.file.headers if h.flags & elf_file.THREAD_LOCAL)
            symbols = [symbol._replace(value=symbol.value + base) for symbol in symbols]
        groups = collections.defaultdict(list)
        for symbol in symbols:
            if start <= symbol.value < end and (symbol.size or has_code):
                groups[symbol.value].append(symbol)

        def atom(name: str, first: int, last: int, is_code: bool) -> Atom:
            made = Atom(name, _NO_INPUT, source, first, last - first, is_code)
            made.is_zeroed = header.type == elf_file.NOBITS
            made.is_writable = bool(header.flags & elf_file.WRITE)
            return made

        addresses = sorted(groups)
        for address, following in zip(addresses, [*addresses[1:], end], strict=False):
            best = min(groups[address], key=lambda s: (-s.size, not s.type, s.binding != 1, s.name))
            # A script's own symbols have no type. The entry may have none either.
            is_label = not best.type and address != self.file.entry & ~1
            if address < start or is_label and not best.size and best.name.startswith("_"):
                continue
            if address > start:
                yield atom("", start, address, False)
            start = min(address + best.size, end) if best.size else following
            made = atom(best.name, address, start, has_code and best.type != elf_file.OBJECT)
            made.names = {base_name(symbol.name) for symbol in groups[address]}
            yield made
        if start < end:
            yield atom("", start, end, False)


def _names_something(symbol: Symbol) -> bool:
    if symbol.type in (elf_file.SECTION, elf_file.FILE) or symbol.name.startswith(("$", ".L")):
        return False
    return bool(symbol.name and (symbol.type or symbol.binding or symbol.size))
