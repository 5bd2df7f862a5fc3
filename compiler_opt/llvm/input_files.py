"""What can be told of a link's inputs from their bytes. Bitcode has its symbols as plain text."""

from __future__ import annotations

import os

from compiler_opt.base import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")  # How a module starts: bare, or wrapped as by Apple.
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


def is_bitcode(path: str) -> bool:
    """Whether a file is one module."""
    with open(path, "rb") as file:
        return file.read(4) in BITCODE


def bitcode(paths: Iterable[str]) -> Iterator[bytes]:
    """Each module among some objects and archives."""
    from compiler_opt.llvm.objects import archive  # The launcher needs it only for a link.

    for path in paths:
        if is_bitcode(path):
            yield files.read_bytes(path)
        elif archive.is_archive(path):
            contents = (member.read() for member in archive.members(path))
            yield from (content for content in contents if content.startswith(BITCODE))


def has_cfi(paths: Iterable[str]) -> bool:
    """lld drops every check of control-flow integrity from a link whose passes are spelled out."""
    return any(
        b"llvm.type." in module and any(name in module for name in _CFI_FAILURES)
        for module in bitcode(paths)
    )


def has_type_tests(paths: Iterable[str]) -> bool:
    """Whether any module has what devirtualisation and control-flow integrity work on."""
    return any(
        b"llvm.type." in module or b"llvm.public.type." in module for module in bitcode(paths)
    )
