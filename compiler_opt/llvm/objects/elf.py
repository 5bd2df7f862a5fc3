"""ELF, in either width and byte order."""

from __future__ import annotations

import collections
import functools
import itertools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from compiler_opt.llvm.objects import leb128, parts, relocations

_WRITE, _ALLOC, _EXECUTE, _LINK_ORDER, _RETAIN = 0x1, 0x2, 0x4, 0x80, 0x200000
_GROUP, _PROGBITS, _NOBITS = 0x200, 1, 8
_SYMTAB, _DYNSYM, _SYMTAB_SHNDX, _ADDRSIG = 2, 11, 18, 0x6FFF4C03
_OBJECT, _FUNCTION, _SECTION, _TLS = 1, 2, 3, 6
_RISCV_CALLS = (18, 19)  # The linker relaxes most from 8 bytes to 4.
_ARM_CANNOT_UNWIND = b"\1\0\0\0"  # The linker merges runs of index entries that end so.
_ARM_INDEX, _ARM_INDEX_ENTRY_BYTES = 0x70000001, 8
_RETAINED = (".init", ".fini", ".ctors", ".dtors", ".preinit_array", ".note")
_RELAXING_MACHINES = (relocations.RISCV, 258, 83)  # With LoongArch and AVR.
# Where the compiler itself puts code, with the function's name after it or not.
_USUAL_CODE_SECTION = re.compile(r"\.l?text(\.(?:startup|exit|hot|unlikely|split|unknown))?\.?(.*)")
_LINKAGES = {0: parts.LOCAL, 1: parts.STRONG}
_UNWIND_INDEX_BYTES = 8  # An entry of .eh_frame_hdr.


class _Section(NamedTuple):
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
        return bool(self.flags & _ALLOC and (self.flags & _EXECUTE or not self.flags & _WRITE))


class _Symbol(NamedTuple):
    name: str
    value: int
    size: int
    type: int
    binding: int
    section: int  # 0 if undefined, -1 if absolute or common.


