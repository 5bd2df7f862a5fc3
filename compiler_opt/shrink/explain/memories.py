"""Whether each of a binary's sections takes flash, RAM, both or neither.

A section's flags mislead in firmware: one writable input makes all of `.text` writable, and an
EEPROM looks like RAM. So a section goes by the memory that it lies in, and a memory by what it
holds.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from compiler_opt.base import views
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.explain import regions

_NEITHER = re.compile(
    r"\.?(ee(prom|mem)|[lhe]?fuses?|lock(bits)?|(user_)?signatures?|otp)\d*", re.I
)
_VARIABLES = re.compile(r"\.(s?data|s?bss|noinit)")
_LARGEST_GAP = 4096  # Without regions, sections that lie further apart are in different memories.


class Memories:
    """With no regions, the sections that follow each other are taken for one memory."""

    def __init__(self, image: Image, known: Sequence[views.Region]) -> None:
        self._image, self._has_regions = image, bool(known)
        self._regions = known or _runs(image)
        self._ram, self._stores = set[str](), set[str]()
        for name, header in image.outputs.items():
            stored_at = image.file.load_address(header)
            if header.size and (stored_at != header.address or _VARIABLES.fullmatch(name)):
                self._ram.add(self._memory(header.address))
            if stored_at != header.address or header.is_text and header.type != elf_file.NOBITS:
                self._stores.add(self._memory(stored_at))
        self._takes = {name: self._kinds(name, header) for name, header in image.outputs.items()}

    def taken(self, atom: Atom, size: int) -> tuple[int, int]:
        """The flash and the RAM that some bytes of an atom take."""
        is_in_flash, is_in_ram = self._takes[atom.source.output]
        # Overlays take the same RAM in turn, so it counts for the largest.
        is_in_ram = is_in_ram and atom.source.output not in self._image.outputs_at(atom.address)[1:]
        return size * is_in_flash, size * is_in_ram

    def _memory(self, address: int) -> str:
        return region.name if (region := regions.holding(self._regions, address)) else ""

    def _kinds(self, name: str, header: elf_file.Header) -> tuple[bool, bool]:
        is_stored, is_writable = header.type != elf_file.NOBITS, bool(header.flags & elf_file.WRITE)
        memory = self._memory(header.address)
        if self._image.is_hosted or not memory:
            return is_stored, is_writable or not is_stored
        if self._image.file.load_address(header) != header.address:
            return is_stored, True
        if _NEITHER.fullmatch(name) or _NEITHER.fullmatch(memory):
            return False, False
        if memory in self._ram:
            return is_stored, self._has_regions or is_writable or not is_stored
        if re.search("flash|rom", memory, re.I) or memory in self._stores and is_stored:
            return is_stored, bool(re.search("ram|tcm", memory, re.I))
        return is_stored, is_writable or not is_stored


def _runs(image: Image) -> list[views.Region]:
    runs: list[views.Region] = []
    for start, size in sorted(regions.extents(image)):
        if not runs or start > runs[-1].origin + runs[-1].size + _LARGEST_GAP:
            runs.append(views.Region(str(len(runs)), start, 0))
        runs[-1].size = max(runs[-1].size, start + size - runs[-1].origin)
    return runs
