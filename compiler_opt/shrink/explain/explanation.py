"""Puts a binary's views together, alone or against another binary's."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable

from compiler_opt.base import views
from compiler_opt.binary import references
from compiler_opt.binary.image import CannotSeeError, Image
from compiler_opt.llvm import objects
from compiler_opt.shrink.explain import depths, keepers, link_files, names, origins, regions

_MOST_UNKNOWN = 0.1  # Of the named bytes. With more, a note says what would name their files.


def of_file(
    path: str, why: str | None = None, map_path: str | None = None, script_path: str | None = None
) -> views.Explanation:
    """With the map and the script that are given, or that lie near it."""
    return explain(path, lambda image: link_files.find(image, map_path, script_path), why)


def compare(new: views.Explanation, baseline: str) -> None:
    """Subtracts a binary, which is taken to be for the same regions."""

    def find(image: Image) -> link_files.LinkFiles:
        same = [views.Region(each.name, each.origin, each.size) for each in new.regions]
        return link_files.LinkFiles(link_files.map_near(image), same, [])

    subtract(new, explain(baseline, find))


def explain(
    path: str, find: Callable[[Image], link_files.LinkFiles], why: str | None = None
) -> views.Explanation:
    """`find` gives the map and the scripts, once the binary is read."""
    with objects.parsing(path):
        image = Image(path)
        wanted = keepers.matching(image, why) if why else []
        link = find(image)
        regions.fill(link.regions, image)
        notes, stack, chains = [*link.notes], list[views.Root](), list[views.Chain]()
        pieces = origins.pieces(image, link.map, notes)
        notes += _missing(image, pieces, link.map)
        try:
            if not image.is_stripped or wanted:
                found = references.References(image)
                stack = [] if image.is_stripped else depths.roots(image, found.graph)
                chains = keepers.chains(image, found, wanted) if wanted else []
        except CannotSeeError as error:
            if wanted:
                raise CannotSeeError(f"--why cannot read {path}: {error}.") from None
            notes.append(f"No stack is shown: {error}.")
    return _grouped(image, pieces, link.regions, stack, notes, chains)


def _missing(image: Image, pieces: list[origins.Piece], map_text: str) -> Iterable[str]:
    if image.is_stripped:
        yield "It is stripped, so no symbols and no stack are shown. Link without -s."
    named = [piece for piece in pieces if piece.atom.symbol]
    unknown = sum(p.size for p in named if p.file in (origins.UNKNOWN, origins.MERGED))
    if unknown > _MOST_UNKNOWN * sum(piece.size for piece in named):
        yield f"{unknown:,} bytes of symbols have no file. Compile with -g, which costs no flash."
    if not map_text:
        yield f"Libraries need the map. Link with -Wl,-Map={os.path.basename(image.path)}.map."


def _grouped(
    image: Image,
    pieces: list[origins.Piece],
    memory: list[views.Region],
    stack: list[views.Root],
    notes: list[str],
    why: list[views.Chain],
) -> views.Explanation:
    groups: list[dict[str, views.Row]] = [{} for _ in views.GROUPS]
    leaves: collections.Counter[tuple[str, str]] = collections.Counter()
    moved = {n for n, h in image.outputs.items() if image.file.load_address(h) != h.address}
    for atom, size, file, library in pieces:
        name = names.grouped(atom.name) if atom.symbol else f"({atom.source.output}, unnamed)"
        directory = file if file[:1] == "(" else os.path.dirname(file) or "."
        is_in_ram = atom.is_zeroed or atom.is_writable or atom.source.output in moved
        # Overlays take the same RAM in turn, so it counts for the largest.
        is_in_ram &= atom.source.output not in image.outputs_at(atom.address)[1:]
        for rows, key in zip(groups, (directory, file, library, name), strict=True):
            row = rows.setdefault(key, views.Row(key))
            row.flash += 0 if atom.is_zeroed else size
            row.ram += size if is_in_ram else 0
            row.count += bool(atom.symbol)
        leaves[file, name] += 0 if atom.is_zeroed else size
    first, *others = (sorted(g.values(), key=lambda r: (-r.flash, -r.ram, r.name)) for g in groups)
    totals = sum(row.flash for row in first), sum(row.ram for row in first)
    stored = [views.Leaf(*key, size) for key, size in (+leaves).most_common()]
    return views.Explanation(
        image.path,
        *totals,
        memory,
        first,
        others[0],
        others[1],
        others[2],
        stored,
        stack,
        notes,
        why,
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
    was = {(leaf.file, leaf.name): leaf.flash for leaf in old.leaves}
    elsewhere = {row.name: row.flash for row in old.symbols}
    for leaf in new.leaves:  # LTO can hide a symbol's file.
        leaf.change = leaf.flash - was.get((leaf.file, leaf.name), elsewhere.get(leaf.name, 0))
    depths_before = {root.symbol: root.bytes for root in reversed(old.stack)}
    for root in new.stack if old.stack else ():
        root.change = root.bytes - depths_before.get(root.symbol, 0)
    said = {note.lstrip("0123456789,")[:12] for note in new.notes}
    others = (note for note in old.notes if note.lstrip("0123456789,")[:12] not in said)
    new.notes += [f"Of the baseline: {note}" for note in others]
