"""The source file and the library that each of a binary's bytes came from."""

from __future__ import annotations

import bisect
import collections
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm import link_map
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.explain import source_lines

UNKNOWN, OWN, LINKER, MERGED = "(unknown)", "(no library)", "(the linker)", "(merged by LTO)"
_OF_LTO = re.compile(r"\.lto\.|lto-llvm-|\.ltrans\d*\.|ld-temp\.o$|/code\d*$")
OF_THE_SYSTEM = ("/usr/", "/opt/", "/lib/")
_OF_TOOLCHAIN = re.compile(
    r"(^|/)(lib(c|g|m|m-[\d.]+|gcc(_eh)?|nosys|(std|sup)?c\+\+(abi)?|unwind|clang_rt\.[\w-]+)(_nano)?\.a\("
    r"|[Sr]?crt\w*\.o$)"
)
# GNU ld's map lists what the linker makes as a section of the first input.
_MADE_BY_LINKER = re.compile(
    r"\.(interp|dyn\w+|hash|gnu\.(hash|version\w*)|rel[ar]?\.\w+|i?(plt|got)(\.\w+)?|eh_frame_hdr"
    r"|note\.gnu\.[\w-]+|glue_7t?|v4_bx|vfp11_veneer|.*\.__stub|.*\.stub)"
)
# Since binutils 2.41 it puts all merged strings in the first such section, which so grows.
_RESIZED = re.compile(r" 0x([0-9a-f]+) +0x([0-9a-f]+) \S.*\n +0x([0-9a-f]+) \(")
_PARTS_SHOWN = 4


class Piece(NamedTuple):
    """All of an atom, or the part of an unnamed one that came from one `row` of the map."""

    atom: Atom
    address: int
    size: int
    file: str
    library: str
    row: link_map.InputSection | None

    @property
    def member(self) -> str:
        """ARCHIVE(MEMBER), if it came from one."""
        return self.row.file if self.row and self.row.file.endswith(")") else ""

    @property
    def is_of_toolchain(self) -> bool:
        return bool(self.row and _OF_TOOLCHAIN.search(self.row.file))


def pieces(
    image: Image, map_text: str, notes: list[str]
) -> tuple[list[Piece], Callable[[str], str]]:
    """With what shortens a path as their files are.

    Debug information names a file best, then the map, and then the table of symbols.
    """
    sources, rows = _from_debug_information(image, notes), _rows(map_text)
    parts = [
        (atom, address, size, row)
        for atom in image.atoms
        for address, size, row in _split(atom, rows[atom.source.output])
    ]
    by_input: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for atom, _, size, row in parts:
        if row and atom in sources and not _OF_LTO.search(row.file):
            by_input[row.file][sources[atom]] += size
    members = (
        each.removesuffix(")").rpartition("(") for each in link_map.extracted_members(map_text)
    )
    archives = {_stem(member): os.path.basename(path) for path, _, member in members}
    found, table_files = [], _from_symbol_table(image)
    for atom, address, size, row in parts:
        name = row.file if row else ""
        archive, _, member = (
            name.removesuffix(")").rpartition("(") if name[-1:] == ")" else ("", "", name)
        )
        listed = table_files.get((atom.symbol, atom.address), "")
        file = sources.get(atom) or "".join(each for each, _ in by_input[name].most_common(1))
        if _OF_LTO.search(name):
            file, library = file or MERGED, archives.get(_stem(file), MERGED)
        elif map_text and not name:
            file, library = file or LINKER, LINKER
        elif name:
            library = os.path.basename(archive) or OWN
            file = file or (f"{library}/{member}" if archive else member)
        else:
            file, library = (
                file or (MERGED if _OF_LTO.search(listed) else listed or UNKNOWN),
                UNKNOWN,
            )
        found.append(Piece(atom, address, size, file, library, row))
    files = {piece.file for piece in found}
    shorten = functools.partial(_shortened, _root(files))
    shown = {file: shorten(file) for file in files}
    return [piece._replace(file=shown[piece.file]) for piece in found], shorten


def _rows(map_text: str) -> dict[str, list[link_map.InputSection]]:
    """By output section and address, less what the linker made, which belongs to no file."""
    resized = ([int(n, 16) for n in numbers] for numbers in _RESIZED.findall(map_text))
    grown = {address for address, size, before in resized if size > before}
    rows = collections.defaultdict(list)
    for row in sorted(link_map.input_sections(map_text), key=lambda row: row.address):
        is_merged = row.address in grown and re.search(r"\.(str|cst)\d", row.name)
        is_made = row.file.startswith(("<", "linker stubs")) or _MADE_BY_LINKER.fullmatch(row.name)
        if row.size and not is_merged and not is_made:
            rows[row.output].append(row)
    return rows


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
) -> Iterator[tuple[int, int, link_map.InputSection | None]]:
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
        yield at, stop - at, row
        at = stop


def _from_debug_information(image: Image, notes: list[str]) -> dict[Atom, str]:
    if source_lines.has_debug_information(image) and not source_lines.symbolizer():
        notes.append("Reading debug information needs llvm-symbolizer. Debian has it in llvm.")
    atoms = [atom for atom in image.atoms if atom.symbol]
    answers = source_lines.of(image, [(atom.address, atom.is_code) for atom in atoms])
    return {atom: lines[-1].path for atom, lines in zip(atoms, answers, strict=True) if lines}


def _root(paths: set[str]) -> str:
    """The project's directory, with its last slash."""
    own = [path for path in paths if os.path.isabs(path) and not path.startswith(OF_THE_SYSTEM)]
    own = list(filter(os.path.exists, own)) or own
    return os.path.commonpath(list(map(os.path.dirname, own))) + "/" if own else "//"


def _shortened(root: str, path: str) -> str:
    """From the project's root, so that two checkouts agree and no page shows a home directory."""
    if path.startswith(root):
        return path.removeprefix(root)
    return "/".join([part for part in path.split("/") if part.strip(".")][-_PARTS_SHOWN:])
