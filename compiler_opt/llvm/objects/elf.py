"""What an ELF file holds: its sections, its symbols, and the pieces that a linker sees."""

from __future__ import annotations

import collections
import re
import struct
from collections.abc import Iterator

from compiler_opt.llvm.objects import leb128, parts, relocations
from compiler_opt.llvm.objects.elf_file import (
    ADDRSIG,
    ALLOC,
    DYNSYM,
    EXECUTE,
    FUNCTION,
    GROUP,
    LINK_ORDER,
    NOBITS,
    OBJECT,
    PROGBITS,
    RETAIN,
    SECTION,
    SYMTAB,
    TLS,
    ElfFile,
    Header,
    Symbol,
)

_RISCV_CALLS = (18, 19)  # The linker relaxes most from 8 bytes to 4.
_ARM_CANNOT_UNWIND = b"\1\0\0\0"  # The linker merges runs of index entries that end so.
_ARM_INDEX, _ARM_INDEX_ENTRY_BYTES = 0x70000001, 8
_RETAINED = (".init", ".fini", ".ctors", ".dtors", ".preinit_array", ".note")
_RELAXING_MACHINES = (relocations.RISCV, 258, 83)  # With LoongArch and AVR.
# Where the compiler itself puts code, with the function's name after it or not.
_USUAL_CODE_SECTION = re.compile(r"\.l?text(\.(?:startup|exit|hot|unlikely|split|unknown))?\.?(.*)")
_LINKAGES = {0: parts.LOCAL, 1: parts.STRONG}
_UNWIND_INDEX_BYTES = 8  # An entry of .eh_frame_hdr.


