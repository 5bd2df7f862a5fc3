"""Tells from a binary what its linker was asked to keep, and whether it dropped anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set

from compiler_opt.base import graphs
from compiler_opt.llvm.objects.parts import LOCAL, STRONG, Piece, SymbolTable

# In glibc's start-up code, and used by nothing, so it stays only if no garbage is collected.
_UNUSED_BY_GLIBC = "_IO_stdin_used"
# With more entry points than this, much of the program is out of sight, or it is a library.
_FEW_ROOTS, _FEW_ROOTS_SHARE = 3, 0.1


def reachable(roots: Iterable[str], pieces: Mapping[str, Piece]) -> set[str]:
    """The roots, and every name that they refer to, at any depth."""
    return graphs.reachable(roots, lambda name: pieces[name].references if name in pieces else ())


def infer(
    image: SymbolTable, pieces: Mapping[str, Piece], present: Set[str], sees_all: bool
) -> tuple[set[str], bool]:
    """Returns the external names that stay whatever calls them, and whether everything does.

    `pieces` are the copies that the linker took, and `present` those that the binary has. An
    external function with callers is taken to go with the last of them, unless `sees_all` is
    false or many functions are there for no visible reason: then more callers may be hidden.
    """
    strong = {name for name in present if pieces[name].linkage == STRONG}
    exported = present & image.exported
    visible = exported | {name for name, piece in pieces.items() if piece.retained}
    used = {target for name in present | visible for target in pieces[name].references}
    entries = strong - used - visible
    entries |= strong - reachable(entries | visible, pieces)
    are_few = len(entries) <= max(_FEW_ROOTS, _FEW_ROOTS_SHARE * len(strong))
    if any(name not in present for name, piece in pieces.items() if piece.linkage != LOCAL):
        keeps_all = False
    elif "__libc_start_main" in image.imported:
        keeps_all = _UNUSED_BY_GLIBC in image.symbols
    else:
        # Nothing is missing, but perhaps nothing was dead.
        keeps_all = len(entries) > 1 or not present <= reachable(strong | visible, pieces)
    return {*exported, *(entries if sees_all and are_few else strong)}, keeps_all
