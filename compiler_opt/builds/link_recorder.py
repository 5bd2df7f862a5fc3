"""Runs a build's linker so that it leaves a record: its map, its output and what it read.

The build may go on to strip the output or delete the inputs, so those are copied at once.
"""

from __future__ import annotations

import collections
import json
import os
import re
import shutil
import subprocess
import sys
import time

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import command_line, toolchain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

VARIABLE = "_COMPILER_OPT_RECORDS"
EXACT = "_COMPILER_OPT_EXACT"  # Set if the output must be the same as without us, byte for byte.
_STARTED, _INPUTS, _DESCRIPTION = "started", "inputs", "link.json"
# With these the user's link cannot leave a whole record, or would not do all that it was asked to.
_IN_THE_WAY = re.compile(
    r"-[sxM]|--?(strip-all|discard-all|print-map|cref)"
    r"|(--?(?:retain-symbols-file|oformat|dependency-file|why-extract|lto-obj-path))(=.*)?",
    re.S,
)
_MAP = re.compile(r"--?Map(?:=(.*))?", re.S)
_OUTPUT = re.compile(r"-o|--output(?:=(.*))?", re.S)


_LINK = collections.namedtuple("_LINK", "record command directory output inputs seconds gcc")


class Link(_LINK):
    """A link that succeeded, and the directory of its record.

    `inputs` says where each file that it read is now, by the real path that it had. `gcc` is the
    driver that ran it, if it is that one.
    """

    def file(self, name: str) -> str:
        """The record's "binary", its "map", or "extracted", which lists archives' members."""
        return os.path.join(self.record, name)

    @property
    def lto_objects(self) -> list[str]:
        names = sorted(name for name in os.listdir(self.record) if name.startswith("code"))
        return [path for path in map(self.file, names) if os.path.getsize(path)]

    @property
    def is_lld(self) -> bool:
        return _is_lld(self.command)

    @property
    def is_partial(self) -> bool:
        return not {"-r", "-i", "--relocatable", "-Ur"}.isdisjoint(self.command)


def prepare(records: str) -> dict[str, str]:
    """Makes the directory for one build's records. Returns the variable that names it."""
    os.makedirs(os.path.join(records, _INPUTS))
    files.write_atomically(os.path.join(records, _STARTED), b"")
    return {VARIABLE: records}


def read(records: str) -> list[Link]:
    """In the order in which the links started."""
    places = (os.path.join(records, name) for name in sorted(os.listdir(records)))
    return [
        Link(place, **files.read_json(path, errors.Error))
        for place in places
        if os.path.exists(path := os.path.join(place, _DESCRIPTION))
    ]


def _is_lld(command: Sequence[str]) -> bool:
    return "lld" in os.path.basename(os.path.realpath(command[0])) or command[1:2] == ["ld.lld"]


def _value(option: re.Pattern[str], words: Sequence[str]) -> str:
    """The last that an option is given, joined to it or after it."""
    matches = zip(map(option.fullmatch, words), [*words[1:], ""], strict=True)
    return ["", *(match[1] or following for match, following in matches if match)][-1]


def quiet(words: Sequence[str]) -> list[str]:
    """A link's command, less what strips its output or writes other files."""
    kept, rest = [], iter(words)
    for word in rest:
        if not (match := _IN_THE_WAY.fullmatch(word)):
            kept.append(word)
        elif match[2] and not match[3]:
            next(rest, None)
    return kept


