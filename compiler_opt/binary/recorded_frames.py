"""What the compiler recorded of each frame, in unwind data and in `.stack_sizes`.

No record covers assembly or says how deep each call is, so these only check a reading of the code.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from compiler_opt.binary import unwind
from compiler_opt.llvm.objects import elf_file, leb128, relocations

_COMPRESSED = 0x800
# The operands of DWARF's instructions: a count of bytes, a (n)umber, a (b)lock, or the (o)ffset
# from the stack pointer to the top of the frame. One that is not here ends the reading.
_OPERANDS = {0: "", 2: "1", 3: "2", 4: "4", 5: "nn", 6: "n", 7: "n", 8: "n", 9: "nn", 10: ""}
_OPERANDS |= {11: "", 12: "no", 13: "n", 14: "o", 15: "b", 16: "nb", 17: "nn", 0x2D: "", 0x2E: "n"}


class RecordedFrames:
    """Lower bounds, since unwind data says nothing once a frame pointer is set."""

    def __init__(self, file: elf_file.ElfFile, pushed_by_call: int) -> None:
        self._word = "<Q" if file.wide else "<I"
        self._mask = ~1 if file.machine == relocations.ARM else -1
        self._frames: dict[tuple[int, int | None], int] = {}
        for header in file.headers:
            name = "" if header.flags & _COMPRESSED else file.name(header)
            if name == ".stack_sizes":
                rows = self._stack_sizes(file.content(header))
            elif name in (".eh_frame", ".debug_frame") and header.type != elf_file.NOBITS:
                rows = (
                    (record.address, record.size, _deepest(record.program) - pushed_by_call)
                    for record in unwind.records(file, header)
                )
            else:
                continue
            for address, size, frame in rows:
                # Overlays share addresses. The records of discarded functions have the address 0.
                key = address & self._mask, size
                self._frames[key] = min(self._frames.get(key, frame), frame) if address else 0

    def of(self, address: int, size: int) -> int:
        return max(self._frames.get((address, size), 0), self._frames.get((address, None), 0))

    def _stack_sizes(self, data: bytes) -> Iterator[tuple[int, int | None, int]]:
        at = 0
        while at < len(data):
            (address,) = struct.unpack_from(self._word, data, at)
            frame, at = leb128.read(data, at + struct.calcsize(self._word))
            yield address, None, frame


def _deepest(program: bytes) -> int:
    deepest = at = 0
    while at < len(program):
        opcode, at = program[at], at + 1
        operands = {1: "", 2: "n", 3: ""}[opcode >> 6] if opcode >> 6 else _OPERANDS.get(opcode)
        if operands is None:
            break
        for kind in operands:
            value, at = (0, at + int(kind)) if kind.isdigit() else leb128.read(program, at)
            at += value if kind == "b" else 0
            deepest = max(deepest, value) if kind == "o" else deepest
    return deepest
