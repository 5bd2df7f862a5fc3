"""What an LTO link can leave behind in a directory: its objects, and its optimisation records."""

from __future__ import annotations

import os
import re

from compiler_opt.base import files
from compiler_opt.llvm import objects, remarks
from compiler_opt.llvm.objects.parts import LOCAL, Piece

# ThinLTO renames a local function that other modules come to need, by a hash of its module.
PROMOTED = r"\.llvm\.\d+"


def flags(directory: str, passes: str = remarks.PASSES) -> list[str]:
    """Makes lld leave both in `directory`. Its cache is off, as a hit writes no records."""
    return [
        f"--lto-obj-path={directory}/code",
        *("--opt-remarks-passes", passes, "--opt-remarks-filename", f"{directory}/records"),
        "--thinlto-cache-dir=",
    ]


def _paths(directory: str, prefix: str) -> list[str]:
    """The files whose names start with `prefix`, in the order of the backends' numbers."""
    names = (name for name in os.listdir(directory) if name.startswith(prefix))
    return [os.path.join(directory, name) for name in sorted(names, key=lambda n: (len(n), n))]


def kind(directory: str) -> str:
    """Whether the link did "full" or "thin" LTO. Empty if it did none."""
    if _paths(directory, "records.thin."):
        return "thin"
    return "full" if _paths(directory, "records") else ""


def records(directory: str) -> bytes:
    """The records of every backend, with each function under its own name."""
    content = b"".join(map(files.read_bytes, _paths(directory, "records")))
    return re.sub(PROMOTED.encode(), b"", content)


def object_paths(directory: str) -> list[str]:
    """The objects that the link's backends made."""
    return list(filter(objects.has_pieces, _paths(directory, "code")))


def pieces(directory: str) -> dict[str, Piece]:
    """The pieces of every object, with each function under its own name."""
    merged: dict[str, Piece] = {}
    for path in object_paths(directory):
        for name, piece in objects.all_pieces(path).items():
            references = tuple(re.sub(PROMOTED, "", target) for target in piece.references)
            if (plain := re.sub(PROMOTED, "", name)) != name:
                piece = piece._replace(linkage=LOCAL)
            # A rule cannot tell two local functions of one name apart, so nor does this.
            same = merged.get(plain, Piece(0, LOCAL, ()))
            merged[plain] = piece._replace(
                size=piece.size + same.size,
                references=same.references + references,
                section=piece.section or same.section,
            )
    return merged
