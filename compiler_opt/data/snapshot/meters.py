"""Element counts and throughput of this process's latest reads and writes."""

from __future__ import annotations

import os
from collections.abc import Callable

Reading = tuple[int, int, float]  # Elements, bytes on disk, seconds.
_MAX_METERS = 256
_meters: dict[tuple[str, str], Callable[[], Reading]] = {}


def attach(path: str, kind: str, meter: Callable[[], Reading]) -> None:
    key = os.path.abspath(path), kind
    _meters.pop(key, None)
    _meters[key] = meter
    if len(_meters) > _MAX_METERS:
        del _meters[next(iter(_meters))]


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
