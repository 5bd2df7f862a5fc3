"""The tables of an ELF file, in either width and byte order."""

from __future__ import annotations

import functools
import itertools
import struct
from typing import NamedTuple

from compiler_opt.llvm.objects import relocations

WRITE, ALLOC, EXECUTE, MERGE, LINK_ORDER = 0x1, 0x2, 0x4, 0x10, 0x80
GROUP, THREAD_LOCAL, RETAIN = 0x200, 0x400, 0x200000
PROGBITS, SYMTAB, NOBITS, DYNSYM, ADDRSIG = 1, 2, 8, 11, 0x6FFF4C03
OBJECT, FUNCTION, SECTION, FILE, TLS = 1, 2, 3, 4, 6
_DYNAMIC, _SYMTAB_SHNDX, _NEEDED, _LOAD = 6, 18, 1, 1


class Header(NamedTuple):
    """A section's."""

    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    @property
    def is_text(self) -> bool:
        return bool(self.flags & ALLOC and (self.flags & EXECUTE or not self.flags & WRITE))

    @property
    def takes_addresses(self) -> bool:
        """A section of zeroes for each thread takes none."""
        return bool(self.size) and not (self.flags & THREAD_LOCAL and self.type == NOBITS)


class Symbol(NamedTuple):
    """A row of a symbol table."""

    name: str
    value: int
    size: int
    type: int
    binding: int
    section: int  # 0 if undefined, -1 if absolute or common.
    visibility: int


class ElfFile:
    """Raises struct.error, IndexError or ValueError where the file is damaged."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.wide = data[4] == 2
        self.order = "<" if data[5] == 1 else ">"
        word = "Q" if self.wide else "I"
        header = struct.unpack_from(f"{self.order}HHI3{word}I6H", data, 16)
        self.kind, self.machine, table = header[0], header[1], header[5]
        self.entry, self._segments = header[3], (header[4], header[8], header[9])
        entry_size, count, names = header[10:]
        entry = struct.Struct(f"{self.order}II4{word}II{word}")
        first = Header(*entry.unpack_from(data, table))
        count = (count or first.size) if table else 0
        if table + count * max(entry_size, 1) > len(data):
            raise ValueError("the section table is cut short")
        self.headers = [
            Header(*entry.unpack_from(data, table + index * entry_size)) for index in range(count)
        ]
        self.encoding = relocations.Encoding(self.machine, self.wide, self.order)
        self._names = first.link if names == 0xFFFF else names

    def segment_flags(self) -> dict[int, int]:
        """The permissions of each type of segment."""
        table, size, count = self._segments
        form = self.order + ("II" if self.wide else "I20xI")
        rows = (struct.unpack_from(form, self._data, table + n * size) for n in range(count))
        return {row[0]: row[1] for row in rows}

    def load_address(self, section: Header) -> int:
        """Where a section is stored, which start-up code may copy it from."""
        table, size, count = self._segments
        form = self.order + ("I4xQQQQ" if self.wide else "IIIII")
        for at in range(table, table + count * size, size or 1):
            kind, offset, address, stored_at, length = struct.unpack_from(form, self._data, at)
            is_inside = offset <= section.offset < offset + length
            if kind == _LOAD and is_inside and section.address - address == section.offset - offset:
                return int(stored_at + section.offset - offset)
        return section.address

    def needed_libraries(self) -> list[str]:
        form = self.order + ("qQ" if self.wide else "iI")
        return [
            self._string(self.headers[section.link].offset + value)
            for section in self.headers
            if section.type == _DYNAMIC
            for tag, value in struct.iter_unpack(form, self.content(section))
            if tag == _NEEDED
        ]

    def relocations_in(self, section: Header) -> list[relocations.Relocation]:
        patched = self.content(self.headers[section.info])
        return self.encoding.decode(section.type, self.content(section), patched)

    def symbols(self, kind: int) -> list[Symbol]:
        table = next((section for section in self.headers if section.type == kind), None)
        if table is None:
            return []
        extended = next((s for s in self.headers if s.type == _SYMTAB_SHNDX), None)
        large = struct.iter_unpack(self.order + "I", self.content(extended) if extended else b"")
        rows = struct.iter_unpack(
            self.order + ("IBBHQQ" if self.wide else "IIIBBH"), self.content(table)
        )
        strings, symbols = self.headers[table.link].offset, []
        for row, large_index in zip(rows, itertools.chain(large, itertools.repeat((0,)))):  # noqa: B905
            if self.wide:
                name, info, other, index, value, size = row
            else:
                name, value, size, info, other, index = row
            if index >= 0xFF00:
                index = large_index[0] if index == 0xFFFF else -1
            if self.machine == relocations.ARM and info & 15 == FUNCTION:
                value &= ~1  # The Thumb bit.
            name = self._string(strings + name)
            symbols.append(Symbol(name, value, size, info & 15, info >> 4, index, other & 3))
        return symbols

    @functools.cached_property
    def _names_offset(self) -> int:
        return self.headers[self._names].offset

    def name(self, section: Header) -> str:
        return self._string(self._names_offset + section.name_offset)

    def _string(self, offset: int) -> str:
        return self._data[offset : self._data.index(0, offset)].decode(errors="replace")

    def content(self, section: Header) -> bytes:
        return self._data[section.offset : section.offset + section.size]
