"""Little-endian Mach-O for one architecture.

Its size is that of the sections in __TEXT. llvm-size says the same of an object, and rounds a
linked binary's up to whole pages.
"""

from __future__ import annotations

import collections
import struct
from typing import NamedTuple

from compiler_opt.llvm.objects import parts

_SEGMENT_COMMANDS, _SYMTAB = (0x1, 0x19), 0x2
_TEXT = b"__TEXT"
_NO_DEAD_STRIP, _INITIALISERS = 0x10000000, 0x9
_HAS_CODE = 0x80000400
_DEBUG, _PRIVATE, _EXTERNAL, _WEAK_DEFINITION = 0xE0, 0x10, 0x1, 0x80
_LOADED_BY_OTHERS = (6, 8)  # A dylib and a bundle, whose linker keeps all that they export.


class _Section(NamedTuple):
    name: bytes
    segment: bytes
    address: int
    size: int
    offset: int
    alignment: int
    relocations: int
    relocation_count: int
    flags: int


class _Symbol(NamedTuple):
    name: str
    type: int
    section: int  # Counted from 1; 0 if undefined.
    description: int
    address: int


class MachO:
    def __init__(self, data: bytes) -> None:
        self._data = data
        wide = data[0] == 0xCF
        self._file_type, commands = struct.unpack_from("<II", data, 12)
        self._sections: list[_Section] = []
        self._symbols: list[_Symbol] = []
        position = 32 if wide else 28
        for _ in range(commands):
            kind, size = struct.unpack_from("<II", data, position)
            if size < 8:
                raise ValueError("a load command is empty")
            if kind in _SEGMENT_COMMANDS:
                table = data[position + (72 if wide else 56) : position + size]
                layout = "<16s16sQQ5I12x" if wide else "<16s16sII5I8x"
                for name, segment, *rest in struct.iter_unpack(layout, table):
                    self._sections.append(_Section(name.strip(b"\0"), segment.strip(b"\0"), *rest))
            elif kind == _SYMTAB:
                start, count, strings = struct.unpack_from("<III", data, position + 8)
                entry = struct.Struct("<IBBHQ" if wide else "<IBBHI")
                for offset, *rest in entry.iter_unpack(data[start : start + count * entry.size]):
                    text = data[strings + offset : data.index(0, strings + offset)]
                    # Remarks name a function without the underscore that Mach-O puts in front.
                    name = text.decode(errors="replace").removeprefix("_")
                    self._symbols.append(_Symbol(name, *rest))
            position += size

    def text_size(self) -> int:
        return sum(s.size for s in self._sections if s.segment == _TEXT)

    def embedded_module(self) -> tuple[bytes, bytes] | None:
        by_name = {
            section.name: self._data[section.offset : section.offset + section.size]
            for section in self._sections
            if section.segment == b"__LLVM"
        }
        if b"__bitcode" not in by_name or b"__cmdline" not in by_name:
            return None
        return by_name[b"__bitcode"], by_name[b"__cmdline"]

    def symbol_table(self) -> parts.SymbolTable:
        symbols = collections.defaultdict(list)
        for section, layout in zip(self._sections, self._split_sections()[0], strict=True):
            for draft in layout.drafts:
                symbols[draft.name].append((section.address + draft.start, draft.size))
        exported = frozenset(
            symbol.name
            for symbol in self._symbols
            if self._file_type in _LOADED_BY_OTHERS
            and symbol.section
            and symbol.type & (_DEBUG | _EXTERNAL | _PRIVATE) == _EXTERNAL
        )
        return parts.SymbolTable(self.text_size(), dict(symbols), exported, frozenset(), {}, False)

    def pieces(self) -> dict[str, parts.Piece]:
        layouts, aliases = self._split_sections()
        for section, layout in zip(self._sections, layouts, strict=True):
            table = self._data[section.relocations :][: section.relocation_count * 8]
            for offset, info in struct.iter_unpack("<iI", table):
                index = info & 0xFFFFFF
                if offset >= 0 and info >> 27 & 1:  # Refers to a symbol, not to a section.
                    layout.at(offset).references.append(self._symbols[index].name)
        return parts.finish([draft for layout in layouts for draft in layout.drafts] + aliases)

    def _split_sections(self) -> tuple[list[parts.Layout], list[parts.Draft]]:
        defined = collections.defaultdict(list)
        for symbol in self._symbols:
            if not symbol.type & _DEBUG and not symbol.name.startswith("ltmp"):
                defined[symbol.section].append(symbol)
        layouts, aliases = [], []
        for number, section in enumerate(self._sections, 1):
            drafts: list[parts.Draft] = []
            for symbol in sorted(defined[number], key=lambda symbol: (symbol.address, symbol.name)):
                draft = parts.Draft(symbol.name, symbol.address - section.address, 0)
                if symbol.type & _EXTERNAL:
                    weak = symbol.description & _WEAK_DEFINITION
                    draft.linkage = parts.WEAK if weak else parts.STRONG
                if drafts and drafts[-1].start == draft.start:
                    draft.references.append(drafts[-1].name)
                    aliases.append(draft)
                else:
                    drafts.append(draft)
            if not drafts or drafts[0].start > 0:
                drafts.insert(0, parts.Draft(f".{section.name.decode()}#{number}", 0, 0))
            ends = [draft.start for draft in drafts[1:]] + [section.size]
            for draft, end in zip(drafts, ends, strict=True):
                draft.size = draft.symbol_size = (
                    end - draft.start if section.segment == _TEXT else 0
                )
                if section.flags & _HAS_CODE and section.name not in (b"__text", b"__StaticInit"):
                    draft.section = section.name.decode(errors="replace")
                draft.retained = section.flags & 0xFF == _INITIALISERS or bool(
                    section.flags & _NO_DEAD_STRIP and section.name != b"__eh_frame"
                )
            layouts.append(parts.Layout(drafts))
        return layouts, aliases
