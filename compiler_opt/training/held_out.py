"""Which modules are held out: a lottery by name, in which identical modules share one ticket."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable


def lottery_number(name: bytes) -> float:
    """A module's fixed place in [0, 1). Those with the lowest are held out."""
    return int.from_bytes(hashlib.sha256(name).digest()[:6], "big") / 2**48


def limit(share: float, lowest: float, highest: float) -> float:
    """The lottery number that splits modules, leaving some on each side if there are two."""
    if not share or lowest == highest:
        return 0.0
    return min(max(share, math.nextafter(lowest, 1)), highest)


def originals(modules: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From (name, digest) pairs: for each copy, the name under which it draws its number.

    Two corpora may use one name for different code, and then the copies of both go together.
    """
    earlier: dict[str, str] = {}
    first_with: dict[str, str] = {}

    def original(name: str) -> str:
        while name in earlier:
            name = earlier[name]
        return name

    for name, digest in sorted(modules):
        first, last = sorted((original(first_with.setdefault(digest, name)), original(name)))
        if first != last:
            earlier[last] = first
    return {name: original(name) for name in earlier}
