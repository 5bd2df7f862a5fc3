"""What is known of a register, or of a word on the stack, at one place in a function.

An `int` is known exactly, a `str` is the address of a shared library's symbol, and None is unknown.
"""

from __future__ import annotations

import enum
import operator
from typing import NamedTuple


class Slack(enum.IntEnum):
    """How well a depth is known."""

    EXACT = 0
    AT_MOST = 1  # Ways that had different depths have met.
    VARIABLE = 2  # It is deeper by an amount that only a run would tell.


class Stack(NamedTuple):
    """An address on the stack, so many bytes below where its pointer was at the entry."""

    depth: int
    slack: Slack = Slack.EXACT


class Guess(NamedTuple):
    """A number that may have changed in memory, or to which an unknown index was added.

    It is good enough to find a table or a reference, and never to tell where a call goes.
    """

    number: int


class Entry(NamedTuple):
    """Any entry of a table, shifted left and added to `offset`. A negative `width` is signed."""

    table: int
    width: int
    shift: int = 0
    offset: int = 0


class Link(enum.Enum):
    """Return addresses."""

    CALLER = enum.auto()
    RESTORED = enum.auto()  # The link register was loaded from elsewhere than the stack.


Value = int | str | Stack | Guess | Entry | Link | None
State = dict[str | int, Value]  # By register, and by the depth of each word on the stack.
ARITHMETIC = {
    "add": operator.add,
    "offset": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b % 64,
    "shr": operator.rshift,
}
_LEAST_ADDRESS = 0x1000  # An instruction that adds less to an unknown number names no table.
_MOST_ALIGNMENT_BITS = 16


def number_of(value: Value) -> int | None:
    """Of a value that is exact or guessed."""
    return value if isinstance(value, int) else value.number if isinstance(value, Guess) else None


def signed(number: int, mask: int) -> int:
    return (number & mask) - (mask + 1 if number & mask > mask >> 1 else 0)


def compute(name: str, a: Value, b: Value, mask: int, *, is_immediate: bool) -> Value:
    """`is_immediate` says that `b` is part of the instruction."""
    if isinstance(a, int) and isinstance(b, int):
        return int(ARITHMETIC[name](a, b)) & mask
    adds = name in ("add", "offset")
    if adds and b == 0 and is_immediate or a is Link.CALLER:
        return a
    if adds and not isinstance(a, Stack) and isinstance(b, Stack | Entry | Link):
        a, b = b, a
    if isinstance(a, Stack):
        return _move(name, a, signed(b, mask) if isinstance(b, int) else b)
    first, second = number_of(a), number_of(b)
    if isinstance(a, Entry) and second is not None:
        if name == "shl":
            return a._replace(shift=a.shift + second % 64, offset=a.offset << second % 64 & mask)
        return a._replace(offset=a.offset + second & mask) if adds else None
    if a is Link.CALLER or not adds:
        return a if a is Link.CALLER else None
    if is_immediate and second is not None:
        if first is not None:
            return Guess(first + second & mask)
        return Guess(second) if signed(second, mask) >= _LEAST_ADDRESS else None
    known = [number for number in (first, second) if number is not None]
    # The larger is the table, and the other its index.
    return Guess(max(known, key=lambda n: abs(signed(n, mask)))) if known else None


def _move(name: str, stack: Stack, amount: Value) -> Stack | None:
    depth, slack = stack
    if not isinstance(amount, int):
        is_lowered = name == "sub" and not isinstance(amount, Stack)
        return Stack(depth, Slack.VARIABLE) if is_lowered else None
    if name in ("add", "offset", "sub"):
        return Stack(depth + (amount if name == "sub" else -amount), slack)
    # Aligning takes at most the alignment. Thumb-1 does it by a shift each way.
    if name == "and" and amount < 0:
        return Stack(depth + (amount & -amount), slack)
    if name in ("shr", "shl") and 0 <= amount <= _MOST_ALIGNMENT_BITS:
        return Stack(depth + (1 << amount if name == "shr" else 0), slack)
    return None


def either(a: Value, b: Value) -> Value:
    """What is known where two ways meet, if their values differ."""
    if isinstance(a, Link) and isinstance(b, Link):
        return Link.RESTORED
    if isinstance(a, Stack) and isinstance(b, Stack):
        return Stack(a.depth, Slack.VARIABLE)
    number = number_of(a)
    return Guess(number) if number is not None and number == number_of(b) else None
