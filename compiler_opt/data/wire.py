"""The little of protobuf's wire format that writing traces and shards needs.

The generated classes live inside TensorFlow, whose import costs more than most compiles.
"""

from __future__ import annotations

import numpy as np

_VARINT_LIMITS = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)


def varint(value: int) -> bytes:
    if value < 0x80:
        return bytes((value,))
    result = bytearray()
    while value >= 0x80:
        result.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(result) + bytes([value])


def number_field(number: int, value: int) -> bytes:
    return varint(number << 3) + varint(value)


def bytes_field(number: int, data: bytes) -> bytes:
    """A field that has a length: bytes, a string or a message."""
    return varint(number << 3 | 2) + varint(len(data)) + data


def varint_lengths(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(_VARINT_LIMITS, values, side="right").astype(np.uint64) + np.uint64(1)


def varints(values: np.ndarray) -> bytes:
    """Encodes a flat uint64 array, in one pass for each byte of its longest value."""
    lengths = varint_lengths(values).astype(np.int64)
    positions = np.cumsum(lengths) - lengths
    result = np.empty(int(lengths.sum()), np.uint8)
    while values.size:
        more = values > 0x7F
        result[positions] = values.astype(np.uint8) & 0x7F | more.view(np.uint8) << 7
        values, positions = values[more] >> np.uint64(7), positions[more] + 1
    return result.tobytes()
