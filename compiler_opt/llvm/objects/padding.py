"""The fill with which a linker script rounds code up to a page, and which would hide a saving."""

from __future__ import annotations

import bisect

from compiler_opt.base import files
from compiler_opt.llvm.objects import elf_file

_LEAST_PAGE = 1024
_PATTERN = 4  # A linker's fill repeats so many bytes.


def of(path: str) -> int:
    """The bytes of fill that end at a page's edge in a firmware's text, and are no symbol's."""
    file = elf_file.ElfFile(files.read_bytes(path))
    if any(file.name(header) == ".dynamic" for header in file.headers):
        return 0
    symbols = [symbol for symbol in file.symbols(elf_file.SYMTAB) if symbol.size]
    total = 0
    for number, header in enumerate(file.headers):
        if header.is_text and header.type == elf_file.PROGBITS and symbols:
            own = (s for s in symbols if s.section == number)
            spans = sorted((s.value - header.address, s.size) for s in own)
            total += _in_section(file.content(header), header.address, spans)
    return total


def _in_section(content: bytes, address: int, spans: list[tuple[int, int]]) -> int:
    total, last_edge = 0, 0
    for edge in range(-address % _LEAST_PAGE or _LEAST_PAGE, len(content) + 1, _LEAST_PAGE):
        before = bisect.bisect_left(spans, (edge, 0))
        floor, start = max(last_edge, sum(spans[before - 1]) if before else 0), edge - _PATTERN
        while start > floor and content[start - 1] == content[start - 1 + _PATTERN]:
            start -= 1
        total += edge - start if floor <= start < edge - _PATTERN else 0
        last_edge = edge
    return total
