"""WebAssembly objects, and the variable-length integers that ELF borrows from them."""

from __future__ import annotations

from collections.abc import Iterator

MAGIC = b"\0asm"
_CODE_SECTION = 10


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position


def read_varints(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _read_varint(data, position)
        yield value


def text_size(data: bytes) -> int:
    position, total = 8, 0
    while position < len(data):
        size, start = _read_varint(data, position + 1)
        if data[position] == _CODE_SECTION:
            total += size
        position = start + size
    return total
