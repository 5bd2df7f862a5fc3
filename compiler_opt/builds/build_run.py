"""Runs the user's build once, with an environment that makes its tools report what they do."""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import gcc_commands, link_record, link_recorder, link_watch, shell
from compiler_opt.llvm import driver, gcc, toolchain

BUILD_AFRESH = (
    "make the command build everything, as `make -B` and `cmake --build build --clean-first` do, "
    "with no cache."
)
# On a cache's hit, clang never runs.
NO_CACHES = {"CCACHE_DISABLE": "1", "BUILDCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1"}
_PLAIN_BUILD = {"COMPILER_OPT_PLAN": "", "COMPILER_OPT_POLICY": "", **NO_CACHES}
# What build systems compile to learn about the compiler.
_PROBE = re.compile(
    r"/CMakeFiles/([^/]+/CompilerId\w+|CMakeScratch|CMakeTmp|_CMakeLTOTest-\w+)/|/meson-private/"
    r"|/conftest\w*\.\w+$|^/dev/|/-$"
)
# Clang escapes its JSON as YAML, which has more escapes.
_ESCAPE = re.compile(r"\\(x[0-9A-F]{2}|U[0-9A-F]{8}|.)")
_YAML_LETTERS = {"a": 7, "v": 11, "e": 27, "N": 0x85, "_": 0xA0, "L": 0x2028, "P": 0x2029}


class BuildError(errors.CorpusError):
    """The user's build failed."""


class Compile(NamedTuple):
    """One source that was compiled, with a command for it alone. The paths are absolute."""

    directory: str
    source: str
    output: str
    words: tuple[str, ...]  # The driver, -xLANGUAGE, the source, and flags other than -o.
    gcc: str = ""  # Its release, if it is gcc and not clang.

    @property
    def is_temporary(self) -> bool:
        """Whether the same command went on to link the object, and deleted it."""
        return "-c" not in self.words

    @property
    def key(self) -> str:
        """The same for this compile in every run of the build."""
        return self.source if self.is_temporary else self.output

    @property
    def lto(self) -> str | None:
        """Which kind of LTO the object is for, "full" or "thin", if any."""
        flags = (word for word in self.words if word.partition("=")[0] in ("-flto", "-fno-lto"))
        last = ["-fno-lto", *flags][-1]
        return None if last == "-fno-lto" else "thin" if last == "-flto=thin" else "full"


class BuildRun(NamedTuple):
    """What a build did, in order."""

    compiles: list[Compile]
    links: list[link_record.LinkRecord]
    driver_jobs: list[driver.Job]  # With no directory, and some may be lost: for messages only.
    untouched: list[str]  # The binaries that it left as they were.
    headers: list[Compile]  # Those that it precompiled.
    grouped: set[str]  # The sources whose command did more than compile that one.
    by_gcc: Sequence[gcc_commands.Command] = ()

    def of_clang(self) -> BuildRun:
        """Without gcc's compiles."""
        return self._replace(compiles=[step for step in self.compiles if not step.gcc])


def scratch_directory() -> tempfile.TemporaryDirectory[str]:
    """A `scratch` for `run`, with no space in its path, at which clang would split it."""
    parent = "/tmp" if " " in tempfile.gettempdir() else None
    return tempfile.TemporaryDirectory(prefix="compiler-opt-", dir=parent)


