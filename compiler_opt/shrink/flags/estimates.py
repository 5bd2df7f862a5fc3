"""Prices a flag that there was no time to build with, from the sections that it would take away."""

from __future__ import annotations

from collections.abc import Mapping

from compiler_opt.base import files
from compiler_opt.base.results import FlagTrial, Outcome
from compiler_opt.llvm.objects.elf_file import ElfFile
from compiler_opt.shrink.flags import rows
from compiler_opt.shrink.flags.build_parts import BuildParts
from compiler_opt.shrink.guards.guarded_build import Built
from compiler_opt.shrink.plan import build_flags

_RELOCATIONS = (".rela.dyn", ".rel.dyn")
_SECTIONS: Mapping[str, tuple[str, ...]] = {
    "no-unwind-tables": (".eh_frame", ".eh_frame_hdr"),
    "packed-relocations": _RELOCATIONS,
    "no-pie": _RELOCATIONS,
    "no-plt": (".plt",),
}


def priced(row: FlagTrial, built: Built, reach: BuildParts) -> FlagTrial:
    """The row itself, unless it lacks a price that the binaries of a run can give."""
    name = row.names[-1]
    if row.outcome is not Outcome.NOT_TRIED or not row.reason.startswith(rows.NO_TIME):
        return row
    # Code that may throw keeps its tables.
    may_throw = any("-fexceptions" in source.options for source in reach.sources.values())
    if name not in _SECTIONS or name == "no-unwind-tables" and may_throw:
        return row
    binaries = (ElfFile(files.read_bytes(built.links[o].link.file("binary"))) for o in reach.named)
    most = sum(h.size for file in binaries for h in file.headers if file.name(h) in _SECTIONS[name])
    reason = f"That is at most, by the sections that it affects. {build_flags.CATALOGUE[name].risk}"
    return rows.make([name], Outcome.NOT_ALLOWED, reason, most)
