"""A firmware as it is flashed: its sections by load address, with the gaps between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from compiler_opt.base import files
from compiler_opt.llvm.objects import elf_file

_OTHER_MEMORY = 1 << 22  # A section further than this from the one before is not in its image.


class Stored(NamedTuple):
    """The section `aligned` has the widest `gap` before it, and lies at `offset` in the image."""

    content: int
    span: int
    gap: int = 0
    aligned: str = ""
    offset: int = 0

    def step(self, alignments: Iterable[int]) -> int:
        """Which of a script's alignments made the gap. If none did, it is a power of two."""
        fitting = (each for each in alignments if each > self.gap and not self.offset % each)
        largest = self.offset & -self.offset
        return max(fitting, default=max(min(largest, self.offset // 2), self.gap + 1))


def of(path: str) -> Stored:
    """For an ELF binary."""
    file = elf_file.ElfFile(files.read_bytes(path))
    sections = sorted(
        (file.load_address(header), header.size, file.name(header))
        for header in file.headers
        if header.flags & elf_file.ALLOC and header.type != elf_file.NOBITS and header.size
    )
    content = sum(size for _, size, _ in sections)
    gaps = [
        (address - start - size, name, address - sections[0][0])
        for (start, size, _), (address, _, name) in itertools.pairwise(sections)
        if 0 < address - start - size < _OTHER_MEMORY
    ]
    return Stored(content, content + sum(gap for gap, _, _ in gaps), *max(gaps, default=(0, "", 0)))