def run(
    command: str,
    binaries: Sequence[str],
    scratch: str,
    environment: Mapping[str, str] | None,
    *,
    seconds: float | None = None,
    records_links: bool = True,
    edits: str = "",
) -> BuildRun:
    """Runs the build, with no plan unless `environment` gives one. Raises BuildError.

    The links' records go into `scratch`. Only lld's are made, by a second link, unless
    `environment` loads the interposer.
    `edits` are for each of clang's commands, as CCC_OVERRIDE_OPTIONS takes them.
    """
    fragments, jobs = os.path.join(scratch, "compiles"), os.path.join(scratch, "jobs")
    os.makedirs(fragments)
    os.makedirs(notes := os.path.join(scratch, "gcc"))
    link_recorder.prepare(records := os.path.join(scratch, "links"), binaries)
    # Each ^ puts a word first. Without the brackets, a link with -Werror would fail.
    edits += f" ^--end-no-unused-arguments ^{fragments} ^-gen-cdb-fragment-path"
    edits += " ^--start-no-unused-arguments"
    theirs = os.environ.get("CCC_OVERRIDE_OPTIONS", "").removeprefix("#")
    before = list(map(_stamp, binaries))
    with link_watch.LinkWatch(records, seconds) as watch:
        recording = {link_recorder.VARIABLE: records, **watch.environment}
        variables = {
            **_PLAIN_BUILD,
            **(environment or {}),
            **(recording if records_links else {}),
            "CCC_OVERRIDE_OPTIONS": f"# {theirs} {edits}",
            gcc_commands.VARIABLE: notes,
            "CC_PRINT_OPTIONS": "1",
            "CC_PRINT_OPTIONS_FILE": jobs,
        }
        failure, printed = shell.run(command, variables, seconds)
        if failure:
            printed = printed and f" It printed:\n{printed}"
            raise BuildError(
                f"--build_command {failure}. Make it succeed when run from "
                f"{shlex.quote(os.getcwd())}.{printed}"
            )
    untouched = [path for path, old in zip(binaries, before, strict=True) if _stamp(path) == old]
    commands = _read_fragments(fragments)
    steps = _whole_compiles([command[0] for command in commands])
    headers = [step for step in steps if step.output.endswith((".pch", ".gch"))]
    # The fragment of a run with -M has neither that flag nor -c.
    steps = [step for step in steps if not step.is_temporary or step.output.endswith(".o")]
    by_gcc = gcc_commands.read_all(notes)
    commands += (of_gcc := list(map(_gcc_compiles, by_gcc)))
    steps += (step for command in of_gcc for step in command)
    grouped = {step.source for step in steps if step.is_temporary}
    for sources in ({step.source for step in command} for command in commands):
        grouped |= sources if len(sources) > 1 else set()
    log = files.read_text(jobs, errors.CorpusError) if os.path.exists(jobs) else ""
    links = link_record.read_all(records)
    return BuildRun(steps, links, driver.printed_jobs(log), untouched, headers, grouped, by_gcc)


def _gcc_compiles(command: gcc_commands.Command) -> list[Compile]:
    release = gcc.release(command.driver)
    steps = (Compile(command.directory, *each, release) for each in command.sources())
    return [step for step in steps if _is_real(step.directory, step.source, step.output)]


def _is_real(directory: str, source: str, output: str) -> bool:
    is_probe = _PROBE.search(source) or _PROBE.search(directory + "/")
    return output not in ("-", os.devnull) and not is_probe


def _stamp(path: str) -> tuple[int, int] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns


def _read_fragments(fragments: str) -> list[list[Compile]]:
    """Oldest first, each compile and then the later ones of its command, which have files too."""
    entries = sorted(os.scandir(fragments), key=lambda e: (e.stat().st_mtime_ns, e.name))
    texts = (files.read_text(entry.path, errors.CorpusError) for entry in entries)
    commands = (list(map(_read_line, text.split("\n"))) for text in texts)
    return [list(filter(None, steps)) for steps in commands if steps[0]]


def _whole_compiles(steps: list[Compile]) -> list[Compile]:
    """As with -save-temps, a compile may take several steps. The last has its output."""
    following = {step.source: step.output for step in steps}
    intermediate, compiles = {step.output for step in steps}, []
    for step in (step for step in steps if step.source not in intermediate):
        outputs = [step.output]
        while (output := following.get(outputs[-1])) and output not in outputs:
            outputs.append(output)
        compiles.append(step._replace(output=outputs[-1]))
    return compiles


def _read_line(line: str) -> Compile | None:
    text = _ESCAPE.sub(_json_escape, line)
    try:
        record = json.loads(text.rstrip().removesuffix(","))
    except ValueError:
        return None  # The line is empty, or clang was killed while it wrote it.
    texts = record["directory"], record["file"], record.get("output", "-"), *record["arguments"]
    directory, source, output, executable, *words = map(files.native, texts)
    source = files.absolute(directory, source)
    if not _is_real(directory, source, output):
        return None
    if not {"-E", "-S", "-fsyntax-only"}.isdisjoint(words):
        return None
    del words[words.index("-o") : words.index("-o") + 2]
    if "-dumpdir" in words:  # The driver derives it from a link's output.
        del words[words.index("-dumpdir") : words.index("-dumpdir") + 2]
    start = toolchain.driver(executable)  # Clang records one word, though zig needs two.
    return Compile(directory, source, files.absolute(directory, output), (*start, *words))


def _json_escape(escape: re.Match[str]) -> str:
    code = int(escape[1][1:], 16) if escape[1][1:] else _YAML_LETTERS.get(escape[1])
    return escape[0] if code is None else json.dumps(chr(code))[1:-1]
