"""The versions of the symbols that a binary takes from shared libraries, or offers to them."""

from __future__ import annotations

import collections
import struct
from collections.abc import Iterator

from compiler_opt.base import files
from compiler_opt.llvm.objects import elf_file
from compiler_opt.llvm.objects.elf_file import ElfFile

_DEFINED, _NEEDED, _BY_SYMBOL = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF  # Types of section.
_HIDDEN, _UNVERSIONED = 0x8000, (0, 1)


def by_symbol(file: ElfFile) -> dict[str, set[str]]:
    """Each dynamic symbol's versions, spelled as @VERSION or, for a default one, @@VERSION."""
    table = next((header for header in file.headers if header.type == _BY_SYMBOL), None)
    numbers = struct.iter_unpack(f"{file.order}H", file.content(table) if table else b"")
    names, versions = dict(_names(file)), collections.defaultdict(set)
    for symbol, (number,) in zip(file.symbols(elf_file.DYNSYM), numbers, strict=False):
        if (index := number & ~_HIDDEN) not in _UNVERSIONED:
            # A program's copy of a library's variable is defined in it, with the library's version.
            name, is_own = names[index]
            versions[symbol.name].add(("@@" if is_own and not number & _HIDDEN else "@") + name)
    return dict(versions)


def of_imports(path: str) -> dict[str, str]:
    """For each symbol that a binary takes with a version, what the loader then insists on.

    A released version never gains a symbol. So a system that has one of them has all.
    """
    file = ElfFile(files.read_bytes(path))
    libraries = " ".join(sorted(file.needed_libraries()))
    return {
        name: f"{version} of {libraries}"
        for name, found in by_symbol(file).items()
        for version in found
        if not version.startswith("@@")
    }


def _names(file: ElfFile) -> Iterator[tuple[int, tuple[str, bool]]]:
    """By the number that symbols refer to, each with whether the file defines that version."""
    for header in (each for each in file.headers if each.type in (_DEFINED, _NEEDED)):
        data, strings, at = file.content(header), file.content(file.headers[header.link]), 0

        def name(offset: int, strings: bytes = strings) -> str:
            return strings[offset : strings.index(0, offset)].decode(errors="replace")

        for _ in range(header.info):
            if header.type == _DEFINED:
                number, first, following = struct.unpack_from(f"{file.order}4xH6xII", data, at)
                (offset,) = struct.unpack_from(f"{file.order}I", data, at + first)
                yield number, (name(offset), True)
            else:
                count, inner, following = struct.unpack_from(f"{file.order}2xH4xII", data, at)
                for _ in range(count):
                    number, offset, step = struct.unpack_from(
                        f"{file.order}6xHII", data, at + inner
                    )
                    yield number, (name(offset), False)
                    inner += step
            at += following
