"""A linked ELF binary: its sections, symbols, functions and variables."""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Iterator

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.binary.atoms import Atom, CannotSeeError, base_name
from compiler_opt.binary.link_atoms import LinkAtoms
from compiler_opt.builds import link_inputs
from compiler_opt.llvm import link_map, objects
from compiler_opt.llvm.objects import archive, elf_file
from compiler_opt.llvm.objects.elf_file import ElfFile, Header, Symbol

_NO_INPUT = link_inputs.Input("", archive.Member("", ""), "")
_OBJECT_FILE = 1


class Image:
    """A binary, cut into `atoms`.

    With the record of its link, they are what the inputs put there. Each then has its origin and
    its references, and one with no symbol is the start of an input section. Only such an
    image has `inputs`, `link`, `wrapped`, `externals` and `definitions`.

    Without it, they cover each loaded section exactly, and those with no symbol lie between the
    others. `references.py` then finds what they refer to.
    """

    def __init__(self, path: str, inputs: link_inputs.LinkInputs | None = None) -> None:
        objects.sections(path)  # Refuses all but ELF.
        self.path = inputs.link.output if inputs else path
        self.file = file = ElfFile(files.read_bytes(path))
        if file.kind == _OBJECT_FILE:
            raise errors.ObjectError(f"{path} is an object file. Give what the linker made of it.")
        if not file.headers:
            raise errors.ObjectError(f"{path} has no section table. Give the linker's own output.")
        table, self.dynamic = file.symbols(elf_file.SYMTAB), file.symbols(elf_file.DYNSYM)
        self.is_stripped = not table
        self.symbols = [symbol for symbol in table or self.dynamic if symbol.section > 0]
        self.exports = {s.name: s for s in self.dynamic if s.section and s.binding}
        self.outputs: dict[str, Header] = {}
        self.symbols_in: dict[str, list[Symbol]] = {}  # By output section.
        by_number = collections.defaultdict(list)
        for symbol in self.symbols:
            by_number[symbol.section].append(symbol)
        for number, header in enumerate(file.headers):
            if header.flags & elf_file.ALLOC:
                name = file.name(header)
                name = f"{name}#{number}" if name in self.outputs else name
                self.outputs[name], self.symbols_in[name] = header, by_number[number]
        self.has_link, self.script = bool(inputs), inputs.script if inputs else None
        if inputs:
            self._record = LinkAtoms(inputs, file, self.outputs, self.symbols)
            self.inputs, self.link, self.atoms = inputs, inputs.link, self._record.atoms
            self.wrapped, self.externals = self._record.wrapped, self._record.externals
            named = self.script.outputs if self.script else self.outputs
            for atom in self.atoms:
                is_unnamed = (
                    atom.source.output == atom.source.name and atom.source.name not in named
                )
                atom.is_orphan = is_unnamed and not atom.has_own_section
        else:
            self.atoms = [atom for name in self.outputs for atom in self._cut_at_symbols(name)]
        self.named: dict[str, list[Atom]] = {}
        for atom in self.atoms:
            for name in atom.names:
                self.named.setdefault(name, []).append(atom)

    @classmethod
    def of_link(cls, inputs: link_inputs.LinkInputs) -> Image:
        """Raises CannotSeeError."""
        if not objects.is_elf(path := inputs.link.file("binary")):
            raise CannotSeeError("the linker's output is not ELF")
        with objects.parsing(inputs.link.output):
            return cls(path, inputs)

    @property
    def definitions(self) -> dict[str, list[tuple[link_inputs.Input, str, Symbol]]]:
        return self._record.definitions

    @functools.cached_property
    def _layers(self) -> list[tuple[list[int], list[str]]]:
        """The starts and names of sections that share no address. Overlays need more layers."""
        layers: list[tuple[list[int], list[str]]] = [([], [])]
        for name, header in sorted(self.outputs.items(), key=lambda item: -item[1].size):
            for starts, names in layers if header.takes_addresses else ():
                place = bisect.bisect_left(starts, header.address + header.size)
                if (
                    not place
                    or starts[place - 1] + self.outputs[names[place - 1]].size <= header.address
                ):
                    starts.insert(place, header.address)
                    names.insert(place, name)
                    break
            layers += [([], [])] if layers[-1][0] else []
        return layers[:-1]

    def outputs_at(self, address: int, user: Atom | None = None) -> list[str]:
        """The sections at an address, the largest first. Code in an overlay sees only its own."""
        found = []
        for starts, names in self._layers:
            place = bisect.bisect_right(starts, address) - 1
            if place >= 0 and address < starts[place] + self.outputs[names[place]].size:
                found.append(names[place])
        return [user.source.output] if user and user.source.output in found else found

    @functools.cached_property
    def _covers(self) -> dict[str, tuple[list[int], list[Atom]]]:
        """Each section's atoms and their addresses, with fillers for what the linker added."""
        by_output: dict[str, list[Atom]] = {name: [] for name in self.outputs}
        for atom in sorted(self.atoms, key=lambda atom: atom.address):
            by_output[atom.source.output].append(atom)
        for name, atoms in by_output.items():
            header = self.outputs[name]
            ends = [header.address, *(atom.address + atom.size for atom in atoms)]
            starts = [*(atom.address for atom in atoms), header.address + header.size]
            atoms += (
                self._atom(name, "", a, b, False)
                for a, b in zip(ends, starts, strict=True)
                if a < b
            )
            atoms.sort(key=lambda atom: (atom.address, atom.size))
        return {name: ([a.address for a in atoms], atoms) for name, atoms in by_output.items()}

    def holders(self, address: int, user: Atom | None = None) -> list[Atom]:
        """What lies at an address, in each of `outputs_at`. It may be a filler, not in `atoms`."""
        covers = (self._covers[name] for name in self.outputs_at(address, user))
        return [atoms[bisect.bisect_right(starts, address) - 1] for starts, atoms in covers]

    def at(self, address: int) -> Atom | None:
        return next(iter(self.holders(address)), None)

    def content(self, atom: Atom, address: int, size: int) -> bytes:
        """Some bytes of the section that an atom is in."""
        header = self.outputs[atom.source.output]
        offset = header.offset + address - header.address
        return self.file.content(header._replace(offset=offset, size=size))

    @functools.cached_property
    def entry(self) -> Atom | None:
        code = {atom.address: atom for atom in reversed(self.atoms) if atom.is_code}
        return code.get(self.file.entry) or code.get(self.file.entry & ~1)  # Thumb's is odd.

    @functools.cached_property
    def is_hosted(self) -> bool:
        """Whether an operating system loads it, and gives it a stack of some size."""
        is_dynamic = ".dynamic" in self.outputs and not (self.script and self.script.is_whole)
        return is_dynamic or ".interp" in self.outputs or "__libc_start_main" in self.named

    def in_order(self, *outputs: str) -> Iterator[Atom]:
        """The atoms of some output sections."""
        return (atom for name in outputs for atom in self.atoms if atom.source.output == name)

    def _atom(self, output: str, name: str, start: int, end: int, is_code: bool) -> Atom:
        header = self.outputs[output]
        source = link_map.InputSection("", output, header.address, header.size, output, "")
        atom = Atom(name, _NO_INPUT, source, start, end - start, is_code)
        atom.is_zeroed = header.type == elf_file.NOBITS
        atom.is_writable = bool(header.flags & elf_file.WRITE)
        return atom

    def _cut_at_symbols(self, output: str) -> Iterator[Atom]:
        header, symbols = self.outputs[output], [*filter(_names_something, self.symbols_in[output])]
        start, end = header.address, header.address + header.size
        has_code = bool(header.flags & elf_file.EXECUTE)
        if header.flags & elf_file.THREAD_LOCAL:
            base = min(h.address for h in self.file.headers if h.flags & elf_file.THREAD_LOCAL)
            symbols = [symbol._replace(value=symbol.value + base) for symbol in symbols]
        groups = collections.defaultdict(list)
        for symbol in symbols:
            if start <= symbol.value < end and (symbol.size or has_code):
                groups[symbol.value].append(symbol)

        atom = functools.partial(self._atom, output)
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
            # Assembly may give a size that runs into the next function, as newlib's strcmp does.
            inner = addresses[
                bisect.bisect(addresses, address) : bisect.bisect_left(addresses, start)
            ]
            start = next(
                (at for at in inner if at + max(s.size for s in groups[at]) > start), start
            )
            made = atom(best.name, address, start, has_code and best.type != elf_file.OBJECT)
            made.names = {base_name(symbol.name) for symbol in groups[address]}
            yield made
        if start < end:
            yield atom("", start, end, False)


def _names_something(symbol: Symbol) -> bool:
    if symbol.type in (elf_file.SECTION, elf_file.FILE) or symbol.name.startswith(("$", ".L")):
        return False
    return bool(symbol.name and (symbol.type or symbol.binding or symbol.size))
