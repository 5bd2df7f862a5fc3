"""Decodes ELF's three kinds of relocation table, so that each relocation has its addend."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from compiler_opt.llvm.objects import leb128

RELA, REL, CREL = 4, 9, 0x40000014
SECTION_TYPES = (RELA, REL, CREL)
I386, MIPS, ARM, X86_64, AARCH64, RISCV = 3, 8, 40, 62, 183, 243
ARM_PREL31, _X86_64_PC32 = 42, 2
_ANDROID_REL, _ANDROID_RELA = 0x60000001, 0x60000002
_IRELATIVE = {I386: 42, ARM: 160, X86_64: 37, AARCH64: 1032, RISCV: 58}

# Where the addend is in the place to patch: by machine and type, (bits, how far to shift them).
# These are the types that an assembler may give a section's symbol, where the addend alone tells
# the target. Arm's branches and moves always name the target's own symbol.
_IN_PLACE = {
    I386: dict.fromkeys((1, 2, 4, 9), (32, 0)),  # 32, PC32, PLT32, GOTOFF
    ARM: {**dict.fromkeys((2, 3, 38, 41), (32, 0)), ARM_PREL31: (31, 0)},  # ABS32, REL32, TARGETn
    MIPS: {
        **dict.fromkeys((2, 12, 248), (32, 0)),  # 32, GPREL32, PC32
        **dict.fromkeys((5, 9), (16, 16)),  # HI16, GOT16
        **dict.fromkeys((6, 7), (16, 0)),  # LO16, GPREL16
        4: (26, 2),
    },
}
_MIPS_HIGH, _MIPS_LOW = (5, 9), 6
_X86_RELATIVE = (2, 4)  # PC32 and PLT32, in both widths.
_BRANCHES = {
    I386: _X86_RELATIVE,
    X86_64: (4,),
    ARM: (1, 10, 28, 29, 30, 51, 102, 103),
    AARCH64: (279, 280, 282, 283),
    RISCV: (16, 17, 18, 19, 44, 45),
}

# (offset, symbol index, addend, type). Not a named tuple, which takes four times as long to make.
Relocation = tuple[int, int, int, int]


class Encoding(NamedTuple):
    """What an object's header says about the form of its relocations."""

    machine: int
    wide: bool
    order: str  # As struct writes it.

    def decode(self, section_type: int, table: bytes, patched: bytes) -> list[Relocation]:
        """Reads a table, given the content of the section that it applies to."""
        if section_type == CREL:
            decoded, has_addends = list(self._compact(table)), bool(table[0] & 4)
        else:
            has_addends = section_type == RELA
            decoded = list(self.fixed(table, has_addends))
        return decoded if has_addends else self._with_addends_in_place(decoded, patched)

    def bias_in_code(self, kind: int) -> int:
        """How far an instruction's addend falls short of its target."""
        # x86 counts from the end of the instruction, which the 4 bytes to patch usually are.
        return 4 if self.machine in (I386, X86_64) and kind in _X86_RELATIVE else 0

    def is_branch(self, kind: int, before: bytes) -> bool:
        """Whether a relocation, after some bytes of code, is a call's or a jump's."""
        if self.machine == X86_64 and kind == _X86_64_PC32:  # GNU's assembler has it for either.
            return before[-1:] in (b"\xe8", b"\xe9") or b"\x0f\x80" <= before[-2:] <= b"\x0f\x8f"
        return kind in _BRANCHES.get(self.machine, ())

    def is_chosen_at_load(self, kind: int) -> bool:
        """Whether a relocation's value is what an ifunc's resolver returns."""
        return kind == _IRELATIVE.get(self.machine)

    def for_loader(self, section_type: int, table: bytes) -> list[tuple[int, int, int | None, int]]:
        """The relocations of a loaded section, if it has any. An addend in place is None."""
        has_addends = section_type in (RELA, _ANDROID_RELA)
        if section_type in (_ANDROID_REL, _ANDROID_RELA):
            rows = self._packed(table)
        else:
            rows = self.fixed(table if section_type in (RELA, REL) else b"", has_addends)
        return [(at, symbol, add if has_addends else None, kind) for at, symbol, add, kind in rows]

    def _packed(self, table: bytes) -> Iterator[Relocation]:
        """Android's: groups that say which of their fields they share, and then the differences."""
        numbers, shift = leb128.read_all(table[4:], signed=True), 32 if self.wide else 8
        left, offset, addend = next(numbers, 0), next(numbers, 0), 0
        while 0 < (count := next(numbers, 0)) <= left < 2**24:
            left, flags = left - count, next(numbers, 0)
            step = next(numbers, 0) if flags & 2 else None
            shared = next(numbers, 0) if flags & 1 else None
            addend = addend + (next(numbers, 0) if flags & 4 else 0) if flags & 8 else 0
            for _ in range(count):
                offset += next(numbers, 0) if step is None else step
                info = next(numbers, 0) if shared is None else shared
                addend += next(numbers, 0) if flags & 12 == 8 else 0
                yield offset, info >> shift, addend, info & (1 << shift) - 1

    def fixed(self, table: bytes, has_addends: bool) -> Iterator[Relocation]:
        """A table of REL or RELA, less any addends that are in place."""
        addend_field = ("q" if self.wide else "i") if has_addends else ""
        if self.wide and self.machine == MIPS:
            # The symbol comes first in either byte order, and the first of three types last.
            rows = struct.iter_unpack(f"{self.order}QI3xB{addend_field}", table)
            for offset, symbol, kind, *addend in rows:
                yield offset, symbol, sum(addend), kind
            return
        fields, shift = ("QQ", 32) if self.wide else ("II", 8)
        for offset, info, *addend in struct.iter_unpack(self.order + fields + addend_field, table):
            yield offset, info >> shift, sum(addend), info & (1 << shift) - 1

    def _compact(self, table: bytes) -> Iterator[Relocation]:
        """Each entry holds the differences from the one before, and flags that say which."""
        header, position = leb128.read(table, 0)
        flag_bits, scale, width = 3 if header & 4 else 2, header & 3, 64 if self.wide else 32
        offset, fields = 0, [0, 0, 0]
        for _ in range(header >> 3):
            first, position = leb128.read(table, position)
            offset += first >> flag_bits
            for index in range(flag_bits):
                if first >> index & 1:
                    difference, position = leb128.read(table, position, signed=True)
                    fields[index] += difference
            symbol, kind, addend = fields
            yield (offset << scale) % (1 << width), symbol % 2**32, _signed(addend, width), kind

    def _with_addends_in_place(self, decoded: list[Relocation], patched: bytes) -> list[Relocation]:
        forms, word = _IN_PLACE.get(self.machine, {}), struct.Struct(self.order + "I")
        complete: list[Relocation] = []
        low_halves: dict[int, int] = {}
        # Backwards, because MIPS splits an addend in two and lists the low half later.
        for offset, symbol, addend, kind in reversed(decoded):
            if kind in forms:
                bits, shift = forms[kind]
                addend = _signed(word.unpack_from(patched, offset)[0], bits) << shift
                if self.machine == MIPS and kind == _MIPS_LOW:
                    low_halves[symbol] = addend
                elif self.machine == MIPS and kind in _MIPS_HIGH:
                    addend += low_halves.get(symbol, 0)
            complete.append((offset, symbol, addend, kind))
        return complete[::-1]


def _signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
