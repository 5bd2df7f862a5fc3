"""The entries that a function or a variable has in the tables for unwinding and for the loader.

No code refers to these, and yet each goes when its owner does.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from compiler_opt.binary import unwind
from compiler_opt.binary.callees import Callees
from compiler_opt.binary.image import Image
from compiler_opt.llvm.objects import elf_file, relocations

_ARM_INDEX, _CANNOT_UNWIND, _COMPACT = 0x70000001, 1, 1 << 31
_INDEX_HEAD, _INDEX_ENTRY = 12, 8  # Of `.eh_frame_hdr`.
_STUB_BYTES = 16


class Entry(NamedTuple):
    """What lies at the address `owner` needs the bytes at `address`. A `size` of 0 is unknown."""

    owner: int
    address: int
    size: int = 0


def imports(image: Image) -> dict[str, int]:
    """The address of each undefined symbol's row, which owns all else that importing it takes."""
    tables = [header for header in image.outputs.values() if header.type == elf_file.DYNSYM]
    return {
        symbol.name: table.address + at * table.size // len(image.dynamic)
        for table in tables
        for at, symbol in enumerate(image.dynamic)
        if symbol.name and not symbol.section
    }


def of(image: Image, callees: Callees) -> Iterator[Entry]:
    """For a little-endian binary."""
    rows = imports(image)
    for name, header in image.outputs.items():
        if name == ".eh_frame" and header.type != elf_file.NOBITS:
            yield from _unwinding(image, header)
        elif header.type == _ARM_INDEX and image.file.machine == relocations.ARM:
            yield from _arm_unwinding(image, header)
        elif header.type in (relocations.REL, relocations.RELA):
            yield from _relocations(image, header, rows)
        elif header.type == elf_file.DYNSYM:
            yield from _imported_names(image, header, rows)
        elif name.startswith(".plt"):
            for at in range(header.address, header.address + header.size, _STUB_BYTES):
                target, _ = callees.behind(at, image.holders(at)[0])
                if isinstance(target, str) and target in rows:
                    yield Entry(rows[target], at, _STUB_BYTES)


def _unwinding(image: Image, header: elf_file.Header) -> Iterator[Entry]:
    index = image.outputs.get(".eh_frame_hdr")
    ordered = sorted(unwind.records(image.file, header), key=lambda record: record.address)
    for at, record in enumerate(ordered):
        yield Entry(record.address, record.place, record.length)
        yield from (Entry(record.address, each) for each in record.for_exceptions)
        if index and (offset := _INDEX_HEAD + at * _INDEX_ENTRY) < index.size:
            yield Entry(record.address, index.address + offset, _INDEX_ENTRY)


def _arm_unwinding(image: Image, header: elf_file.Header) -> Iterator[Entry]:
    """A function's description is in its entry, or in `.ARM.extab`. It names a routine."""
    content = image.file.content(header)[: header.size & ~7]
    for at, (offset, word) in enumerate(struct.iter_unpack("<II", content)):
        place = header.address + 8 * at
        function = _relative(place, offset) & ~1
        yield Entry(function, place, 8)
        if word != _CANNOT_UNWIND and not word & _COMPACT:
            place = _relative(place + 4, word)
            yield Entry(function, place)
            holder = image.at(place)
            word = int.from_bytes(image.content(holder, place, 4), "little") if holder else 0
        if word & _COMPACT:
            routines = image.named.get(f"__aeabi_unwind_cpp_pr{word >> 24 & 15}", ())
            yield from (Entry(function, routine.address) for routine in routines)
        elif word > _CANNOT_UNWIND:
            yield Entry(function, _relative(place, word) & ~1)


def _relative(place: int, word: int) -> int:
    """For a signed offset of 31 bits."""
    return place + (word & 0x3FFFFFFF) - (word & 0x40000000) & 0xFFFFFFFF


def _relocations(image: Image, header: elf_file.Header, rows: dict[str, int]) -> Iterator[Entry]:
    found = image.file.encoding.for_loader(header.type, image.file.content(header))
    for at, (address, number, _, _) in enumerate(found):
        yield Entry(
            address, header.address + at * header.size // len(found), header.size // len(found)
        )
        is_slot = any(name.startswith(".got") for name in image.outputs_at(address))
        if is_slot and number and (row := rows.get(image.dynamic[number].name)):
            yield Entry(row, address, 8 if image.file.wide else 4)


def _imported_names(image: Image, header: elf_file.Header, rows: dict[str, int]) -> Iterator[Entry]:
    content, names = image.file.content(header), image.file.headers[header.link]
    for name, row in rows.items():
        (offset,) = struct.unpack_from("<I", content, row - header.address)
        yield Entry(row, row, header.size // len(image.dynamic))
        yield Entry(row, names.address + offset, len(name) + 1)
