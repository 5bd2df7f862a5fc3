"""What real binaries weigh: in all, by section and by symbol."""

from __future__ import annotations

import collections
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt.base import results
from compiler_opt.llvm import link_output, objects, process, toolchain
from compiler_opt.llvm.objects import padding


class Contents(NamedTuple):
    """Some binaries' bytes by name. Sections are known by their name and whether they are text."""

    sections: Mapping[tuple[str, bool], int]
    symbols: Mapping[str, int]


def contents(paths: Sequence[str]) -> Contents:
    """The sizes of some binaries' symbols and, for ELF files, of their sections."""
    sections: collections.Counter[tuple[str, bool]] = collections.Counter()
    symbols: dict[str, int] = {}
    for path in paths:
        for section in objects.sections(path) if objects.is_elf(path) else ():
            sections[section.name, section.is_text] += section.size
        for name, places in objects.symbol_table(path).symbols.items():
            name = re.sub(link_output.PROMOTED, "", name)
            symbols[name] = max(symbols.get(name, 0), *(size for _, size in places))
    return Contents(sections, symbols)


def section_rows(before: Contents, after: Contents) -> list[results.SectionSizes]:
    """Each section's size before and after, as a result stores them."""
    return [
        results.SectionSizes(
            key[0], before.sections.get(key, 0), after.sections.get(key, 0), key[1]
        )
        for key in sorted({*before.sections, *after.sections})
    ]


def footprint(paths: Sequence[str], clang_path: str | None = None) -> results.Footprint:
    """What ELF binaries weigh together. Given their compiler, also what stripped copies do."""
    stored = [section for path in paths for section in objects.sections(path)]
    text, data = (sum(s.size for s in stored if s.is_text is kind) for kind in (True, False))
    stripped = _stripped_size(paths, clang_path) if clang_path else None
    return results.Footprint(text, data, stripped, padding=sum(map(padding.of, paths)))


def _stripped_size(paths: Sequence[str], clang_path: str) -> int | None:
    tool = toolchain.companion(clang_path, "llvm-strip") or "strip"
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        copy, total = os.path.join(directory, "stripped"), 0
        for path in paths:
            try:
                process.run([tool, "-o", copy, os.path.abspath(path)])
            except process.ToolError:
                return None
            total += os.path.getsize(copy)
    return total
