"""Why a file that is built without LTO must stay so, where that can be told before any build."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from compiler_opt.builds.build_run import Compile
from compiler_opt.builds.link_inputs import LinkInputs
from compiler_opt.llvm import cc1
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.guards.sources import Source

# These act when code is generated, and bitcode has no record of them.
_FORGOTTEN = re.compile(
    r"-(mcmse|fropi|frwpi|f(no-)?emulated-tls|fsjlj-exceptions|fno-use-init-array|meabi"
    r"|mthread-model|mtls-(size|dialect)=.*|mno-outline|mno-global-merge|mrestrict-it"
    r"|mbranches-within-32B-boundaries|malign-branch.*|Wa,.*defsym.*|fcall-(used|saved)-.*|mllvm.*)"
)
_MOVABLE_LINK = frozenset(("-pie", "--pie", "-shared", "--shared"))


def forgotten_flag(step: Compile, source: Source, firmwares: Sequence[LinkInputs]) -> str:
    """One that an LTO link would not follow, if there is any.

    `firmwares` are the links that take the file and have no loader. Unless one is linked as
    position-independent, LTO makes code for one address, whatever the compile asked for.
    """
    if flag := next(filter(_FORGOTTEN.fullmatch, step.words), ""):
        return flag
    if cc1.value_of(source.options, "-mrelocation-model") in (None, "static"):
        return ""
    is_asked = any(word.lower() in ("-fpic", "-fpie") for word in step.words)
    fixed = (each for each in firmwares if _MOVABLE_LINK.isdisjoint(each.link.command))
    return "position independence" if any(is_asked or each.script for each in fixed) else ""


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
