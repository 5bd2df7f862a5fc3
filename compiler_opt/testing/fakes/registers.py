"""The fake compiler's register allocator, which asks on either of LLVM's two channels.

A module's lines, "COST USERS", are live ranges, dealt in turn to two functions. Each function is
100 bytes. It grows by 3 for each pair of ranges whose lighter one has the higher priority, and by
the length of each range that is evicted. So it is best to take the heaviest first and to evict the
shortest, where the compiler by itself takes the longest first and evicts the lightest.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Ranges = list[tuple[int, int]]

FUNCTIONS = ("first", "second")
BASE_SIZE, OVERHEAD = 100, 432  # The second is an object's size less its text.
CANDIDATES = 33
_WIDE = {
    **dict.fromkeys(("mask", "is_free", "is_hint", "is_local"), "int64_t"),
    **dict.fromkeys(("nr_urgent", "nr_broken_hints", "use_def_density", "liverange_size"), "float"),
}
_NARROW = {"li_size": "int64_t", "stage": "int64_t", "weight": "float"}


class Channel:
    def __init__(
        self, base: str, features: dict[str, str], shape: list[int], advice: str, kind: str
    ) -> None:
        self._answers = os.open(base + ".in", os.O_RDONLY)
        self._questions = os.open(base + ".out", os.O_WRONLY)
        self._features, self._kind = features, kind
        specs = [{"name": name, "type": t, "shape": shape} for name, t in features.items()]
        self.say({"features": specs, "advice": {"name": advice, "type": kind, "shape": [1]}})

    def say(self, line: object, data: bytes = b"") -> None:
        os.write(self._questions, json.dumps(line, separators=(",", ":")).encode() + b"\n" + data)

    def ask(self, **values: list[Any]) -> Any:
        codes = {"int64_t": "q", "float": "f"}
        data = b"".join(
            struct.pack(f"{len(values[name])}{codes[kind]}", *values[name])
            for name, kind in self._features.items()
        )
        self.say({"observation": 0}, data + b"\n")
        return struct.unpack(codes[self._kind], os.read(self._answers, 8))[0]


def _disorder(ranges: Ranges, channel: Channel | None) -> int:
    weights = [math.inf if cost < 0 else users / (cost + 50) / 100 for cost, users in ranges]
    priorities = lengths = [cost + 30 for cost, _ in ranges]
    if channel:
        pairs = zip(lengths, weights, strict=True)
        priorities = [int(channel.ask(li_size=[n], stage=[1], weight=[w])) for n, w in pairs]
    order = sorted(range(len(ranges)), key=lambda index: -priorities[index])
    return 3 * sum(weights[a] < weights[b] for a, b in itertools.combinations(order, 2))


def _evicted(ranges: Ranges, channel: Channel | None) -> Iterator[int]:
    """Each range needs one of two registers. It cannot be spilled, so its weight is NaN."""
    for number, (cost, users) in enumerate(ranges):
        rows: dict[str, list[float]] = {name: [0] * CANDIDATES for name in _WIDE}
        legal = [number % 5, 5 + number % 3]
        for index, weight, length in zip(legal, (0.2, 0.6), (cost + 30, 20 * users), strict=True):
            rows["mask"][index], rows["use_def_density"][index] = 1, weight
            rows["liverange_size"][index] = length / 120
        rows["use_def_density"][-1] = math.nan
        chosen = channel.ask(**rows) if channel else legal[0]
        if chosen not in legal:
            os.abort()  # As clang does.
        yield round(12 * rows["liverange_size"][chosen])


def allocate(ranges: Ranges, priority_base: str | None, eviction_base: str | None) -> Iterator[int]:
    """Each function's size."""
    priority = eviction = None
    if priority_base:
        priority = Channel(priority_base, _NARROW, [1], "priority", "float")
    if eviction_base:
        eviction = Channel(eviction_base, _WIDE, [1, CANDIDATES], "index_to_evict", "int64_t")
    for index, name in enumerate(FUNCTIONS):
        own = ranges[index :: len(FUNCTIONS)]
        for channel in filter(None, (priority, eviction)):
            channel.say({"context": name})
        yield BASE_SIZE + _disorder(own, priority) + sum(_evicted(own, eviction))


def elf(sizes: list[int]) -> bytes:
    """An object with a symbol for each function."""
    names = "\0".join(["", ".text", *FUNCTIONS, ""]).encode().ljust(40, b"\0")
    symbols = bytes(24) + b"".join(
        struct.pack("<IBBHQQ", names.index(name.encode()), 0x12, 0, 1, sum(sizes[:i]), sizes[i])
        for i, name in enumerate(FUNCTIONS)
    )
    sections = [
        (0, 0, 0, 0, 0, 0, 0, 0, 0, 0),
        (1, 1, 6, 0, OVERHEAD, sum(sizes), 0, 0, 1, 0),
        (0, 2, 0, 0, 320, len(symbols), 3, 1, 8, 24),
        (0, 3, 0, 0, 320 + len(symbols), len(names), 0, 0, 1, 0),
    ]
    header = struct.pack(
        "<16sHHI3QI6H", b"\x7fELF\2\1\1", 1, 62, 1, 0, 0, 64, 0, 64, 0, 0, 64, 4, 3
    )
    table = b"".join(struct.pack("<II4QII2Q", *section) for section in sections)
    return header + table + symbols + names + bytes(sum(sizes))