class Elf:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._wide = data[4] == 2
        self._order = "<" if data[5] == 1 else ">"
        word = "Q" if self._wide else "I"
        header = struct.unpack_from(f"{self._order}HHI3{word}I6H", data, 16)
        self._machine, table = header[1], header[5]
        entry_size, count, names = header[10:]
        entry = struct.Struct(f"{self._order}II4{word}II{word}")
        first = _Section(*entry.unpack_from(data, table))
        count = (count or first.size) if table else 0
        if table + count * max(entry_size, 1) > len(data):
            raise ValueError("the section table is cut short")
        self._sections = [
            _Section(*entry.unpack_from(data, table + index * entry_size)) for index in range(count)
        ]
        self._encoding = relocations.Encoding(self._machine, self._wide, self._order)
        self._names = first.link if names == 0xFFFF else names

    def text_size(self) -> int:
        return sum(section.size for section in self._sections if section.is_text)

    def sections(self) -> list[parts.Section]:
        return [
            parts.Section(self._name(section), section.size, section.is_text)
            for section in self._sections
            if section.is_text or section.flags & _ALLOC and section.type != _NOBITS
        ]

    def code_and_constants(self) -> list[tuple[bytes, bool]]:
        return [
            (self._content(section), bool(section.flags & _EXECUTE))
            for section in self._sections
            if section.is_text and section.type == _PROGBITS
        ]

    def definitions(self) -> list[parts.Definition]:
        strong = {s.name for s in self._symbols(_DYNSYM) if s.binding == 1 and s.type}
        return [
            parts.Definition(
                symbol.name,
                self._name(self._sections[symbol.section]),
                symbol.type == _FUNCTION,
                symbol.name in strong,
            )
            for symbol in self._symbols(_SYMTAB)
            if symbol.section > 0 and self._sections[symbol.section].flags & _ALLOC
            if symbol.type != _SECTION and symbol.name[:1] not in "$."
        ]

    def embedded_module(self) -> tuple[bytes, bytes] | None:
        found = {self._name(section): section for section in self._sections}
        if ".llvmbc" not in found or ".llvmcmd" not in found:
            return None
        return self._content(found[".llvmbc"]), self._content(found[".llvmcmd"])

    def image(self) -> parts.Image:
        symbols = collections.defaultdict(list)
        functions = collections.defaultdict(list)
        for symbol in self._symbols(_SYMTAB):
            if symbol.section > 0 and symbol.type in (_OBJECT, _FUNCTION, _TLS):
                symbols[symbol.name].append((symbol.value, symbol.size))
                if symbol.type == _FUNCTION:
                    functions[symbol.value].append(symbol.name)
        dynamic = self._symbols(_DYNSYM)
        return parts.Image(
            self.text_size(),
            dict(symbols),
            frozenset(symbol.name for symbol in dynamic if symbol.section),
            frozenset(symbol.name for symbol in dynamic if symbol.name and not symbol.section),
            {name: min(names) for names in functions.values() if len(names) > 1 for name in names},
            has_exact_sizes=self._machine not in _RELAXING_MACHINES,
            shrinks_code=True,
        )

    def pieces(self) -> dict[str, parts.Piece]:
        symbols = self._symbols(_SYMTAB)
        layouts, aliases = self._split_sections(symbols)

        def target(symbol: _Symbol, addend: int) -> parts.Draft | None:
            layout = layouts.get(symbol.section)
            offset = symbol.value + addend * (symbol.type == _SECTION)
            return layout.at(offset) if layout else None

        for section in self._sections:
            if section.type in relocations.SECTION_TYPES and section.info in layouts:
                layout = layouts[section.info]
                is_code = self._sections[section.info].flags & _EXECUTE
                for offset, index, addend, kind in self._relocations(section):
                    symbol = symbols[index]
                    found = None
                    if not symbol.binding:
                        bias = self._encoding.bias_in_code(kind) if is_code else 0
                        found = target(symbol, addend + bias)
                    if name := found.name if found else symbol.name:
                        source = layout.at(offset)
                        source.references.append(name)
                        if self._machine == relocations.RISCV and kind in _RISCV_CALLS:
                            source.link_overhead -= 4
                        if found and source.foldable:  # Two strings of a section differ.
                            source.code += b"%d" % (symbol.value + addend)
            elif section.type == _ADDRSIG:
                for index in leb128.read_all(self._content(section)):
                    if index < len(symbols) and (found := target(symbols[index], 0)):
                        found.foldable = False
        self._add_unwind_data(symbols, layouts)
        drafts = [draft for layout in layouts.values() for draft in layout.drafts]
        return parts.finish(drafts + aliases)

    def _split_sections(
        self, symbols: list[_Symbol]
    ) -> tuple[dict[int, parts.Layout], list[parts.Draft]]:
        """Cuts each allocated section at its symbols. A second name for a piece is an alias."""
        defined = collections.defaultdict(list)
        for symbol in symbols:
            if symbol.type in (_OBJECT, _FUNCTION, _TLS) and not symbol.name.startswith(".L"):
                defined[symbol.section].append(symbol)
        layouts, aliases, taken = {}, [], set()
        for index, section in enumerate(self._sections):
            name = self._name(section)
            if not section.flags & _ALLOC or name == ".eh_frame":
                continue
            drafts: list[parts.Draft] = []
            # Of a constructor's names, C2 is the function and C1 the alias.
            named = sorted(defined[index], key=lambda symbol: symbol.name, reverse=True)
            for symbol in sorted(named, key=lambda symbol: symbol.value):
                linkage = _LINKAGES.get(symbol.binding, parts.WEAK)
                draft = parts.Draft(symbol.name, symbol.value, 0, linkage, symbol_size=symbol.size)
                if drafts and drafts[-1].start == draft.start:
                    draft.references.append(drafts[-1].name)
                    aliases.append(draft)
                else:
                    drafts.append(draft)
            if not drafts or drafts[0].start:
                unique = name if name not in taken else f"{name}#{index}"
                taken.add(unique)
                drafts.insert(0, parts.Draft(unique, 0, 0))
            usual = _USUAL_CODE_SECTION.fullmatch(name)
            if section.flags & _EXECUTE and not (
                usual and usual[2] in ("", *(s.name for s in named))
            ):
                for draft in drafts:
                    draft.section = name
            ends = [draft.start for draft in drafts[1:]] + [section.size]
            for draft, end, following in zip(drafts, ends, drafts[1:] + drafts[:1], strict=True):
                draft.size = (end - draft.start) * section.is_text
                draft.retained = bool(section.flags & _RETAIN) or name.startswith(_RETAINED)
                if following is not draft:
                    # A linker keeps or drops a section whole.
                    draft.references.append(following.name)
                elif section.flags & _EXECUTE:
                    draft.foldable, draft.code = True, self._content(section)
                    draft.link_overhead = (section.alignment - 1) // 2 if draft.size else 0
            layouts[index] = parts.Layout(drafts)
        return layouts, aliases

    def _add_unwind_data(self, symbols: list[_Symbol], layouts: dict[int, parts.Layout]) -> None:
        """Charges each function for its frame description and its exception table."""
        tables = collections.defaultdict(list)  # By section: (offset, function).
        for function, size, table, offset in self._frames(symbols, layouts):
            function.size += size
            function.link_overhead += _UNWIND_INDEX_BYTES
            if table in layouts:
                function.foldable = False
                tables[table].append((offset, function))
        for table, offset, function in self._arm_index_entries(symbols, layouts):
            tables[table].append((offset, function))
        for index, section in enumerate(self._sections):
            is_attached = section.flags & _LINK_ORDER and section.link in layouts
            if is_attached and index in layouts and index not in tables:
                tables[index].append((0, layouts[section.link].drafts[0]))
        for index, users in tables.items():
            content = self._content(self._sections[index])
            is_arm_index = self._is_arm_index(self._sections[index])
            rest = layouts[index].drafts[0]
            if not self._sections[index].flags & (_GROUP | _LINK_ORDER) and len(users) == 1:
                # Nothing ties such an exception table to its function, so lld always keeps it.
                rest.retained = True
                users[0][1].references.append(rest.name)
                continue
            users.sort(key=lambda user: user[0])
            ends = [offset for offset, _ in users[1:]] + [rest.size]
            for (offset, function), end in zip(users, ends, strict=True):
                function.size += end - offset
                rest.size -= end - offset
                if is_arm_index and content[offset + 4 : end] == _ARM_CANNOT_UNWIND:
                    function.link_overhead -= end - offset
                else:
                    function.references.append(rest.name)

    def _is_arm_index(self, section: _Section) -> bool:
        return self._machine == relocations.ARM and section.type == _ARM_INDEX

    def _arm_index_entries(
        self, symbols: list[_Symbol], layouts: dict[int, parts.Layout]
    ) -> Iterator[tuple[int, int, parts.Draft]]:
        """Yields (section, offset, function) for each entry of Arm's unwind index."""
        for section in self._sections if self._machine == relocations.ARM else ():
            if section.type in relocations.SECTION_TYPES and self._is_arm_index(
                self._sections[section.info]
            ):
                for offset, index, addend, kind in self._relocations(section):
                    if kind == relocations.ARM_PREL31 and offset % _ARM_INDEX_ENTRY_BYTES == 0:
                        code = symbols[index]
                        yield section.info, offset, layouts[code.section].at(code.value + addend)

    def _frames(
        self, symbols: list[_Symbol], layouts: dict[int, parts.Layout]
    ) -> Iterator[tuple[parts.Draft, int, int, int]]:
        """Yields (function, entry size, exception table's section, its offset) from .eh_frame."""
        for section in self._sections:
            if section.type not in relocations.SECTION_TYPES:
                continue
            frames = self._sections[section.info]
            if self._name(frames) != ".eh_frame":
                continue
            content = self._content(frames)
            pending = collections.deque(sorted(self._relocations(section), key=lambda r: r[0]))
            start = 0
            while start + 8 <= len(content):
                length, parent = struct.unpack_from(self._order + "II", content, start)
                start += length + 4
                targets = []
                while pending and pending[0][0] < start:
                    _, index, addend, _ = pending.popleft()
                    targets.append((symbols[index].section, symbols[index].value + addend))
                if parent and targets and targets[0][0] in layouts:
                    code, offset = targets[0]
                    others = (t for t in targets if t[0] not in (code, section.info))
                    yield layouts[code].at(offset), length + 4, *next(others, (0, 0))

    def _relocations(self, section: _Section) -> list[relocations.Relocation]:
        patched = self._content(self._sections[section.info])
        return self._encoding.decode(section.type, self._content(section), patched)

    def _symbols(self, kind: int) -> list[_Symbol]:
        table = next((section for section in self._sections if section.type == kind), None)
        if table is None:
            return []
        extended = next((s for s in self._sections if s.type == _SYMTAB_SHNDX), None)
        large = struct.iter_unpack(self._order + "I", self._content(extended) if extended else b"")
        rows = struct.iter_unpack(
            self._order + ("IBBHQQ" if self._wide else "IIIBBH"), self._content(table)
        )
        strings, symbols = self._sections[table.link].offset, []
        for row, large_index in zip(rows, itertools.chain(large, itertools.repeat((0,)))):  # noqa: B905
            if self._wide:
                name, info, _, index, value, size = row
            else:
                name, value, size, info, _, index = row
            if index >= 0xFF00:
                index = large_index[0] if index == 0xFFFF else -1
            if self._machine == relocations.ARM and info & 15 == _FUNCTION:
                value &= ~1  # The Thumb bit.
            name = self._string(strings + name)
            symbols.append(_Symbol(name, value, size, info & 15, info >> 4, index))
        return symbols

    @functools.cached_property
    def _names_offset(self) -> int:
        return self._sections[self._names].offset

    def _name(self, section: _Section) -> str:
        return self._string(self._names_offset + section.name_offset)

    def _string(self, offset: int) -> str:
        return self._data[offset : self._data.index(0, offset)].decode(errors="replace")

    def _content(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]
