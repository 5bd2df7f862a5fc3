"""The variable-length integers of WebAssembly and of ELF's compact tables."""

from __future__ import annotations

from collections.abc import Iterator

_MAX_BITS = 77  # A compact relocation's first number has 64 bits and 3 flags.


def read(data: bytes, position: int, *, signed: bool = False) -> tuple[int, int]:
    """Returns a number, and the position after it."""
    value = 0
    for shift in range(0, _MAX_BITS, 7):
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value - (0x80 << shift if signed and byte & 0x40 else 0), position
    raise ValueError("a number has no end")


def read_all(data: bytes, *, signed: bool = False) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = read(data, position, signed=signed)
        yield value
