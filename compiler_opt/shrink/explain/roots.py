"""The parts that a binary holds though nothing refers to them, and the reason for each."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator

from compiler_opt.binary.code import Code
from compiler_opt.binary.image import Image
from compiler_opt.shrink.explain.parts import Part

UNUSED = (
    "nothing that runs is seen to refer to it, so KEEP, `used`, or a section that it shares holds "
    "it. Build with -ffunction-sections -fdata-sections and -Wl,--gc-sections to drop the rest"
)
_RUN_AT_START = re.compile(r"\.((pre)?init|fini)(_array)?(\.\d+)?|\.[cd]tors")
_VECTORS = re.compile(r"\.(\w+_)?(vectors?(_table)?|intvecs?|vectab)", re.I)
_VECTORS_ALIGNMENT = 128


def find(image: Image, code: Code, parts: Iterable[Part]) -> Iterator[tuple[Part, str]]:
    entry = image.file.entry & ~1 if code.is_arm else image.file.entry
    for part in parts:
        if _is_table_of_vectors(image, code, part):
            yield part, "it is the table of vectors, which the processor reads"
        elif 0 <= entry - part.address < part.size and code.is_executable(part.atom):
            yield part, "it is the entry"
        elif not image.exports.keys().isdisjoint(part.atom.names):
            yield part, "it is exported"
        elif not part.piece.member and reason(part) != UNUSED:  # A library's comes with its member.
            yield part, reason(part)


def reason(part: Part) -> str:
    """For a part that nothing holds."""
    runs = any(map(_RUN_AT_START.fullmatch, _sections(part)))
    return "it runs when the program starts or ends" if runs else UNUSED


def _sections(part: Part) -> list[str]:
    return [part.atom.source.output, *([part.piece.row.name] if part.piece.row else [])]


def _is_table_of_vectors(image: Image, code: Code, part: Part) -> bool:
    """A Cortex-M's is known by its first two words: the stack's top, and the handler of a reset."""
    if image.is_hosted or part.atom.is_zeroed:
        return False
    if any(map(_VECTORS.fullmatch, _sections(part))):
        return True
    is_first = part.address == image.outputs[part.atom.source.output].address
    if not code.is_arm or part.size < 8 or part.address % _VECTORS_ALIGNMENT and not is_first:
        return False
    stack, reset = struct.unpack("<II", image.content(part.atom, part.address, 8))
    handler = code.function_pointed_at(reset, part.atom)
    is_stack = stack and not stack % 4 and not any(map(code.is_executable, image.holders(stack)))
    return bool(handler and (is_stack and is_first or handler is image.entry))
