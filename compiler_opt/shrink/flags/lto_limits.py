"""Why a file that is built without LTO must stay so, where that can be told before any build."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import cc1
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.guards.sources import Source

# These act when code is generated, and bitcode has no record of them.
_FORGOTTEN = re.compile(
    r"-(mcmse|fropi|frwpi|f(no-)?emulated-tls|fsjlj-exceptions|fno-use-init-array|meabi"
    r"|mthread-model|mtls-(size|dialect)=.*|mno-outline|mno-global-merge|mrestrict-it"
    r"|mbranches-within-32B-boundaries|malign-branch.*|Wa,.*defsym.*|mllvm.*)"
)


def forgotten_flag(step: Compile, source: Source, *, is_linked_fixed: bool) -> str:
    """One that an LTO link would not follow, if there is any.

    `is_linked_fixed` says that the link is for one address, with no loader. LTO then makes code
    for that address, whatever the compile asked for.
    """
    if flag := next(filter(_FORGOTTEN.fullmatch, step.words), ""):
        return flag
    is_movable = cc1.value_of(source.options, "-mrelocation-model") not in (None, "static")
    return "position independence" if is_movable and is_linked_fixed else ""


def named_by_assembly(source: Source, content: bytes) -> Iterator[tuple[str, bool]]:
    """The symbols of an object that its inline assembly names, unseen by any optimiser.

    With each comes whether the file's own optimiser could change it, as it is static and not
    marked `used`.
    """
    is_native = bool(source.assembly_words) and content.startswith(b"\x7fELF")
    symbols: Sequence[elf_file.Symbol] = (
        elf_file.ElfFile(content).symbols(elf_file.SYMTAB) if is_native else ()
    )
    for symbol in symbols:
        name, is_static = symbol.name.partition("@")[0], not symbol.binding
        is_label = is_static and symbol.type not in (elf_file.FUNCTION, elf_file.OBJECT)
        if name in source.assembly_words and not is_label:
            yield name, is_static and name not in (source.used or ())
