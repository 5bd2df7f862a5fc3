"""The source file and the library that each of a binary's bytes came from."""

from __future__ import annotations

import bisect
import collections
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm import link_map, process, toolchain
from compiler_opt.llvm.objects import elf_file

UNKNOWN, OWN, LINKER, MERGED = "(unknown)", "(no library)", "(the linker)", "(merged by LTO)"
_OF_LTO = re.compile(r"\.lto\.|lto-llvm-|\.ltrans\d*\.|ld-temp\.o$|/code\d*$")
_OF_THE_SYSTEM = ("/usr/", "/opt/", "/lib/")
_PARTS_SHOWN = 4


class Piece(NamedTuple):
    """All of an atom, or the part of an unnamed one that came from one input."""

    atom: Atom
    size: int
    file: str
    library: str


def pieces(image: Image, map_text: str, notes: list[str]) -> list[Piece]:
    """Debug information names a file best, then the map, and then the table of symbols."""
    sources = _from_debug_information(image, notes)
    rows: dict[str, list[link_map.InputSection]] = collections.defaultdict(list)
    for row in sorted(link_map.input_sections(map_text), key=lambda row: row.address):
        rows[row.output] += [row] if row.size else []
    parts = [
        (atom, size, row.file if row else "")
        for atom in image.atoms
        for size, row in _split(atom, rows[atom.source.output])
    ]
    by_input: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for atom, size, name in parts:
        if name and atom in sources and not _OF_LTO.search(name):
            by_input[name][sources[atom]] += size
    members = (
        each.removesuffix(")").rpartition("(") for each in link_map.extracted_members(map_text)
    )
    archives = {_stem(member): os.path.basename(path) for path, _, member in members}
    found, table_files = [], _from_symbol_table(image)
    for atom, size, name in parts:
        archive, _, member = (
            name.removesuffix(")").rpartition("(") if name[-1:] == ")" else ("", "", name)
        )
        listed = table_files.get((atom.symbol, atom.address), "")
        file = sources.get(atom) or "".join(each for each, _ in by_input[name].most_common(1))
        if _OF_LTO.search(name):
            file, library = file or MERGED, archives.get(_stem(file), MERGED)
        elif name.startswith(("<", "linker stubs")) or map_text and not name:
            file, library = file or LINKER, LINKER
        elif name:
            library = os.path.basename(archive) or OWN
            file = file or (f"{library}/{member}" if archive else member)
        else:
            file, library = (
                file or (MERGED if _OF_LTO.search(listed) else listed or UNKNOWN),
                UNKNOWN,
            )
        found.append(Piece(atom, size, file, library))
    shown = _shortened({piece.file for piece in found})
    return [piece._replace(file=shown[piece.file]) for piece in found]


def _from_symbol_table(image: Image) -> dict[tuple[str, int], str]:
    """The file of each local symbol, by its name and address."""
    found, source = {}, ""
    for symbol in image.file.symbols(elf_file.SYMTAB):
        source = symbol.name if symbol.type == elf_file.FILE else source
        if not symbol.binding and not symbol.visibility and source:
            found[symbol.name, symbol.value] = source
    return found


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _split(
    atom: Atom, rows: Sequence[link_map.InputSection]
) -> Iterator[tuple[int, link_map.InputSection | None]]:
    at, end = atom.address, atom.address + atom.size
    while at < end:
        place = bisect.bisect_right(rows, at, key=lambda row: row.address)
        row = (
            rows[place - 1]
            if place and at < rows[place - 1].address + rows[place - 1].size
            else None
        )
        edges = [each.address for each in rows[place : place + 1]]
        edges += [row.address + row.size] if row else []
        stop = end if atom.symbol else min([end, *edges])
        yield stop - at, row
        at = stop


def _from_debug_information(image: Image, notes: list[str]) -> dict[Atom, str]:
    sections = set(map(image.file.name, image.file.headers))
    if sections.isdisjoint((".debug_info", ".zdebug_info", ".gnu_debuglink")):
        return {}
    if not (tools := toolchain.installed("llvm-symbolizer")):
        notes.append("Reading debug information needs llvm-symbolizer. Debian has it in llvm.")
        return {}
    newest = max(tools, key=lambda path: [*map(int, re.findall(r"\d+", os.path.realpath(path)))])
    atoms = [atom for atom in image.atoms if atom.symbol]
    with tempfile.NamedTemporaryFile("w", prefix="compiler-opt-") as questions:
        questions.writelines(f"{'CODE' if a.is_code else 'DATA'} {a.address:#x}\n" for a in atoms)
        questions.flush()
        # Its JSON leaves out the file of data.
        tool = [newest, "--no-demangle", "--no-debuginfod", f"--obj={image.path}"]
        try:
            done = process.run(["/bin/sh", "-c", 'exec "$@" <"$0"', questions.name, *tool])
        except process.ToolError as error:
            raise errors.Error(
                f"the debug information of {image.path} cannot be read: {error}"
            ) from None
    # An answer's last line is the place of the data, or of the outermost function.
    answers = done.stdout.decode(errors="replace").split("\n\n")
    paths = (re.sub(r"(:[\d?]+)+$", "", answer.rpartition("\n")[2]) for answer in answers)
    return {a: os.path.normpath(p) for a, p in zip(atoms, paths, strict=False) if p.strip("?")}


def _shortened(paths: set[str]) -> dict[str, str]:
    """From the project's root, so that two checkouts agree and no page shows a home directory."""
    absolute = [path for path in paths if os.path.isabs(path)]
    own = [path for path in absolute if not path.startswith(_OF_THE_SYSTEM)]
    own = list(filter(os.path.exists, own)) or own
    root = os.path.commonpath(list(map(os.path.dirname, own))) + "/" if own else "//"
    return {
        path: path.removeprefix(root)
        if path.startswith(root)
        else "/".join([part for part in path.split("/") if part.strip(".")][-_PARTS_SHOWN:])
        for path in paths
    }
