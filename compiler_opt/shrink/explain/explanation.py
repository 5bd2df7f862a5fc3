"""Puts a binary's views together, alone or against another binary's."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable

from compiler_opt.base import views
from compiler_opt.binary import references
from compiler_opt.binary.image import CannotSeeError, Image
from compiler_opt.llvm import objects
from compiler_opt.shrink.explain import (
    cuts,
    depths,
    keepers,
    link_files,
    names,
    origins,
    regions,
    sites,
    strings,
    suspects,
)
from compiler_opt.shrink.explain.holding import Holding
from compiler_opt.shrink.explain.memories import Memories
from compiler_opt.shrink.explain.parts import Part

_MOST_UNKNOWN = 0.1  # Of the named bytes. With more, a note says what would name their files.
_MOST_UNUSED = 0.02  # Of the flash. With more, a note says that the link keeps what is unused.


def of_file(
    path: str,
    why: str | None = None,
    map_path: str | None = None,
    script_path: str | None = None,
    *,
    with_cuts: bool = False,
) -> views.Explanation:
    """With the map and the script that are given, or that lie near it."""
    find = functools.partial(link_files.find, map_path=map_path, script_path=script_path)
    return explain(path, find, why, with_cuts=with_cuts)


def compare(new: views.Explanation, baseline: str) -> None:
    """Subtracts a binary, which is taken to be for the same regions."""

    def find(image: Image) -> link_files.LinkFiles:
        same = [views.Region(each.name, each.origin, each.size) for each in new.regions]
        return link_files.LinkFiles(link_files.map_near(image), same, [])

    subtract(new, explain(baseline, find))


def explain(
    path: str,
    find: Callable[[Image], link_files.LinkFiles],
    why: str | None = None,
    *,
    with_cuts: bool = False,
) -> views.Explanation:
    """`find` gives the map and the scripts, once the binary is read."""
    with objects.parsing(path):
        image = Image(path)
        wanted = keepers.matching(image, why) if why else []
        link = find(image)
        regions.fill(link.regions, image)
        notes, memories = [*link.notes], Memories(image, link.regions)
        pieces, shorten = origins.pieces(image, link.map, notes)
        notes += _missing(image, pieces, link.map)
        found = _grouped(image, pieces, memories, link.regions, notes)
        read = None
        try:
            read = references.References(image) if wanted or not image.is_stripped else None
        except CannotSeeError as error:
            if wanted:
                raise CannotSeeError(f"--why cannot read {path}: {error}.") from None
            notes.append(f"No stack and no cuts are shown: {error}.")
        texts = strings.find(image, {each.address for each in read.all} if read else set())
        found.strings = strings.rows(texts, read.all if read else ())
        found.string_bytes = sum(text.size for text in texts)
        if read and not image.is_stripped:
            found.stack = depths.roots(image, read.graph)
        if read and (wanted or with_cuts):
            holding = Holding(image, read, pieces, texts)
            found.why = keepers.chains(holding, wanted) if wanted else []
            if with_cuts and not image.is_stripped:
                places = sites.Sites(image, shorten)
                found.cuts = cuts.find(holding, memories, places)
                found.suspects = suspects.find(holding, memories, texts, places)
                notes += _unused(holding, found.flash)
    return found


def _unused(holding: Holding, flash: int) -> Iterable[str]:
    size = sum(part.size for part in holding.unused if isinstance(part, Part) and part.atom.is_code)
    if size > _MOST_UNUSED * flash:
        yield (
            f"{size:,} bytes of functions are unused. A cut saves its bytes "
            "only with -ffunction-sections -fdata-sections and -Wl,--gc-sections."
        )


def _missing(image: Image, pieces: list[origins.Piece], map_text: str) -> Iterable[str]:
    if image.is_stripped:
        yield "It is stripped, so no symbols, stack or cuts are shown. Link without -s."
    named = [piece for piece in pieces if piece.atom.symbol]
    unknown = sum(p.size for p in named if p.file in (origins.UNKNOWN, origins.MERGED))
    if unknown > _MOST_UNKNOWN * sum(piece.size for piece in named):
        yield f"{unknown:,} bytes of symbols have no file. Compile with -g, which costs no flash."
    if not map_text:
        yield f"Libraries need the map. Link with -Wl,-Map={os.path.basename(image.path)}.map."


def _grouped(
    image: Image,
    pieces: list[origins.Piece],
    memories: Memories,
    memory: list[views.Region],
    notes: list[str],
) -> views.Explanation:
    groups: list[dict[str, views.Row]] = [{} for _ in views.GROUPS]
    leaves: dict[tuple[str, str], views.Leaf] = {}
    for atom, _, size, file, library, _ in pieces:
        name = names.grouped(atom.name) if atom.symbol else f"({atom.source.output}, unnamed)"
        directory = file if file[:1] == "(" else os.path.dirname(file) or "."
        flash, ram = memories.taken(atom, size)
        for rows, key in zip(groups, (directory, file, library, name), strict=True):
            row = rows.setdefault(key, views.Row(key))
            row.flash, row.ram, row.count = (
                row.flash + flash,
                row.ram + ram,
                row.count + bool(atom.symbol),
            )
        leaf = leaves.setdefault((file, name), views.Leaf(file, name, 0))
        leaf.flash, leaf.ram = leaf.flash + flash, leaf.ram + ram
    directories, files, libraries, symbols = (
        sorted(rows.values(), key=lambda row: (-row.flash, -row.ram, row.name)) for rows in groups
    )
    return views.Explanation(
        image.path,
        sum(row.flash for row in files),
        sum(row.ram for row in files),
        memory,
        directories,
        files,
        libraries,
        symbols,
        sorted(
            (each for each in leaves.values() if each.flash or each.ram), key=lambda e: -e.flash
        ),
        [],
        notes,
    )


def subtract(new: views.Explanation, old: views.Explanation) -> None:
    """Gives `new` its changes, and a row for each thing that is gone. The largest come first."""
    new.baseline, new.stack_change = old.binary, new.deepest - old.deepest
    new.flash_change, new.ram_change = new.flash - old.flash, new.ram - old.ram
    if not old.stack or not new.stack:
        new.stack_change = 0
    used = {region.name: region.used for region in old.regions}
    for region in new.regions:
        region.change = region.used - used.get(region.name, region.used)
    for group in views.GROUPS:
        rows: dict[str, views.Row] = {row.name: row for row in getattr(new, group)}
        for row in rows.values():
            row.flash_change, row.ram_change = row.flash, row.ram
        for before in getattr(old, group):
            row = rows.setdefault(before.name, views.Row(before.name))
            row.flash_change -= before.flash
            row.ram_change -= before.ram
        order = sorted(rows.values(), key=lambda r: (-abs(r.flash_change), -abs(r.ram_change)))
        setattr(new, group, order)
    was = {(leaf.file, leaf.name): leaf for leaf in old.leaves}
    elsewhere = {row.name: row for row in old.symbols}  # LTO can hide a symbol's file.
    for leaf in new.leaves:
        same = was.get((leaf.file, leaf.name)) or elsewhere.get(leaf.name) or views.Row("")
        leaf.change, leaf.ram_change = leaf.flash - same.flash, leaf.ram - same.ram
    depths_before = {root.symbol: root.bytes for root in reversed(old.stack)}
    for root in new.stack if old.stack else ():
        root.change = root.bytes - depths_before.get(root.symbol, 0)
    said = {note.lstrip("0123456789,")[:12] for note in new.notes}
    others = (note for note in old.notes if note.lstrip("0123456789,")[:12] not in said)
    new.notes += [f"Of the baseline: {note}" for note in others]
