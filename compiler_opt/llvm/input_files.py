"""What can be told of a link's inputs from their bytes. Bitcode has its symbols as plain text."""

from __future__ import annotations

import os

from compiler_opt.base import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

BITCODE = b"BC\xc0\xde"
_ARCHIVES = (b"!<arch>\n", b"!<thin>\n")
_CFI_FAILURES = (b"llvm.ubsantrap", b"__ubsan_handle_cfi", b"__cfi_slowpath")


def named_by(words: Sequence[str]) -> list[str]:
    """The files on a command, and the static libraries that it finds in its own directories."""
    pairs = list(zip(["", *words], words, strict=False))
    parts = [part for before, word in pairs if before != "-o" for part in word.split(",")]
    directories = [w if b == "-L" else w[2:] for b, w in pairs if "-L" in (b, w[:2])]
    libraries = (w if b == "-l" else w[2:] for b, w in pairs if "-l" in (b, w[:2]))
    names = [name[1:] if name[:1] == ":" else f"lib{name}.a" for name in libraries]
    candidates = [*words, *parts, *(os.path.join(place, n) for place in directories for n in names)]
    outputs = {word for before, word in pairs if before == "-o"}
    return [
        path for path in dict.fromkeys(candidates) if path not in outputs and os.path.isfile(path)
    ]


def bitcode(paths: Iterable[str]) -> Iterator[bytes]:
    """Each module among some objects and archives."""
    for path in paths:
        with open(path, "rb") as file:
            start = file.read(8)
        if start.startswith(BITCODE):
            yield files.read_bytes(path)
        elif start in _ARCHIVES:
            from compiler_opt.llvm.objects import archive

            contents = (member.read() for member in archive.members(path))
            yield from (content for content in contents if content.startswith(BITCODE))


def has_cfi(paths: Iterable[str]) -> bool:
    """lld drops every check of control-flow integrity from a link whose passes are spelled out."""
    return any(
        b"llvm.type." in module and any(name in module for name in _CFI_FAILURES)
        for module in bitcode(paths)
    )
