"""A binary's bytes as a processor sees them: instructions, constants, and what loaders fill in."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from compiler_opt.binary.atoms import Atom, CannotSeeError
from compiler_opt.binary.image import Image
from compiler_opt.binary.machines import arm, riscv, x86
from compiler_opt.binary.machines.machine import PADDING, Effect, Flow, Machine, Text
from compiler_opt.llvm.objects import elf_file, relocations

_MAPPING = re.compile(r"\$([adtx])(\..*|rv.*)?")
_ARM_FILL = re.compile(rb"\xd4{2,}")  # lld puts it between functions, and it decodes.
_FIXED = 2  # A file's type, unless it can be loaded anywhere.
_IFUNC = 10  # The type of a symbol whose value is the function that chooses its value.
_LISTINGS_KEPT = 2048
_RUNS_ON = (Flow.NEXT, Flow.BRANCH, Flow.UNKNOWN)


class Row(NamedTuple):
    """An instruction. `pc` is what it reads as the program counter."""

    address: int
    end: int
    pc: int
    effect: Effect
    mnemonic: str
    operands: str

    def __str__(self) -> str:
        return f"`{f'{self.mnemonic} {self.operands}'.strip()}` at {self.address:#x}"


class Listing:
    """An atom's instructions by address, with those at which control may arrive from elsewhere."""

    def __init__(self, rows: list[Row], may_be_fill: Set[int]) -> None:
        self.rows = {row.address: row for row in rows}
        self.labels = {row.effect.target for row in rows if isinstance(row.effect.target, int)}
        # What follows a jump or a call may be a case of a switch, or handle an exception.
        self.blocks: set[int] = set()
        runs_on_to = None
        for row in rows:
            effect = row.effect
            is_fill = row.address in may_be_fill and row.end - 1 in may_be_fill
            if is_fill and row.address != runs_on_to and row.address not in self.labels:
                self.rows[row.address] = row._replace(effect=(effect := PADDING))
            if effect.is_padding:
                runs_on_to = row.end if runs_on_to == row.address else None
                continue
            if runs_on_to != row.address:
                self.blocks.add(row.address)
            runs_on_to = row.end if effect.flow in _RUNS_ON or effect.condition else None
        jumps = (row.effect for row in rows if row.effect.flow in (Flow.JUMP, Flow.CALL))
        may_switch = any(not isinstance(each.target, int) for each in jumps)
        self.stops = (
            self.labels | self.blocks if may_switch else self.labels
        )  # Ways may meet there.


