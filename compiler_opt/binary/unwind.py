"""Reads the records of `.eh_frame` and `.debug_frame`, which have one for each function."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from compiler_opt.llvm.objects import elf_file, leb128

_PC_RELATIVE, _OMITTED = 0x10, 0xFF
_FORMS = {2: "H", 3: "I", 4: "Q", 10: "h", 11: "i", 12: "q"}  # By DWARF's encoding of a pointer.


class Record(NamedTuple):
    """It takes `length` bytes at `place`, and describes `size` bytes of code at `address`.

    `for_exceptions` has the addresses of its personality routine and of its table of handlers.
    """

    place: int
    length: int
    address: int
    size: int
    program: bytes
    for_exceptions: list[int]


class _Common(NamedTuple):
    """What several records share. An `encoding` of 0 is a plain address with nothing after it."""

    encoding: int
    personality: int = 0
    table_encoding: int = _OMITTED


def records(file: elf_file.ElfFile, section: elf_file.Header) -> Iterator[Record]:
    """Less those in a form that is not read."""
    return _Reader(file, section).records()


class _Reader:
    def __init__(self, file: elf_file.ElfFile, section: elf_file.Header) -> None:
        self._data, self._base = file.content(section), section.address
        self._is_loaded, self._word = file.name(section) == ".eh_frame", "Q" if file.wide else "I"

    def records(self) -> Iterator[Record]:
        data, end, shared = self._data, 0, dict[int, _Common | None]()
        while end + 8 <= len(data):
            start, (length, parent) = end, struct.unpack_from("<II", data, end)
            end += 4 + length
            if not length or end > len(data):
                return
            if parent == (0 if self._is_loaded else 0xFFFFFFFF):
                shared[start] = self._common(start + 9)
                continue
            common = shared.get(start + 4 - parent if self._is_loaded else parent)
            if common and self._is_loaded == bool(common.encoding):
                address, at = self._pointer(start + 8, common.encoding)
                size, at = self._pointer(at, common.encoding & 15)
                more, at = leb128.read(data, at) if common.encoding else (0, at)
                table, _ = self._pointer(at, common.table_encoding)
                used = [each for each in (common.personality, table) if each]
                yield Record(
                    self._base + start, 4 + length, address, size, data[at + more : end], used
                )

    def _common(self, start: int) -> _Common | None:
        data, at = self._data, self._data.index(0, start) + 1
        if (augmentation := data[start : at - 1]) not in (b"zR", b"zPLR"):
            return None if augmentation else _Common(0)
        for _ in range(4):  # Two factors, the register with the return address, and a length.
            _, at = leb128.read(data, at)
        if augmentation == b"zR":
            return _Common(data[at])
        personality, at = self._pointer(at + 1, data[at])
        return _Common(data[at + 1], personality, data[at])

    def _pointer(self, at: int, encoding: int) -> tuple[int, int]:
        """Its value, and the position after it."""
        if encoding == _OMITTED:
            return 0, at
        form = "<" + _FORMS.get(encoding & 15, self._word)
        (value,) = struct.unpack_from(form, self._data, at)
        if value and encoding & _PC_RELATIVE:
            value += self._base + at
        return value, at + struct.calcsize(form)
