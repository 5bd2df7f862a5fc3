"""Element counts and throughput of this process's latest reads and writes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from compiler_opt.data.snapshot import manifest

Reading = tuple[int, int, float]  # Elements, bytes on disk, seconds.
_MAX_METERS = 256
_meters: dict[tuple[str, str], Callable[[], Reading]] = {}


def attach(path: str, kind: str, meter: Callable[[], Reading]) -> None:
    key = os.path.abspath(path), kind
    _meters.pop(key, None)
    _meters[key] = meter
    if len(_meters) > _MAX_METERS:
        del _meters[next(iter(_meters))]


class ReadMeter:
    """Counts and times the latest pass over a dataset."""

    def __init__(self) -> None:
        self._committed: manifest.Manifest | None = None
        self._first_index, self._last_index = 0, -1
        self._started = self._ended = 0.0

    def watch(self, committed: manifest.Manifest) -> None:
        self._committed = committed
        attach(committed.path, "read", lambda: self._reading(committed))

    def count(self, index: int) -> int:
        """Notes that a pass has come to this element. Returns the next one's index."""
        self._ended = time.monotonic()
        if index != self._last_index + 1 or not index:  # A new pass, or a restored one.
            self._first_index, self._started = int(index), self._ended
            if self._committed is not None:
                self.watch(self._committed)
        self._last_index = int(index)
        return index + 1

    def _reading(self, committed: manifest.Manifest) -> Reading:
        elements = self._last_index + 1 - self._first_index
        size = elements * committed.size // max(committed.elements, 1)
        return elements, size, self._ended - self._started


def report(path: str) -> dict[str, dict[str, float]]:
    path, result = os.path.abspath(path), {}
    for (directory, kind), meter in _meters.items():
        if path in (directory, os.path.dirname(directory)):
            elements, size, seconds = meter()
            result[kind] = {
                "elements": elements,
                "bytes": size,
                "seconds": seconds,
                "elements_per_second": elements / seconds if seconds else 0.0,
                "bytes_per_second": size / seconds if seconds else 0.0,
            }
    return result