class Code:
    """Raises CannotSeeError for a machine whose code cannot be read."""

    def __init__(self, image: Image) -> None:
        self.image, self.machine = image, _machine(image.file)
        self.is_fixed, self.is_arm = image.file.kind == _FIXED, isinstance(self.machine, arm.Arm)
        self._contents = {name: image.file.content(h) for name, h in image.outputs.items()}
        self._marks = {name: self._marks_in(name) for name in image.outputs}
        if self.is_arm and not any(self._marks.values()):
            raise CannotSeeError("it has no mapping symbols to tell its code from its constants")
        named = (s for s in image.symbols if s.name[:1] not in "$." and s.type <= elf_file.FUNCTION)
        self.symbols_at = {s.value: s for s in sorted(named, key=lambda symbol: symbol.type)}
        # What the loader puts at each address: another, a library's symbol, or an ifunc's choice.
        self.slots: dict[int, int | str | None] = dict(self._relocated())
        self.listing = functools.lru_cache(_LISTINGS_KEPT)(self._listing)

    def _marks_in(self, output: str) -> list[tuple[int, str]]:
        """Where code or data starts. Of two marks at one address, that of code holds."""
        marks: dict[int, str] = {}
        for symbol in self.image.symbols_in[output]:
            if mapping := _MAPPING.fullmatch(symbol.name):
                if mapping[1] != "d" or symbol.value not in marks:
                    marks[symbol.value] = mapping[1]
            elif symbol.type == elf_file.FUNCTION and not self.is_arm:
                marks[symbol.value] = "x"
        # LLVM gives a section with only data no mark, and a table of vectors comes first.
        functions = (s.value for s in self.image.symbols_in[output] if s.type == elf_file.FUNCTION)
        if self.is_arm and marks and min(marks) <= min(functions, default=-1):
            marks.setdefault(self.image.outputs[output].address, "d")
        return sorted(marks.items())

    def _relocated(self) -> Iterator[tuple[int, int | str | None]]:
        file = self.image.file
        for header in self.image.outputs.values():
            rows = file.encoding.for_loader(header.type, file.content(header))
            for address, number, addend, kind in rows:
                if number:
                    symbol = self.image.dynamic[number]
                    value = None if symbol.type == _IFUNC else symbol.value + (addend or 0)
                    yield address, value if symbol.section else symbol.name
                elif file.encoding.is_chosen_at_load(kind):
                    yield address, None
                elif addend is not None:
                    yield address, addend

    def content(self, atom: Atom) -> bytes:
        offset = atom.address - self.image.outputs[atom.source.output].address
        return self._contents[atom.source.output][offset : offset + atom.size]

    def mode(self, output: str, address: int) -> str:
        """The letter of the mapping symbol that is in force. "d" is data."""
        marks = self._marks[output]
        place = bisect.bisect_right(marks, (address, "z"))
        return marks[place - 1][1] if place else "x"

    def is_executable(self, atom: Atom) -> bool:
        return atom.is_code or bool(self.image.outputs[atom.source.output].flags & elf_file.EXECUTE)

    def is_slot(self, address: int) -> bool:
        """Whether it lies in the linker's table of addresses."""
        return any(name.startswith(".got") for name in self.image.outputs_at(address))

    def pointer_to(self, atom: Atom, address: int) -> int:
        """One to Thumb code is odd."""
        return address + (self.is_arm and self.mode(atom.source.output, address) != "a")

    def function_pointed_at(self, pointer: int, user: Atom) -> Atom | None:
        holders = (atom for atom in self.image.holders(pointer, user) if atom.is_code)
        return next((a for a in holders if self.pointer_to(a, a.address) == pointer), None)

    def spans(self, atom: Atom) -> Iterator[tuple[int, int, str]]:
        """The offsets between which an atom has each mode."""
        marks, start = self._marks[atom.source.output], 0
        mode = self.mode(atom.source.output, atom.address)
        first = bisect.bisect_right(marks, (atom.address, "z"))
        for address, following in marks[first : bisect.bisect(marks, (atom.address + atom.size,))]:
            yield start, address - atom.address, mode
            start, mode = address - atom.address, following
        yield start, atom.size, mode

    def instructions(self, atom: Atom) -> Iterator[Text]:
        return (text for text, _ in self._decoded(atom))

    def _decoded(self, atom: Atom) -> Iterator[tuple[Text, str]]:
        content = self.content(atom)
        for start, end, mode in self.spans(atom):
            if mode != "d":
                for text in self.machine.decode(content[start:end], atom.address + start, mode):
                    yield text, mode

    def _listing(self, atom: Atom) -> Listing:
        rows = [self._row(text, mode) for text, mode in self._decoded(atom)]
        fills = _ARM_FILL.finditer(self.content(atom) if self.machine.link else b"")
        return Listing(rows, {atom.address + at for fill in fills for at in range(*fill.span())})

    def row_at(self, atom: Atom, address: int) -> Row | None:
        """For a jump into the middle of an instruction, as past a prefix."""
        if (mode := self.mode(atom.source.output, address)) == "d":
            return None
        content = self.content(atom)[address - atom.address :][:16]
        return next((self._row(t, mode) for t in self.machine.decode(content, address, mode)), None)

    def _row(self, text: Text, mode: str) -> Row:
        address, size, mnemonic, operands = text
        effect = self.machine.effect(mnemonic, operands)
        if self.machine.has_relative_branches and isinstance(effect.target, int):
            effect = effect._replace(target=address + effect.target & self.machine.mask)
        pc = address + self.machine.pc_ahead.get(mode, size)
        return Row(address, address + size, pc, effect, mnemonic, operands)

    def read(self, address: int, width: int, user: Atom, *, may_vary: bool) -> int | str | None:
        """What `user` loads from an address, which is signed if `width` is negative.

        Unless `may_vary`, that is None for what the program can change.
        """
        outputs = self.image.outputs_at(address, user)
        if len(outputs) != 1 or not width:
            return None
        name, header = outputs[0], self.image.outputs[outputs[0]]
        is_constant = not header.flags & elf_file.WRITE or name.startswith(".got")
        if not (may_vary or is_constant or 0 <= address - user.address < user.size):
            return None
        if address in self.slots:
            return self.slots[address]
        offset = address - header.address
        if header.type == elf_file.NOBITS or offset + abs(width) > header.size:
            return None
        content = self._contents[name][offset : offset + abs(width)]
        return int.from_bytes(content, "little", signed=width < 0) & self.machine.mask


def _machine(file: elf_file.ElfFile) -> Machine:
    match file.machine if file.order == "<" else None:
        case relocations.I386 | relocations.X86_64:
            return x86.X86(4 if file.machine == relocations.I386 else 8)
        case relocations.ARM:
            return arm.Arm(4)
        case relocations.AARCH64:
            return arm.AArch64(8)
        case relocations.RISCV:
            attributes = (h for h in file.headers if file.name(h) == ".riscv.attributes")
            return riscv.RiscV(8 if file.wide else 4, b"".join(map(file.content, attributes)))
    raise CannotSeeError(
        "frames can be read only for x86, and for little-endian Arm, AArch64 and RISC-V"
    )
