"""An object file as a linker sees it, whatever its format."""

from __future__ import annotations

import bisect
import dataclasses
import zlib
from typing import NamedTuple

from compiler_opt import errors

LOCAL, WEAK, STRONG = "local", "weak", "strong"


class Piece(NamedTuple):
    """A function with its unwind data, a variable, or the unnamed rest of a section."""

    size: int  # What it adds to llvm-size's first column: 0 for writable data.
    linkage: str
    references: tuple[str, ...]
    retained: bool = False  # Kept even if nothing refers to it, as constructors are.
    content: int = 0  # A hash of the code, if identical code folding may apply.
    link_overhead: int = 0  # What the link adds, such as padding, or takes away by relaxing.
    symbol_size: int = 0  # As a binary's symbol table gives it.
    section: str = ""  # For code, the section that the source asked for, if it did.


@dataclasses.dataclass(frozen=True)
class SymbolTable:
    """What a search keeps of a linked binary of any format. `binary/image.py` reads all of one."""

    text_size: int  # What is stored, so no NOLOAD section.
    symbols: dict[str, list[tuple[int, int]]]  # (address, size); static names may repeat.
    exported: frozenset[str]
    imported: frozenset[str]
    folded: dict[str, str]  # Each function that shares its code, with the first name for it.
    has_exact_sizes: bool = True  # Whether each symbol has the size that it had in its object.
    shrinks_code: bool = False  # If not, whether it has at most that size.

    def require_symbols(self, path: str) -> None:
        if not self.symbols:
            raise errors.ObjectError(
                f"{path} is stripped, and its symbols are needed to tell what was linked. "
                "Give the binary from before `strip`, or link it without -s."
            )


class Section(NamedTuple):
    """A section whose bytes are loaded from the file. What is not text is initialised data."""

    name: str
    size: int
    is_text: bool


@dataclasses.dataclass
class Draft:
    """A piece while its object is being read."""

    name: str
    start: int
    size: int
    linkage: str = LOCAL
    retained: bool = False
    foldable: bool = False
    code: bytes = b""
    link_overhead: int = 0
    symbol_size: int = 0
    section: str = ""
    references: list[str] = dataclasses.field(default_factory=list)


class Layout:
    """The drafts of one section, in order. The first starts at offset 0."""

    def __init__(self, drafts: list[Draft]) -> None:
        self.drafts = drafts
        self._starts = [draft.start for draft in drafts]

    def at(self, offset: int) -> Draft:
        return self.drafts[max(bisect.bisect_right(self._starts, offset) - 1, 0)]


def finish(drafts: list[Draft]) -> dict[str, Piece]:
    return {
        draft.name: Piece(
            draft.size,
            draft.linkage,
            tuple(draft.references),
            draft.retained,
            zlib.crc32(draft.code) + 1 if draft.foldable else 0,
            draft.link_overhead,
            draft.symbol_size,
            draft.section,
        )
        for draft in drafts
    }
