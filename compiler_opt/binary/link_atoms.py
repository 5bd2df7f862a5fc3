"""Cuts a binary into atoms by the record of its link, which also says what each refers to."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Set

from compiler_opt.binary.atoms import USUAL_SECTION, Atom, CannotSeeError, base_name
from compiler_opt.builds import link_inputs
from compiler_opt.llvm import link_map
from compiler_opt.llvm.objects import elf_file, relocations
from compiler_opt.llvm.objects.elf_file import ElfFile, Header, Symbol

_USUAL_SUFFIX = re.compile(r"(?:(?:startup|exit|hot|unlikely|split|unknown|rel|local)(?:\.|$))*")
_NAMED_BY_SYMBOL = ("text", "rodata", "data", "bss", "sdata", "sbss", "srodata", "data.rel.ro")
# Tables that the linker makes or rewrites, and that describe code without using it.
_DESCRIPTIONS = (".eh_frame", ".ARM.exidx", ".note", ".sframe", ".interp")
_NOT_TYPED, _OF_THE_MACHINE = 0, 0x70000000  # A symbol's type, and the first of some sections'.


class _Object:
    """An input, and the atoms of those of its sections that the map names."""

    def __init__(self, origin: link_inputs.Input) -> None:
        self.origin, self.file = origin, ElfFile(origin.content)
        self.symbols = self.file.symbols(elf_file.SYMTAB)
        self.defined: dict[int, list[Symbol]] = collections.defaultdict(list)
        for symbol in self.symbols:
            if _is_named(symbol) and symbol.section > 0:
                self.defined[symbol.section].append(symbol)
        self.names = {symbol.name for symbol in self.symbols if symbol.type != elf_file.SECTION}
        self.atoms: dict[int, tuple[list[int], list[Atom]]] = {}  # By section, with offsets.


def _is_named(symbol: Symbol) -> bool:
    if symbol.type == _NOT_TYPED:
        return bool(symbol.binding)
    return symbol.type not in (elf_file.SECTION, elf_file.FILE) and symbol.name[:2] != ".L"


def _has_own_name(section: str, names: Set[str]) -> bool:
    """`names` are its object's symbols. A jump table's section is named for its function."""
    if not (usual := USUAL_SECTION.fullmatch(section)):
        return True
    if usual[1] not in _NAMED_BY_SYMBOL or not usual[2]:
        return False
    rest = _USUAL_SUFFIX.sub("", usual[2], count=1)
    is_generated = re.fullmatch(r"\.?L_.*|\.L.*|str[\d.]*|cst\d+|_MergedGlobals.*|\.str.*|", rest)
    return not (rest in names or usual[2] in names or is_generated)


class LinkAtoms:
    """Raises CannotSeeError unless the link's record accounts for the binary."""

    def __init__(
        self,
        inputs: link_inputs.LinkInputs,
        file: ElfFile,
        outputs: dict[str, Header],
        symbols: list[Symbol],
    ) -> None:
        self.inputs, self._outputs = inputs, outputs
        self.atoms: list[Atom] = []
        self.externals: set[str] = set()  # What it refers to, and no input defines.
        self._objects: dict[link_inputs.Input, _Object] = {}
        self._pools: dict[int, dict[str, list[tuple[_Object, int]]]] = {}
        self._addresses = collections.defaultdict(list)
        for symbol in symbols:
            self._addresses[symbol.name].append(symbol.value)
        rows = link_map.input_sections(inputs.map)
        origins = {name: inputs.named(name) for name in {row.file for row in rows}}
        for row in rows:
            if row.size and row.output in outputs and not row.name.startswith(_DESCRIPTIONS):
                self._add_section(row, origins[row.file])
        if not any(atom.is_code for atom in self.atoms) and any(
            header.flags & elf_file.EXECUTE and header.size for header in outputs.values()
        ):
            raise CannotSeeError("its link map is in no format that is known")
        self._name_atoms(file, symbols)
        self.wrapped = wrapped_symbols(inputs.link.command)
        for each in self._objects.values():
            self._add_references(each)

    def _object(self, origin: link_inputs.Input) -> _Object:
        if origin not in self._objects:
            self._objects[origin] = _Object(origin)
        return self._objects[origin]

    def _pool(self, origins: list[link_inputs.Input]) -> dict[str, list[tuple[_Object, int]]]:
        """Some inputs' sections by name, less those that have been matched with a row."""
        if id(origins) not in self._pools:
            pool = self._pools[id(origins)] = collections.defaultdict(list)
            for each in (self._object(o) for o in origins if o.content.startswith(b"\x7fELF")):
                for index, header in enumerate(each.file.headers):
                    pool[each.file.name(header)].append((each, index))
        return self._pools[id(origins)]

    def _add_section(self, row: link_map.InputSection, origins: list[link_inputs.Input]) -> None:
        if not origins:
            if row.file.endswith((".o", ".o)")) and row.name.startswith(".text"):
                raise CannotSeeError(f"its input {row.file} was gone when the link ended")
            return  # The linker made it.

        def fit(candidate: tuple[_Object, int]) -> tuple[bool, bool]:
            each, index = candidate
            is_there = any(
                row.address + symbol.value in self._addresses.get(symbol.name, ())
                for symbol in each.defined[index][:1]
            )
            return is_there, each.file.headers[index].size == row.size

        if not (candidates := self._pool(origins)[row.name]):
            return  # GNU ld lists its own tables under the first input.
        each, index = chosen = max(candidates, key=fit) if candidates[1:] else candidates[0]
        candidates.remove(chosen)
        header = each.file.headers[index]
        if not header.flags & elf_file.MERGE and header.type < _OF_THE_MACHINE:
            self._add_atoms(row, each, index, header)

    def _add_atoms(
        self, row: link_map.InputSection, each: _Object, index: int, header: Header
    ) -> None:
        named = sorted(each.defined[index], key=lambda s: (s.value, not s.size, s.name))
        firsts = {symbol.value: symbol for symbol in reversed(named) if symbol.value < header.size}
        offsets = sorted({0, *firsts})
        addresses = [row.address + offset for offset in offsets]
        if header.size != row.size:  # The linker has shortened some instructions.
            span = range(row.address, row.address + row.size)
            for at, offset in enumerate(offsets[1:], 1):
                places = self._addresses.get(firsts[offset].name, ())
                addresses[at] = next((a for a in places if a in span), addresses[at])
        atoms, ends = [], [*addresses[1:], row.address + row.size]
        is_own = _has_own_name(row.name, each.names)
        for offset, address, end in zip(offsets, addresses, ends, strict=True):
            symbol = firsts.get(offset)
            if symbol and symbol.binding > 1 and symbol.type != elf_file.TLS:
                if address not in self._addresses.get(symbol.name, [address]):
                    # A section keeps the code of a weak definition that lost to another.
                    symbol = symbol._replace(name=f"{symbol.name}, overridden", binding=0)
            is_code = bool(header.flags & elf_file.EXECUTE)
            atom = Atom(
                symbol.name if symbol else "", each.origin, row, address, end - address, is_code
            )
            if symbol:
                atom.is_code &= symbol.type != elf_file.OBJECT
                atom.is_global, atom.is_weak = symbol.binding > 0, symbol.binding > 1
                if symbol.size and header.size == row.size:
                    atom.size = min(atom.size, symbol.size)
            atom.is_shared = bool(header.flags & elf_file.GROUP) and atom.is_weak
            atom.is_zeroed = self._outputs[row.output].type == elf_file.NOBITS
            atom.is_zeroed |= header.type == elf_file.NOBITS and not is_own
            atom.is_writable, atom.has_own_section = bool(header.flags & elf_file.WRITE), is_own
            atoms.append(atom)
        code = each.file.content(header) if header.flags & elf_file.EXECUTE else b""
        for atom, start, end in zip(atoms, offsets, [*offsets[1:], header.size], strict=True):
            atom.before_link = code[start:end]
        each.atoms[index] = offsets, atoms
        self.atoms += atoms

    def _name_atoms(self, file: ElfFile, symbols: list[Symbol]) -> None:
        at = {(atom.source.output, atom.address): atom for atom in self.atoms}
        self._by_symbol: dict[tuple[str, bool], Atom] = {}
        for atom in self.atoms:
            atom.names.add(atom.name)
        defined = {s.name for e in self._objects.values() for g in e.defined.values() for s in g}
        sections = list(map(file.name, file.headers))
        for symbol in symbols:
            if symbol.name not in defined and symbol.type != elf_file.FUNCTION:
                continue  # The script set it.
            output, address = sections[symbol.section], symbol.value
            if symbol.type == elf_file.TLS:
                headers = self._outputs.values()
                address += min(h.address for h in headers if h.flags & elf_file.THREAD_LOCAL)
            if there := at.get((output, address)):
                there.names.add(base_name(symbol.name))
                self._by_symbol[symbol.name, there.is_global] = there
                # Folding joins functions of either kind.
                self._by_symbol.setdefault((symbol.name, not there.is_global), there)
        for each in self._objects.values():
            # Of an object's own, only a strong definition is sure to be the one that was taken.
            for index, (offsets, atoms) in each.atoms.items():
                for symbol in filter(lambda s: s.binding == 1, each.defined[index]):
                    holder = atoms[bisect.bisect_right(offsets, symbol.value) - 1]
                    self._by_symbol.setdefault((symbol.name, True), holder)

    def _add_references(self, each: _Object) -> None:
        file = each.file
        for header in file.headers:
            if header.type not in relocations.SECTION_TYPES or header.info not in each.atoms:
                continue
            offsets, atoms = each.atoms[header.info]
            is_code = file.headers[header.info].flags & elf_file.EXECUTE
            for offset, index, addend, kind in file.relocations_in(header):
                at = bisect.bisect_right(offsets, offset) - 1
                addend += file.encoding.bias_in_code(kind) if is_code else 0
                target, within = self._target(each, each.symbols[index], addend)
                if not index or within and target is atoms[at] and not is_code:
                    continue
                if isinstance(target, Atom) and target.is_code:
                    if within:
                        target.has_jump_table |= not is_code or file.machine == relocations.ARM
                        continue
                    within_atom = offset - offsets[at]
                    before = atoms[at].before_link[max(within_atom - 2, 0) : within_atom]
                    if not (is_code and file.encoding.is_branch(kind, before)):
                        atoms[at].takes.add(target)
                atoms[at].sites[atoms[at].address + offset - offsets[at]] = target

    def _target(self, each: _Object, symbol: Symbol, addend: int) -> tuple[Atom | str, bool]:
        """What a relocation refers to, and whether to a place after its start."""
        if symbol.binding:
            name = symbol.name
            # GNU's linkers leave alone a reference from the file that has the definition.
            if name in self.wrapped and (self.inputs.link.is_lld or not symbol.section):
                name = f"__wrap_{name}"
            elif name.removeprefix("__real_") in self.wrapped:
                name = name.removeprefix("__real_")
            if (definition := self._by_symbol.get((name, True))) is None:
                self.externals.add(name)
            return definition or name, False
        offset = symbol.value + (addend if symbol.type == elf_file.SECTION else 0)
        if symbol.section in each.atoms:
            offsets, atoms = each.atoms[symbol.section]
            at = max(bisect.bisect_right(offsets, offset) - 1, 0)
            is_label = symbol.name[:2] == ".L" and not symbol.name.endswith("$local")
            return atoms[at], offset - offsets[at] > 1 or is_label and atoms[at].is_code
        for folded in each.defined.get(symbol.section, ()):
            if definition := self._by_symbol.get((folded.name, bool(folded.binding))):
                return definition, offset != folded.value
        return ".rodata", False

    @functools.cached_property
    def definitions(self) -> dict[str, list[tuple[link_inputs.Input, str, Symbol]]]:
        """By base name, each that the native inputs have, linked or not, with its section."""
        by_name = collections.defaultdict(list)
        for origin in (*self.inputs.loaded, *self.inputs.lto):
            if origin.content.startswith(b"\x7fELF") and not origin.is_bitcode:
                each = self._object(origin)
                for index, symbols in each.defined.items():
                    section = each.file.name(each.file.headers[index])
                    for symbol in symbols:
                        by_name[base_name(symbol.name)].append((origin, section, symbol))
        return dict(by_name)


def wrapped_symbols(command: list[str]) -> set[str]:
    """Those that a linker's command gives to --wrap."""
    joined = "\0".join(command)
    return set(re.findall(r"\0--?wrap[=\0]([^\0]+)", joined))
