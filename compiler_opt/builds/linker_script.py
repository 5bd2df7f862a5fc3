"""Which input sections a linker script picks out, as opposed to taking them with their kind.

The map says where everything went, but not why. Only the patterns are read here.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

_COMMENT = re.compile(r"/\*.*?\*/", re.S)
_EXCLUSION = re.compile(r"\b(EXCLUDE_FILE|INPUT_SECTION_FLAGS)\s*\([^()]*\)")
_WRAPPER = re.compile(r"\b(?:KEEP|SORT\w*|REVERSE)\s*\(((?:[^()]|\([^()]*\))*)\)")
_DESCRIPTION = re.compile(r'([^\s(){};=,"]+)"?\s*\(([^()]*)\)')
_WHOLE_FILE = re.compile(r'(?<![^\s{;"])([^\s(){};=,"]+\.(?:o|obj|a:\S*))(?=[\s};"])(?!"?\s*\()')
_KEYWORD = re.compile(r"[A-Z_0-9]+")
# A pattern for all sections of one of the compiler's own kinds.
_GENERAL = re.compile(
    r"COMMON|\.(l?text(\.(startup|exit|hot|unlikely|sorted|split))?|[ls]?(ro)?data[12]?"
    r"(\.(rel(\.ro)?(\.local)?|str[\d.]*|cst\d*))?|[lst]?bss2?|tdata|[st]common|gnu\.linkonce\.\w+"
    r"|gcc_except_table|(pre)?init_array|fini_array|[cd]tors|init|fini|eh_frame|ARM\.ex\w+)"
    r"(\.?\*)?"
)


class Script:
    """The patterns in a link's scripts. `is_whole` unless they only add to the default one."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.text = _COMMENT.sub(" ", "\n".join(texts))
        self.is_whole = not re.search(r"\bINSERT\s+(AFTER|BEFORE)\b", self.text)
        # Its words outside brackets, among which are the names of its output sections.
        self.outputs = set(re.findall(r"[\w.$]+", re.sub(r"\([^()]*\)", " ", self.text)))
        text, count = _EXCLUSION.sub(" ", self.text), 1
        while count:
            text, count = _WRAPPER.subn(r" \1 ", text)
        described = [*_DESCRIPTION.findall(text), *((f, "*") for f in _WHOLE_FILE.findall(text))]
        self._rules = [
            (_pattern(file), _pattern(section))
            for file, sections in described
            if not _KEYWORD.fullmatch(file)
            for section in sections.replace(",", " ").split()
            if file != "*" or not _GENERAL.fullmatch(section)
        ]

    def picks(self, file: str, section: str) -> bool:
        """Whether a pattern singles out a section of a file, which is named as in the map."""
        rules = [files for files, sections in self._rules if sections.match(section)]
        archive, _, member = file.removesuffix(")").rpartition("(")
        names = [member, archive, f"{archive}:{member}"]
        return any(files.match(name) for files in rules for name in names)


def _pattern(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(glob.strip('"') + ("*" if glob.endswith(":") else "")))


def lays_out(text: str) -> bool:
    """Whether a file that a linker read is a script with sections, and not a list of libraries."""
    return bool(re.search(r"\bSECTIONS\s*\{", _COMMENT.sub(" ", text)))
