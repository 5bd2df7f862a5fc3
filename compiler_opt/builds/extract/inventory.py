"""What a loader finds in a build, before anything is written."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from compiler_opt.data.links import StoredLink

BITCODE_MAGICS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


class Command(NamedTuple):
    """How the build compiled a module."""

    clang: str | None  # None if there is none here to try the module with.
    arguments: list[str]  # For -cc1.
    directory: str  # Where the paths in them start from.


class Candidate(NamedTuple):
    """A module that the corpus will have, unless writing it fails."""

    name: str
    # Writes the bitcode (and index) for a path stem.
    write: Callable[[str], Command]
    source: str | None = None
    output: str | None = None  # The build's own object.
    built_size: Callable[[], int | None] = lambda: None  # That object's, if it can be compared.
    # Compiles the source straight to an object at a path stem, and returns its size.
    size_from_source: Callable[[str], int] | None = None
    write_with_locations: Callable[[str], Command] | None = None
    objects: tuple[str, ...] = ()  # Each path that a recorded build compiled it to.


class Skipped(NamedTuple):
    """An input that gave no module, and why."""

    what: str
    reason: str


@dataclasses.dataclass
class Inventory:
    """Each loader adds what it finds to one of these."""

    candidates: list[Candidate] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    compilers: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    has_thinlto: bool = False  # Every module has an index.
    lto: str | None = None  # "thin" or "full".
    # Given the modules and a directory, puts the build's links there. Also returns warnings.
    record_links: Callable[[list[Candidate], str], tuple[list[StoredLink], list[str]]] = (
        lambda modules, directory: ([], [])
    )


def is_bitcode(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in BITCODE_MAGICS
