"""What `explain` says of a binary. The names are its JSON. A `change` is against the baseline."""

from __future__ import annotations

from msgspec import Struct, field

FORMAT_VERSION = 1
GROUPS = ("directories", "files", "libraries", "symbols")


class Region(Struct):
    """One of a linker script's. `used` runs to the end of the last section in it."""

    name: str
    origin: int
    size: int
    used: int = 0
    change: int = 0


class Row(Struct):
    """`count` says how many symbols it has, such as a template's instances."""

    name: str
    flash: int = 0
    ram: int = 0
    count: int = 0
    flash_change: int = 0
    ram_change: int = 0


class Leaf(Struct, array_like=True):
    """The bytes of one name in one file. `change` is that of its flash."""

    file: str
    name: str
    flash: int
    change: int = 0
    ram: int = 0
    ram_change: int = 0


class Root(Struct):
    """`bytes` is by direct calls, down the `path` of functions and their own bytes.

    `most` takes each pointer to lead to every function whose address is taken. It is None where a
    recursion or a frame of variable size leaves no such bound.
    """

    symbol: str
    name: str
    bytes: int
    bounded: bool
    most: int | None
    path: list[tuple[str, int]]
    reasons: list[str]
    change: int = 0


class Chain(Struct):
    """Each of `names` refers to the next, and the first is there for `reason`."""

    names: list[str]
    reason: str


class Cut(Struct):
    """A reference, and the `bytes` of flash and the `ram` that it alone keeps.

    `source` is FILE:LINE, or less without debug information. `within` is the rank, from 1, of the
    nearest cut whose bytes include these.
    """

    user: str = field(name="from")
    target: str = field(name="to")
    bytes: int
    ram: int
    source: str
    within: int | None


class Reference(Struct):
    """As in a cut."""

    user: str = field(name="from")
    target: str = field(name="to")
    source: str


class Suspect(Struct):
    """A usual cause of size. `users` has the first few of the `num_users` that refer to it."""

    name: str
    bytes: int
    ram: int
    remedy: str
    users: list[Reference] = []
    num_users: int = 0


class String(Struct):
    """The start of a text, the `bytes` of its `count` copies, and the first few `users`."""

    text: str
    bytes: int = 0
    count: int = 0
    users: list[str] = []


class Explanation(Struct):
    """Each of the four groups adds up to `flash` and to `ram`."""

    binary: str
    flash: int
    ram: int
    regions: list[Region]
    directories: list[Row]
    files: list[Row]
    libraries: list[Row]
    symbols: list[Row]
    leaves: list[Leaf]
    stack: list[Root]
    notes: list[str]
    why: list[Chain] = []
    cuts: list[Cut] = []
    suspects: list[Suspect] = []
    strings: list[String] = []  # The largest.
    string_bytes: int = 0  # Of all.
    baseline: str | None = None
    flash_change: int = 0
    ram_change: int = 0
    stack_change: int = 0
    format_version: int = FORMAT_VERSION

    @property
    def deepest(self) -> int:
        return max((root.bytes for root in self.stack), default=0)