class Elf(ElfFile):
    def text_size(self) -> int:
        return sum(section.size for section in self.headers if section.is_text)

    def sections(self) -> list[parts.Section]:
        return [
            parts.Section(self.name(section), section.size, section.is_text)
            for section in self.headers
            if section.flags & ALLOC and section.type != NOBITS
        ]

    def code_and_constants(self) -> list[tuple[bytes, bool]]:
        return [
            (self.content(section), bool(section.flags & EXECUTE))
            for section in self.headers
            if section.is_text and section.type == PROGBITS
        ]

    def embedded_module(self) -> tuple[bytes, bytes] | None:
        by_name = {self.name(section): section for section in self.headers}
        if ".llvmbc" not in by_name or ".llvmcmd" not in by_name:
            return None
        return self.content(by_name[".llvmbc"]), self.content(by_name[".llvmcmd"])

    def symbol_table(self) -> parts.SymbolTable:
        symbols = collections.defaultdict(list)
        functions = collections.defaultdict(list)
        for symbol in self.symbols(SYMTAB):
            if symbol.section > 0 and symbol.type in (OBJECT, FUNCTION, TLS):
                symbols[symbol.name].append((symbol.value, symbol.size))
                if symbol.type == FUNCTION:
                    functions[symbol.value].append(symbol.name)
        dynamic = self.symbols(DYNSYM)
        return parts.SymbolTable(
            sum(section.size for section in self.sections() if section.is_text),
            dict(symbols),
            frozenset(symbol.name for symbol in dynamic if symbol.section),
            frozenset(symbol.name for symbol in dynamic if symbol.name and not symbol.section),
            {name: min(names) for names in functions.values() if len(names) > 1 for name in names},
            has_exact_sizes=self.machine not in _RELAXING_MACHINES,
            shrinks_code=True,
        )

    def pieces(self) -> dict[str, parts.Piece]:
        symbols = self.symbols(SYMTAB)
        layouts, aliases = self._split_sections(symbols)

        def target(symbol: Symbol, addend: int) -> parts.Draft | None:
            layout = layouts.get(symbol.section)
            offset = symbol.value + addend * (symbol.type == SECTION)
            return layout.at(offset) if layout else None

        for section in self.headers:
            if section.type in relocations.SECTION_TYPES and section.info in layouts:
                layout = layouts[section.info]
                is_code = self.headers[section.info].flags & EXECUTE
                for offset, index, addend, kind in self.relocations_in(section):
                    symbol = symbols[index]
                    referent = None
                    if not symbol.binding:
                        bias = self.encoding.bias_in_code(kind) if is_code else 0
                        referent = target(symbol, addend + bias)
                    if name := referent.name if referent else symbol.name:
                        source = layout.at(offset)
                        source.references.append(name)
                        if self.machine == relocations.RISCV and kind in _RISCV_CALLS:
                            source.link_overhead -= 4
                        if referent and source.foldable:  # Two strings of a section differ.
                            source.code += b"%d" % (symbol.value + addend)
            elif section.type == ADDRSIG:
                for index in leb128.read_all(self.content(section)):
                    if index < len(symbols) and (referent := target(symbols[index], 0)):
                        referent.foldable = False
        self._add_unwind_data(symbols, layouts)
        drafts = [draft for layout in layouts.values() for draft in layout.drafts]
        return parts.finish(drafts + aliases)

    def _split_sections(
        self, symbols: list[Symbol]
    ) -> tuple[dict[int, parts.Layout], list[parts.Draft]]:
        """Cuts each allocated section at its symbols. A second name for a piece is an alias."""
        defined = collections.defaultdict(list)
        for symbol in symbols:
            if symbol.type in (OBJECT, FUNCTION, TLS) and not symbol.name.startswith(".L"):
                defined[symbol.section].append(symbol)
        layouts, aliases, taken = {}, [], set()
        for index, section in enumerate(self.headers):
            name = self.name(section)
            if not section.flags & ALLOC or name == ".eh_frame":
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
            if section.flags & EXECUTE and not (
                usual and usual[2] in ("", *(s.name for s in named))
            ):
                for draft in drafts:
                    draft.section = name
            ends = [draft.start for draft in drafts[1:]] + [section.size]
            for draft, end, following in zip(drafts, ends, drafts[1:] + drafts[:1], strict=True):
                draft.size = (end - draft.start) * section.is_text
                draft.retained = bool(section.flags & RETAIN) or name.startswith(_RETAINED)
                if following is not draft:
                    # A linker keeps or drops a section whole.
                    draft.references.append(following.name)
                elif section.flags & EXECUTE:
                    draft.foldable, draft.code = True, self.content(section)
                    draft.link_overhead = (section.alignment - 1) // 2 if draft.size else 0
            layouts[index] = parts.Layout(drafts)
        return layouts, aliases

    def _add_unwind_data(self, symbols: list[Symbol], layouts: dict[int, parts.Layout]) -> None:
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
        for index, section in enumerate(self.headers):
            is_attached = section.flags & LINK_ORDER and section.link in layouts
            if is_attached and index in layouts and index not in tables:
                tables[index].append((0, layouts[section.link].drafts[0]))
        for index, users in tables.items():
            content = self.content(self.headers[index])
            is_arm_index = self._is_arm_index(self.headers[index])
            rest = layouts[index].drafts[0]
            if not self.headers[index].flags & (GROUP | LINK_ORDER) and len(users) == 1:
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

    def _is_arm_index(self, section: Header) -> bool:
        return self.machine == relocations.ARM and section.type == _ARM_INDEX

    def _arm_index_entries(
        self, symbols: list[Symbol], layouts: dict[int, parts.Layout]
    ) -> Iterator[tuple[int, int, parts.Draft]]:
        """Yields (section, offset, function) for each entry of Arm's unwind index."""
        for section in self.headers if self.machine == relocations.ARM else ():
            if section.type in relocations.SECTION_TYPES and self._is_arm_index(
                self.headers[section.info]
            ):
                for offset, index, addend, kind in self.relocations_in(section):
                    if kind == relocations.ARM_PREL31 and offset % _ARM_INDEX_ENTRY_BYTES == 0:
                        code = symbols[index]
                        yield section.info, offset, layouts[code.section].at(code.value + addend)

    def _frames(
        self, symbols: list[Symbol], layouts: dict[int, parts.Layout]
    ) -> Iterator[tuple[parts.Draft, int, int, int]]:
        """Yields (function, entry size, exception table's section, its offset) from .eh_frame."""
        for section in self.headers:
            if section.type not in relocations.SECTION_TYPES:
                continue
            frames = self.headers[section.info]
            if self.name(frames) != ".eh_frame":
                continue
            content = self.content(frames)
            pending = collections.deque(sorted(self.relocations_in(section), key=lambda r: r[0]))
            start = 0
            while start + 8 <= len(content):
                length, parent = struct.unpack_from(self.order + "II", content, start)
                start += length + 4
                targets = []
                while pending and pending[0][0] < start:
                    _, index, addend, _ = pending.popleft()
                    targets.append((symbols[index].section, symbols[index].value + addend))
                if parent and targets and targets[0][0] in layouts:
                    code, offset = targets[0]
                    others = (t for t in targets if t[0] not in (code, section.info))
                    yield layouts[code].at(offset), length + 4, *next(others, (0, 0))
