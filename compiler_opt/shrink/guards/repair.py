"""A repair: one exception to a plan's flags, which gives something its shipped behaviour back."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Fix(str, enum.Enum):
    """What a repair does. Each value says so in words, once its names are filled in."""

    # To one compile.
    WITHOUT = "left {target} {what}"  # A group of the flags.
    NOINLINE = "forbade inlining {what}"
    INLINE = "inlined {what} as shipped"
    HOLD = "left {what} at its own level"
    HOT = "kept {what} built for speed"  # As HOLD, but for the hot list.
    INTERPOSABLE = "kept the exports of {target} replaceable"
    # To one link.
    LINK_WITHOUT = "linked {target} without {what}"
    KEEP_SECTION = "kept the section {what}"
    KEEP_SYMBOL = "kept {what}"
    LINK_NOINLINE = "kept LTO from inlining {what}"  # What the compiles inlined stays inlined.
    WALL = "kept LTO from inlining into {what}"

    @property
    def is_of_link(self) -> bool:
        return self in (Fix.LINK_WITHOUT, Fix.KEEP_SECTION, Fix.KEEP_SYMBOL) or self.steers_lto

    @property
    def steers_lto(self) -> bool:
        return self in (Fix.LINK_NOINLINE, Fix.WALL)

    @property
    def holds_function(self) -> bool:
        """Whether it holds the function that is at fault, whatever changed that."""
        return self in (Fix.HOLD, Fix.WALL)


class Repair(NamedTuple):
    """`target` is a compile's key or a link's output. `what` is a symbol, a section or a group."""

    kind: Fix
    target: str
    what: str = ""


Remedies = list[set[Repair]]  # The ways to mend one violation, the cheapest first.
