"""The strings in a binary's constants and variables, and what refers to each."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from compiler_opt.base import views
from compiler_opt.binary import references
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.explain import names

# Printable ASCII and UTF-8. A shorter run is too often a number.
_TEXT = re.compile(rb"(?:[\t\n\r\x1b -~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){4,}+")
_MOST_ROWS, _MOST_LETTERS, _MOST_USERS = 500, 200, 3


class Text(NamedTuple):
    """`size` counts the zero at its end."""

    address: int
    size: int
    text: str
    atom: Atom


def find(image: Image, used: Set[int]) -> list[Text]:
    """By address. `used` has the addresses that something refers to, if those are known."""
    atoms = (atom for atom in image.atoms if _may_have_text(image, atom))
    return sorted((t for atom in atoms for t in _in(image, atom, used)), key=lambda t: t.address)


def _may_have_text(image: Image, atom: Atom) -> bool:
    header = image.outputs[atom.source.output]
    is_among_code = header.flags & elf_file.EXECUTE and not atom.symbol
    if atom.is_code or is_among_code and image.is_stripped and ".rodata" in image.outputs:
        return False
    is_description = atom.source.output.startswith(references.ONLY_DESCRIBES)
    return header.type == elf_file.PROGBITS and not is_description


def _in(image: Image, atom: Atom, used: Set[int]) -> Iterator[Text]:
    content = image.content(atom, atom.address, atom.size)
    # A variable is a string only as a whole. A table of numbers has many runs that look like one.
    if atom.symbol and not _TEXT.fullmatch(content.rstrip(b"\0")):
        return
    for match in _TEXT.finditer(content):
        start, end = match.span()
        if used and start and content[start - 1]:  # The end of a number may look like letters.
            start = next((at for at in range(start, end) if atom.address + at in used), end)
        if start < end and content[end : end + 1] == b"\0":
            text = content[start:end].decode(errors="replace")
            yield Text(atom.address + start, end - start + 1, text, atom)


def rows(texts: Sequence[Text], found: Iterable[references.Reference]) -> list[views.String]:
    """The largest. Copies of one text are one row."""
    by_text = {each.text: views.String(each.text[:_MOST_LETTERS]) for each in texts}
    for each in texts:
        by_text[each.text].bytes += each.size
        by_text[each.text].count += 1
    starts = [each.address for each in texts]
    for reference in (each for each in found if not each.target.is_code and each.user.symbol):
        place = bisect.bisect_right(starts, reference.address) - 1
        if place >= 0 and reference.address < starts[place] + texts[place].size:
            users, name = by_text[texts[place].text].users, names.shown(reference.user.name)
            if name not in users and len(users) < _MOST_USERS:
                users.append(name)
    return sorted(by_text.values(), key=lambda row: -row.bytes)[:_MOST_ROWS]
