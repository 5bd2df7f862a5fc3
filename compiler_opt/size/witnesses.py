"""Functions whose sizes tell a binary that was built with a plan from one that was not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST = 100


class Votes(NamedTuple):
    """How many witnesses are as with the plan, as without it, and as neither, after edits."""

    with_plan: int
    without: int
    changed: int


def choose(tuned: Mapping[str, int], *plain: Mapping[str, int]) -> dict[str, list[int]]:
    """Each side has its symbols' sizes. A function that a side lacks has the size 0 there."""
    differing = {
        name: [size, *(side.get(name, 0) for side in plain)]
        for name, size in tuned.items()
        if size and all(side.get(name) != size for side in plain)
    }
    differing |= {
        name: [0, *(side.get(name, 0) for side in plain)]
        for name in plain[-1]
        if name not in tuned and all(side.get(name) for side in plain)
    }
    names = sorted(differing)
    return {name: differing[name] for name in names[:: len(names) // _MOST + 1]}


def count(witnesses: Mapping[str, Sequence[int]], symbols: Mapping[str, int]) -> Votes:
    """That a function is missing proves little, so it counts only beside one that is there."""
    sizes = [(symbols.get(name, 0), tuned, plain) for name, (tuned, *plain) in witnesses.items()]
    with_plan = [size for size, tuned, _ in sizes if size == tuned]
    without = [size for size, _, plain in sizes if size in plain]
    votes = [len(side) if any(side) else 0 for side in (with_plan, without)]
    return Votes(votes[0], votes[1], len(sizes) - sum(votes))
