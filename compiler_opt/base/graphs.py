"""Walks over anything that refers to other things."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

_Node = TypeVar("_Node")


def reachable(starts: Iterable[_Node], after: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    """The starts, and all that `after` leads to from them, at any depth."""
    reached = set(starts)
    pending = list(reached)
    while pending:
        pending += (new := set(after(pending.pop())) - reached)
        reached |= new
    return reached
