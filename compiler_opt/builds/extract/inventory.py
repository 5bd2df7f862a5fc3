"""What is asked of a loader, and what it finds in a build before anything is written."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.data import corpus
from compiler_opt.llvm import driver, process


class Options(NamedTuple):
    """How to extract, whatever the input. docs/extracting.md describes each."""

    output_dir: str
    edits: corpus.FlagEdits = corpus.FlagEdits()
    module_filter: str | None = None
    clang_path: str | None = None
    binaries: Sequence[str] = ()
    num_workers: int = 1
    locations: bool = False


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
    objects: tuple[str, ...] = ()  # Each path that a recorded build compiled it to.


class Skipped(NamedTuple):
    """An input that gave no module, and why."""

    what: str
    reason: str

    @classmethod
    def for_error(cls, what: str, error: errors.Error | process.ToolError | OSError) -> Skipped:
        return cls(
            what, driver.explain(error) if isinstance(error, process.ToolError) else str(error)
        )


@dataclasses.dataclass
class Inventory:
    """Each loader adds what it finds to one of these."""

    candidates: list[Candidate] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    compilers: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    has_thinlto: bool = False  # Every module has an index.
    lto: str | None = None  # "thin" or "full".
