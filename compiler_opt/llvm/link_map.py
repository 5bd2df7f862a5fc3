"""Reads the map that lld, GNU ld or gold writes: where each input section went."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_LLD_HEAD = re.compile(r" *VMA +LMA +Size +Align +Out +In +Symbol")
_LLD_ROW = re.compile(r"^ *([0-9a-f]+) +[0-9a-f]+ +([0-9a-f]+) +\d+ ( *)(.*)$", re.M)
_LLD_INDENT = 8
# Headings are translated. GNU ld's sections follow its table of memory, which ends with this row.
_GNU_HEAD = re.compile(r"^\*default\* .*", re.M)
# A long name has a line to itself.
_GNU_ROW = re.compile(
    r"^(?P<output>[^\s(]+)(?=\n? +0x|$)"
    r"|^ (?P<name>[^\s*]\S*)\s+0x(?P<address>[0-9a-f]+) +0x(?P<size>[0-9a-f]+) (?P<file>\S.*)$"
    r"|^ +0x[0-9a-f]+ {8,}(?P<statement>.*=.*)$",
    re.M,
)
_GNU_MEMBER = re.compile(r"^(\S.*?(?<! )\([^()\n]+\))(?:\s|$)", re.M)
_ASSIGNED = re.compile(r"(?:\w+ ?\( ?)?([A-Za-z_][\w.$]*) ?= ?(?:\.|ABSOLUTE|ALIGN)")


class InputSection(NamedTuple):
    """Where one section of one input went."""

    file: str  # A path, or ARCHIVE(MEMBER).
    name: str
    address: int
    size: int
    output: str
    after: str  # The last symbol that the script set before it in `output`, if any.


def input_sections(text: str) -> list[InputSection]:
    """A map's input sections, in its order. Empty for another linker's format."""
    return list(_of_lld(text) if _LLD_HEAD.match(text) else _of_gnu(text))


def output_sections(text: str) -> set[tuple[int, int]]:
    """The address and size of each of a map's output sections."""
    if _LLD_HEAD.match(text):
        rows = [(at, size) for at, size, indent, _ in _LLD_ROW.findall(text) if not indent]
    else:
        rows = re.findall(r"^\S+\s+0x([0-9a-f]+) +0x([0-9a-f]+)", text, re.M)
    return {(int(address, 16), int(size, 16)) for address, size in rows}


def extracted_members(text: str) -> list[str]:
    """What a map of GNU's says that the link took from archives, if only to discard it."""
    after_first_heading = text.partition("\n\n")[2].partition("\n\n")[0]
    return _GNU_MEMBER.findall(after_first_heading)


def _assigned(statement: str) -> str:
    return match[1] if (match := _ASSIGNED.match(statement)) else ""


def _of_lld(text: str) -> Iterator[InputSection]:
    output = after = ""
    for address, size, indent, rest in _LLD_ROW.findall(text):
        if not indent:
            output, after = rest, ""
        elif len(indent) == _LLD_INDENT:
            file, separator, name = rest.rpartition(":(")
            if separator:
                yield InputSection(file, name[:-1], int(address, 16), int(size, 16), output, after)
            else:
                after = _assigned(rest) or after


def _of_gnu(text: str) -> Iterator[InputSection]:
    output = after = ""
    head = _GNU_HEAD.search(text)
    for row in _GNU_ROW.finditer(text, head.end() if head else 0):
        if row["output"]:
            output, after = row["output"], ""
        elif row["statement"]:
            after = _assigned(row["statement"]) or after
        elif output not in ("", "/DISCARD/"):
            address, size = int(row["address"], 16), int(row["size"], 16)
            yield InputSection(row["file"], row["name"], address, size, output, after)
