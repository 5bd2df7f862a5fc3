"""Links a firmware that no longer fits its memory, against larger regions, so that it can be read.

Such an image is only for measuring. It must not be run, since it would overwrite its neighbours.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from compiler_opt.base import files

VARIABLE = "_COMPILER_OPT_MAY_OVERFLOW"
# As lld and GNU ld say it, in English.
_OVERFLOWED = re.compile(r"region [`']([^']+)'(?::? overflowed by (\d+) byte|$)", re.M)
_SCRIPT = re.compile(r"(-T|-dT|--(?:default-)?script=|)(.+)", re.S)
_INCLUDE = re.compile(r'\bINCLUDE\s+(?:"([^"]+)"|([^\s;}]+))')
_COMMENT = re.compile(r"/\*.*?\*/", re.S)
_MOST_INCLUDES_DEEP = 10  # As in GNU ld.
_SPARE_BYTES = 4096  # For the search's trials, some of which are a little larger.
_AMPLE_BYTES = 1 << 24


def reported(printed: str) -> dict[str, int]:
    """By region, the bytes that a linker says do not fit. GNU ld gives 0 for a lone section."""
    return dict(sorted((name, int(count or 0)) for name, count in _OVERFLOWED.findall(printed)))


def with_room(
    command: Sequence[str], directory: str, missing: Mapping[str, int], scratch: str
) -> list[str] | None:
    """A link's command, with copies of its scripts in `scratch` whose regions are larger."""
    joined = "\0".join(command)
    places = [directory, *re.findall(r"\0(?:-L|--library-path=?)\0?([^\0]+)", joined)]
    places = [os.path.join(directory, place) for place in places]
    words = list(command)
    for at, word in enumerate(command[1:], 1):
        option, name = match.groups() if (match := _SCRIPT.fullmatch(word)) else ("", "")
        text = "" if command[at - 1] in ("-o", "-Map") else _read(name, places, 0)
        if (larger := _enlarged(text, missing)) != text:
            files.write_atomically(copy := f"{scratch}/script{at}.ld", os.fsencode(larger))
            words[at] = option + copy
    return [*words, "--no-check-sections"] if words != command else None


def _read(name: str, places: Sequence[str], depth: int) -> str:
    """A script with all that it includes. Empty for any other word of a command."""
    path = next(filter(os.path.isfile, (os.path.join(place, name) for place in places)), None)
    if not path or depth > _MOST_INCLUDES_DEEP:
        return ""
    with open(path, "rb") as file:
        if b"\0" in (start := file.read(4096)) or start.startswith(b"!<"):
            return ""
        text = _COMMENT.sub(" ", os.fsdecode(start + file.read()))
    return _INCLUDE.sub(lambda m: _read(m[1] or m[2], places, depth + 1) or m[0], text)


def _enlarged(text: str, missing: Mapping[str, int]) -> str:
    for region, count in missing.items():
        start = rf'(?<![\w.])"?{re.escape(region)}"?\s*(?:\([^()]*\))?\s*:\s*(?:ORIGIN|org|o)\s*='
        length = re.compile(rf"{start}[^{{}}]*?\b(?:LENGTH|len|l)\s*=")
        text = length.sub(
            rf"\g<0> {count + _SPARE_BYTES if count else _AMPLE_BYTES} +", text, count=1
        )
    return text
