"""The record of one of a build's links: its command, its output, its map and what it read.

A record is a directory, which `link_recorder.py` fills. It holds copies, because the build may go
on to strip the output or delete the inputs. The guards and `extract` both read it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import process

DESCRIPTION = "link.json"  # Written last, so a directory without it is no record.
PACK = "pack.tar"  # lld's own archive of an LTO link, from --reproduce.
# With these a link cannot leave a whole record, or would not do all that it was asked to.
_IN_THE_WAY = re.compile(
    r"-[sxM]|--?(strip-all|discard-all|print-map|cref)|(--?(?:retain-symbols-file|oformat"
    r"|why-extract|lto-obj-path|reproduce))(=.*)?",
    re.S,
)


class LinkRecord(NamedTuple):
    """A link that succeeded."""

    place: str  # The record's directory.
    command: list[str]  # With response files expanded.
    directory: str  # Where it ran.
    output: str
    inputs: dict[str, str]  # Where each file that it read is now, by the real path that it had.
    seconds: float
    gcc: str  # The driver that ran it, if that is gcc.
    overflow: dict[str, int]  # By region, the bytes that did not fit. See `overflow.py`.

    def file(self, name: str) -> str:
        """The record's "binary", its "map", or "extracted", which lists archives' members."""
        return os.path.join(self.place, name)

    @property
    def lto_objects(self) -> list[str]:
        names = sorted(name for name in os.listdir(self.place) if name.startswith("code"))
        return [path for path in map(self.file, names) if os.path.getsize(path)]

    @property
    def is_lld(self) -> bool:
        return runs_lld(self.command)

    @property
    def is_partial(self) -> bool:
        return not {"-r", "-i", "--relocatable", "-Ur"}.isdisjoint(self.command)

    @property
    def linker(self) -> str:
        """For an lld, its own `ld.lld`, which outlasts any symbolic link that the build made."""
        beside = os.path.join(os.path.dirname(os.path.realpath(self.command[0])), "ld.lld")
        return beside if files.is_same_file(beside, self.command[0]) else self.command[0]

    def is_fresh(self, path: str) -> bool:
        """Whether this run of the build wrote an input. Only those are copied."""
        real = os.path.realpath(path)
        return self.inputs.get(real, real) != real

    def relink(self, flags: Sequence[str], directory: str, seconds: float) -> str:
        """Links again with more flags, into an empty `directory`. Raises process.ToolError.

        A later build may have replaced the inputs, so the record's copies stand in for them.
        """
        copies = {path: copy for path, copy in self.inputs.items() if copy != path}
        for path, copy in copies.items():
            name = os.path.join(directory, os.path.basename(path))
            if os.path.basename(path).startswith("lib") and not os.path.lexists(name):
                os.symlink(copy, name)
        linker, *words = recordable(self.command)
        start = [linker, *words[: {"-flavor": 2, "ld.lld": 1}.get(words[0], 0)]]
        for at, word in enumerate(words):
            # A linker script may pick a file by its name.
            if (path := os.path.realpath(os.path.join(self.directory, word))) in copies:
                words[at] = os.path.join(directory, "inputs") + path
                if not os.path.lexists(words[at]):
                    os.makedirs(os.path.dirname(words[at]), exist_ok=True)
                    os.symlink(copies[path], words[at])
        binary = os.path.join(directory, "binary")
        command = [*start, f"-L{directory}", *words[len(start) - 1 :], *flags]
        command += [
            f"-Map={directory}/map",
            f"--dependency-file={directory}/dependencies",
            "-o",
            binary,
        ]
        process.run(command, process.Limits(seconds, None), self.directory)
        return binary


def read_all(records: str) -> list[LinkRecord]:
    """The records in a directory, in the order in which their links started."""
    places = (os.path.join(records, name) for name in sorted(os.listdir(records)))
    return [
        LinkRecord(**files.read_json(path, errors.Error))
        for place in places
        if os.path.exists(path := os.path.join(place, DESCRIPTION))
    ]


def runs_lld(command: Sequence[str]) -> bool:
    """Whether a command runs lld: under any symbolic link, or inside the bundled compiler."""
    return "lld" in os.path.basename(os.path.realpath(command[0])) or command[1:2] == ["ld.lld"]


def recordable(command: Sequence[str]) -> list[str]:
    """A link's command, less what strips its output or writes the files that a record needs."""
    kept, rest = [], iter(command)
    for word in rest:
        if not (match := _IN_THE_WAY.fullmatch(word)):
            kept.append(word)
        elif match[2] and not match[3]:
            next(rest, None)
    return kept
