"""Runs a linker so that it leaves a `LinkRecord`.

The interposer starts `main` in each linker's place. Where it cannot, `link_watch.py` notices an
lld as it starts, and has a `Recorder` run the same link aside.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import link_record, overflow
from compiler_opt.llvm import cc1, command_line, gcc, process, toolchain

VARIABLE = "_COMPILER_OPT_RECORDS"
EXACT = "_COMPILER_OPT_EXACT"  # Set if the output must be the same as without us, byte for byte.
_STARTED, _INPUTS = "started", "inputs"
_OTHER_PACKS_KEPT = 16
# By their names in a record, the flags for the files that a link may write for the build too.
_LISTINGS = {"map": "-Map", "dependencies": "--dependency-file"}
_OTHER_FORMAT = re.compile(r"ld64|lld-link|wasm-ld")


def prepare(records: str, binaries: Sequence[str]) -> None:
    """Makes the directory for the records of one build, which is to make `binaries`."""
    os.makedirs(os.path.join(records, _INPUTS))
    paths = [*binaries, *map(os.path.realpath, binaries)]
    files.write_json(os.path.join(records, _STARTED), list(map(os.path.basename, paths)))


def links_elf(command: Sequence[str]) -> bool:
    """lld takes its object format from the name that it is started by, or from -flavor."""
    if command[1:2] == ["-flavor"]:
        return command[2:3] == ["gnu"]
    return not _OTHER_FORMAT.search(os.path.basename(command[0]))


def _value(flag: str, words: Sequence[str]) -> str:
    """The last that a flag is given. Linkers take it with one dash or two."""
    spelled = [word[1:] if word.startswith("--") else word for word in words]
    return cc1.value_of(spelled, "-" + flag.lstrip("-")) or ""


def _output(words: Sequence[str]) -> str:
    joined = [word[2:] for word in words if re.fullmatch(r"-o[^=]+", word)]
    return _value("-o", words) or _value("--output", words) or ["a.out", *joined][-1]


class Recorder:
    """Adds one link, which runs in `directory`, to a directory of records."""

    def __init__(self, command: Sequence[str], directory: str, records: str) -> None:
        self._given = [os.path.join(directory, command[0]), *command[1:]]
        self._directory, self._records = directory, records
        self._command = command_line.expand_response_files(self._given, directory)
        self._output = os.path.join(directory, _output(self._command))
        self._place = os.path.join(records, f"{time.time_ns():020}-{os.urandom(4).hex()}")
        self._started, self._overflow = time.monotonic(), dict[str, int]()
        os.mkdir(self._place)

    def _flags(self, listings: Iterable[str]) -> list[str]:
        flags = [f"{_LISTINGS[name]}={self._place}/{name}" for name in listings]
        if link_record.runs_lld(self._command):
            flags += [f"--why-extract={self._place}/extracted"]
            flags += [f"--reproduce={self._place}/{link_record.PACK}"]
            # A cache that answers for a backend writes no object.
            flags += [f"--lto-obj-path={self._place}/code", "--thinlto-cache-dir="]
        elif any(word.endswith("LLVMgold.so") for word in self._command):
            flags += [f"-plugin-opt=obj-path={self._place}/code"]
        elif self._has_gcc_plugin:
            flags += ["-plugin-opt=-save-temps"]
        return flags

    @property
    def _has_gcc_plugin(self) -> bool:
        return any(word.endswith(gcc.LTO_PLUGIN) for word in self._command)

    def _keep_gcc_objects(self, names: Iterable[str]) -> None:
        """Its plugin also leaves a file of arguments beside the output."""
        # Newer linkers do not list them. Under the user's own -save-temps they lie elsewhere.
        own = (os.path.join(self._place, name) for name in os.listdir(self._place))
        for number, name in enumerate(
            sorted({n for n in (*names, *own) if n.endswith(gcc.LTO_OUTPUT)})
        ):
            shutil.copyfile(os.path.join(self._directory, name), f"{self._place}/code-{number}")
        options = shlex.split(os.environ.get("COLLECT_GCC_OPTIONS", ""))
        if prefix := cc1.value_of(options, "-dumpdir"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._directory, f"{prefix}lto_wrapper_args"))

    def link(self) -> int:
        """Runs the user's link, and returns its status. What cannot be recorded still links."""
        named = {name: _value(flag, self._command) for name, flag in _LISTINGS.items()}
        own = {name: path for name, path in named.items() if path}
        is_hindered = link_record.recordable(self._command) != self._command
        flags = self._flags(name for name in _LISTINGS if name not in own)
        command = self._given if is_hindered else [*self._given, *flags]
        may_overflow = os.environ.get(overflow.VARIABLE) and not self._overflow
        variables = os.environ | ({"LANGUAGE": "C"} if may_overflow else {})
        if self._has_gcc_plugin and not is_hindered:
            variables["TMPDIR"] = self._place  # What its LTO leaves then goes with the record.
        done = subprocess.run(command, stderr=subprocess.PIPE, close_fds=False, env=variables)
        if done.returncode and may_overflow and self._make_room(os.fsdecode(done.stderr)):
            return self.link()
        if done.returncode and any(os.fsencode(flag) in done.stderr for flag in flags):
            return subprocess.call(self._given, close_fds=False)  # It is too old for that flag.
        with contextlib.suppress(OSError):
            os.write(2, done.stderr)
        if done.returncode:
            return done.returncode
        if is_hindered or not all(map(os.path.isfile, own.values())):
            with contextlib.suppress(process.ToolError):
                self.link_aside()
        elif os.path.isfile(self._output):
            for name, path in {"binary": self._output, **own}.items():
                shutil.copyfile(path, f"{self._place}/{name}")
            self._describe({})
        # Asked for ThinLTO's objects, lld adds an empty one, which shows in the symbol table.
        if os.environ.get(EXACT) and not is_hindered and os.path.exists(f"{self._place}/code1"):
            return subprocess.call(self._given, close_fds=False)
        return 0

    def _make_room(self, printed: str) -> bool:
        missing = overflow.reported(printed)
        if command := overflow.with_room(self._command, self._directory, missing, self._place):
            self._given, self._command, self._overflow = command, command, missing
        return bool(command)

    def link_aside(self, seconds: float | None = None) -> None:
        """Links into the record alone. Raises process.ToolError."""
        outputs = [*self._flags(_LISTINGS), "-o", f"{self._place}/binary"]
        command = [*link_record.recordable(self._command), *outputs]
        command[:0] = ["env", f"TMPDIR={self._place}"] if self._has_gcc_plugin else []
        with process.Process(command, process.Limits(seconds, None), cwd=self._directory) as linker:
            # The build's own link may end first, and its temporary objects go with it.
            temporary = self._preserve([w for w in self._command if w.endswith(".o")], {})
            linker.wait()
        self._describe(temporary)

    def _describe(self, preserved: dict[str, str]) -> None:
        if not all(os.path.exists(f"{self._place}/{name}") for name in _LISTINGS):
            return  # It printed its version, say.
        # lld escapes names as make wants, and GNU's linkers do not.
        rule = os.fsdecode(files.read_bytes(f"{self._place}/dependencies")).partition("\n\n")[0]
        names = [line.removesuffix(" \\").strip() for line in rule.split("\n")[1:]]
        if link_record.runs_lld(self._command):
            names = [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]
        self._keep_gcc_objects(names)
        names = [name for name in names if not name.endswith((gcc.LTO_OUTPUT, ".debug.temp.o"))]
        record = link_record.LinkRecord(
            self._place,
            self._command,
            self._directory,
            os.path.realpath(self._output),
            self._preserve(names, preserved),
            time.monotonic() - self._started,
            toolchain.which(os.environ.get("COLLECT_GCC", "")) or "",
            self._overflow,
        )
        files.write_json(record.file(link_record.DESCRIPTION), record._asdict())
        self._drop_packs(record)

    def _preserve(self, names: list[str], known: dict[str, str]) -> dict[str, str]:
        """Where each file is kept, by its real path. One that is gone must be in `known`."""
        inputs = {}
        for path in (os.path.realpath(os.path.join(self._directory, name)) for name in names):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                inputs[path] = known.get(path) or self._copy_if_fresh(path)
        return inputs

    def _copy_if_fresh(self, path: str) -> str:
        """Copies what this build made, once. A thin archive finds its members from its place."""
        status, started = os.stat(path), os.stat(os.path.join(self._records, _STARTED))
        if status.st_ctime_ns < started.st_mtime_ns:
            return path
        with open(path, "rb") as file:
            if file.read(8) == b"!<thin>\n":
                return path
            name = f"{status.st_ino}-{status.st_ctime_ns}-{status.st_size}"
            if not os.path.exists(copy := os.path.join(self._records, _INPUTS, name)):
                file.seek(0)
                with files.replacing(copy) as target:
                    shutil.copyfileobj(file, target)
        return copy

    def _drop_packs(self, record: link_record.LinkRecord) -> None:
        """Packs are large, and only an LTO link that may have made a named binary needs one."""
        spare = [record]
        if record.lto_objects:
            names = files.read_json(os.path.join(self._records, _STARTED), errors.Error)
            every = link_record.read_all(self._records)
            others = [r for r in every if r.lto_objects and os.path.basename(r.output) not in names]
            spare = others[:-_OTHER_PACKS_KEPT]  # The build may yet copy or strip a late one.
        for each in spare:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(each.file(link_record.PACK))


def main() -> None:
    """What the interposer runs in a linker's place."""
    command, records = sys.argv[1:], os.environ.pop(VARIABLE)
    has_inputs = any(os.path.isfile(word.removeprefix("@")) for word in command[1:])
    if not (links_elf(command) and has_inputs and os.path.isdir(records)):
        os.execv(command[0], command)
    os.environ.pop("LLD_REPRODUCE", None)  # Or the watch would record this link too.
    status = Recorder(command, os.getcwd(), records).link()
    sys.exit(status if status >= 0 else 128 - status)