class _Recorder:
    def __init__(self, command: Sequence[str], directory: str, records: str) -> None:
        self._given, self._directory, self._records = list(command), directory, records
        self._command = command_line.expand_response_files(command, directory)
        self._output = os.path.join(directory, _value(_OUTPUT, self._command) or "a.out")
        self._place = os.path.join(records, f"{time.time_ns():020}-{os.getpid()}")
        self._started = time.monotonic()
        os.mkdir(self._place)

    def _flags(self) -> list[str]:
        flags = [f"--dependency-file={self._place}/dependencies"]
        if _is_lld(self._command):
            # A cache that answers for a backend writes no object.
            flags += [f"--why-extract={self._place}/extracted", "--thinlto-cache-dir="]
            return [*flags, f"--lto-obj-path={self._place}/code"]
        if any(word.endswith("LLVMgold.so") for word in self._command):
            flags.append(f"-plugin-opt=obj-path={self._place}/code")
        return flags

    def link(self) -> int:
        """Runs the user's link, and returns its status."""
        own_map = _value(_MAP, self._command)
        is_hindered = any(map(_IN_THE_WAY.fullmatch, self._command))
        flags = self._flags() if own_map else [*self._flags(), f"-Map={self._place}/map"]
        command = self._given if is_hindered else [*self._given, *flags]
        if status := subprocess.call(command, close_fds=False):
            return status
        if is_hindered or own_map and not os.path.isfile(own_map):
            self.link_aside()
        elif os.path.isfile(self._output):
            shutil.copyfile(self._output, f"{self._place}/binary")
            if own_map:
                shutil.copyfile(own_map, f"{self._place}/map")
            self._describe()
            # Asked for ThinLTO's objects, lld adds an empty one, which shows in the symbol table.
            if os.environ.get(EXACT) and os.path.exists(f"{self._place}/code1"):
                return subprocess.call(self._given, close_fds=False)
        return 0

    def link_aside(self) -> None:
        """Links again, into the record alone."""
        outputs = [*self._flags(), f"-Map={self._place}/map", "-o", f"{self._place}/binary"]
        command = [*quiet(self._command), *outputs]
        if not subprocess.run(command, cwd=self._directory, capture_output=True).returncode:
            self._describe()

    def _describe(self) -> None:
        if not os.path.exists(path := f"{self._place}/dependencies"):
            return  # It printed its version, say.
        # lld escapes names as make wants, and GNU's linkers do not.
        rule = os.fsdecode(files.read_bytes(path)).partition("\n\n")[0]
        names = [line.removesuffix(" \\").strip() for line in rule.split("\n")[1:]]
        if _is_lld(self._command):
            names = [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]
        paths = (os.path.realpath(os.path.join(self._directory, name)) for name in names)
        description = {
            "command": self._command,
            "seconds": time.monotonic() - self._started,
            "directory": self._directory,
            "gcc": toolchain.which(os.environ.get("COLLECT_GCC", "")) or "",
            "output": os.path.realpath(self._output),
            "inputs": {path: self._preserve(path) for path in paths if os.path.isfile(path)},
        }
        content = json.dumps(description).encode()
        files.write_atomically(os.path.join(self._place, _DESCRIPTION), content)

    def _preserve(self, path: str) -> str:
        """Copies what this build made, once. A thin archive finds its members from its place."""
        status, started = os.stat(path), os.stat(os.path.join(self._records, _STARTED))
        with open(path, "rb") as file:
            if status.st_ctime_ns < started.st_mtime_ns or file.read(8) == b"!<thin>\n":
                return path
            name = f"{status.st_ino}-{status.st_ctime_ns}-{status.st_size}"
            if not os.path.exists(copy := os.path.join(self._records, _INPUTS, name)):
                file.seek(0)
                with files.replacing(copy) as target:
                    shutil.copyfileobj(file, target)
        return copy


def replay(command: Sequence[str], directory: str, records: str) -> None:
    """Records a link that has run already, if its inputs are still there."""
    _Recorder(command, directory, records).link_aside()


def main() -> None:
    """What the interposer runs in a linker's place."""
    command, records = sys.argv[1:], os.environ.pop(VARIABLE)
    is_other_format = "lld" in os.path.basename(command[0]) and not (
        "ld.lld" in command[0] or command[1:3] == ["-flavor", "gnu"]
    )
    has_inputs = any(os.path.isfile(word.removeprefix("@")) for word in command[1:])
    if is_other_format or not has_inputs or "wasm-ld" in command[0] or not os.path.isdir(records):
        os.execv(command[0], command)
    status = _Recorder(command, os.getcwd(), records).link()
    sys.exit(status if status >= 0 else 128 - status)
