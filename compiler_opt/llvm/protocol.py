"""Reads the protocol of LLVM's interactive channel.

    {"features": [SPEC...], "advice": SPEC}\\n               first; SPEC is name, type and shape
    {"context": NAME}\\n                                     before a module or function
    {"observation": N}\\n  raw tensors in header order  \\n   then clang waits for raw advice

The reader does no I/O: give it bytes as they come, and it returns the finished observations.
"""

from __future__ import annotations

import collections
import json
import math
import struct

from compiler_opt import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    # A number for a tensor of one element, else a sequence of them.
    Advice = Any

_OBSERVATION = b'{"observation":'
MAX_LINE_BYTES = 1 << 20
MAX_OBSERVATION_BYTES = 64 << 20

# LLVM's element types, as NumPy writes them.
DTYPES = {
    "float": "f4",
    "double": "f8",
    **{f"int{bits}_t": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}_t": f"u{bits // 8}" for bits in (8, 16, 32, 64)},
}

_STRUCT_CODES = dict(zip("f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split(), "fdbhiqBHIQ", strict=True))


class TensorSpec(collections.namedtuple("TensorSpec", "name type shape")):
    """One tensor's name, C type and shape."""

    @classmethod
    def from_json(cls, value: Any) -> TensorSpec:
        try:
            spec = cls(value["name"], value["type"], tuple(value["shape"]))
            valid = isinstance(spec.name, str) and spec.type in DTYPES and len(spec.shape) <= 32
        except (KeyError, TypeError):
            valid = False
        if not valid or not all(type(size) is int and size > 0 for size in spec.shape):
            raise errors.ProtocolError(f"{str(value)[:200]} does not describe a tensor")
        if spec.nbytes > MAX_OBSERVATION_BYTES:
            raise errors.ProtocolError(f"tensor {spec.name} has an absurd shape, {spec.shape}")
        return spec

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "type": self.type, "shape": list(self.shape)}

    @property
    def dtype(self) -> str:
        return DTYPES[self.type]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def format(self) -> str:
        """The tensor's format, as `struct` takes it."""
        return f"={self.size}{_STRUCT_CODES[self.dtype]}"

    @property
    def nbytes(self) -> int:
        return self.size * int(self.dtype[1])


class Header:
    """What a compiler says it will send and expects back."""

    def __init__(self, features: Iterable[TensorSpec], advice: TensorSpec | None = None) -> None:
        self.features, self.advice = tuple(features), advice
        self._advice_format = advice.format if advice else ""
        self._advice_is_scalar = advice is not None and advice.size == 1
        self.spans: dict[str, slice] = {}  # Where each feature lies in a raw observation.
        self.nbytes = 0
        for spec in self.features:
            self.spans[spec.name] = slice(self.nbytes, self.nbytes + spec.nbytes)
            self.nbytes += spec.nbytes
        if len(self.spans) != len(self.features):
            raise errors.ProtocolError("the header names a feature twice")
        if self.nbytes > MAX_OBSERVATION_BYTES:
            raise errors.ProtocolError(f"an observation of {self.nbytes} bytes is absurd")

    def reader(self, *names: str) -> Callable[[bytes], list[tuple[Any, ...]]]:
        """A function that gives the elements of some features in a raw observation."""
        specs = {spec.name: spec for spec in self.features}
        if missing := set(names) - specs.keys():
            raise errors.ProtocolError(f"the header has no {min(missing)}")
        fields = [(struct.Struct(specs[n].format).unpack_from, self.spans[n].start) for n in names]
        return lambda observation: [unpack(observation, start) for unpack, start in fields]

    def is_legal(self, advice: Advice, observation: bytes) -> bool:
        """Whether an observation's mask, if it has one, allows the index that is advised."""
        if (span := self.spans.get("mask")) is None:
            return True
        mask = memoryview(observation[span]).cast("q")
        return 0 <= advice < len(mask) and bool(mask[advice])

    def pack_advice(self, advice: Advice) -> bytes:
        """The raw tensor. Raises struct.error for a value that its type cannot hold."""
        if self._advice_is_scalar:
            return struct.pack(self._advice_format, advice)
        return struct.pack(self._advice_format, *advice)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Header:
        if not isinstance(value.get("features"), list):
            raise errors.ProtocolError("the header has no list of features")
        advice = TensorSpec.from_json(value["advice"]) if "advice" in value else None
        return cls(map(TensorSpec.from_json, value["features"]), advice)


class Reader:
    """Splits a channel's bytes into raw observations. `context` is the latest that was named."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self.context: str | None = None
        self._buffer = b""
        self._position = 0

    def observations(self, data: bytes) -> Iterable[bytes]:
        """Takes more bytes, and returns the observations that they complete."""
        header = self.header
        # Nearly every read is exactly one observation, and this runs for each decision.
        if header is not None and self._position == len(self._buffer):
            start = len(data) - header.nbytes - 1
            if data.startswith(_OBSERVATION) and data.find(10) + 1 == start and data[-1] == 10:
                return (data[start:-1],)
        self._buffer, self._position = self._buffer[self._position :] + data, 0
        return list(iter(self._next_observation, None))

    def _next_observation(self) -> bytes | None:
        """The next observation in the buffer, or None if more bytes are needed."""
        buffer = self._buffer
        while self._position < len(buffer):
            start = self._position
            if buffer[start] != ord("{"):
                raise errors.ProtocolError(f"expected a JSON line, got {buffer[start:][:40]!r}")
            end = buffer.find(b"\n", start, start + MAX_LINE_BYTES) + 1
            if not end:
                if len(buffer) - start >= MAX_LINE_BYTES:
                    raise errors.ProtocolError(f"a line is longer than {MAX_LINE_BYTES} bytes")
                break
            if self.header is None or not buffer.startswith(_OBSERVATION, start):
                self._read_line(buffer[start:end])
                self._position = end
                continue
            stop = end + self.header.nbytes
            if len(buffer) <= stop:
                break
            if buffer[stop] != ord("\n"):
                raise errors.ProtocolError("an observation does not have the size in the header")
            self._position = stop + 1
            return buffer[end:stop]
        return None

    def finish(self) -> None:
        if self._position < len(self._buffer):
            raise errors.ProtocolError("the output ends in the middle of a record")

    def _read_line(self, line: bytes) -> None:
        """Takes in a line that holds a header or a context."""
        try:
            value = json.loads(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise errors.ProtocolError(f"expected a JSON line, got {line[:40]!r}") from None
        if self.header is None:
            self.header = Header.from_json(value)
        elif "features" in value:  # Each of ThinLTO's backends opens the channel anew.
            if Header.from_json(value).features != self.header.features:
                raise errors.ProtocolError("a second header has other features than the first")
        elif "context" in value:
            self.context = str(value["context"])
        else:
            raise errors.ProtocolError(f"unknown record {line[:40]!r}")
