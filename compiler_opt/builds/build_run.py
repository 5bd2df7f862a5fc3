"""Runs the user's build once, and has clang and lld report through the environment what they do."""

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
from compiler_opt.builds import link_watch, shell
from compiler_opt.llvm import command_line, driver, toolchain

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
    """One source that clang compiled, with a command for it alone. The paths are absolute."""

    directory: str
    source: str
    output: str
    words: tuple[str, ...]  # The driver, -xLANGUAGE, the source, and flags other than -o.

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
    links: list[link_watch.SeenLink]
    driver_jobs: list[driver.Job]  # With no directory, and some may be lost: for messages only.
    untouched: list[str]  # The binaries that it left as they were.
    headers: list[Compile]  # Those that it precompiled.
    grouped: set[str]  # The sources whose command did more than compile that one.


def scratch_directory() -> tempfile.TemporaryDirectory[str]:
    """For `run`. Clang splits the variable that names it at each space."""
    parent = "/tmp" if " " in tempfile.gettempdir() else None
    return tempfile.TemporaryDirectory(prefix="compiler-opt-", dir=parent)


def run(
    command: str,
    binaries: Sequence[str],
    scratch: str,
    environment: Mapping[str, str] | None,
    *,
    seconds: float | None = None,
    packs_links: bool = True,
    edits: str = "",
) -> BuildRun:
    """`scratch` holds the links' files. The build has no plan, unless `environment` gives one.

    `edits` are for each of clang's commands, as CCC_OVERRIDE_OPTIONS takes them.
    """
    fragments, jobs = os.path.join(scratch, "compiles"), os.path.join(scratch, "jobs")
    os.mkdir(fragments)
    # Each ^ puts a word first. Without the brackets, a link with -Werror would fail.
    edits += f" ^--end-no-unused-arguments ^{fragments} ^-gen-cdb-fragment-path"
    edits += " ^--start-no-unused-arguments"
    theirs = os.environ.get("CCC_OVERRIDE_OPTIONS", "").removeprefix("#")
    before = list(map(_stamp, binaries))
    with link_watch.LinkWatch(scratch, binaries) as watch:
        variables = {
            **_PLAIN_BUILD,
            **(environment or {}),
            **(watch.environment if packs_links else {}),
            "CCC_OVERRIDE_OPTIONS": f"# {theirs} {edits}",
            "CC_PRINT_OPTIONS": "1",
            "CC_PRINT_OPTIONS_FILE": jobs,
        }
        if failure := shell.run(command, variables, seconds):
            printed = failure.printed and f" It printed:\n{failure.printed}"
            raise BuildError(
                f"--build_command {failure.ending}. Make it succeed when run from "
                f"{shlex.quote(os.getcwd())}.{printed}"
            )
    untouched = [path for path, old in zip(binaries, before, strict=True) if _stamp(path) == old]
    steps = _compiles(fragments)
    headers = [step for step in steps if step.output.endswith((".pch", ".gch"))]
    # The fragment of a run with -M has neither that flag nor -c.
    steps = [step for step in steps if not step.is_temporary or step.output.endswith(".o")]
    return BuildRun(
        steps, watch.links, _driver_jobs(jobs), untouched, headers, _grouped(fragments, steps)
    )


def _grouped(fragments: str, steps: Sequence[Compile]) -> set[str]:
    sources = {step.source for step in steps if step.is_temporary}
    for entry in os.scandir(fragments):
        lines = files.read_text(entry.path, errors.CorpusError).split("\n")
        together = {step.source for step in map(_read_line, lines) if step} if lines[2:] else set()
        sources |= together if len(together) > 1 else set()
    return sources


def _stamp(path: str) -> tuple[int, int] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns


def _compiles(fragments: str) -> list[Compile]:
    entries = sorted(os.scandir(fragments), key=lambda e: (e.stat().st_mtime_ns, e.name))
    steps = list(filter(None, (_read_fragment(entry.path) for entry in entries)))
    # As with -save-temps, a compile may take several steps. The last has its output.
    following = {step.source: step.output for step in steps}
    intermediate, compiles = {step.output for step in steps}, []
    for step in (step for step in steps if step.source not in intermediate):
        outputs = [step.output]
        while (output := following.get(outputs[-1])) and output not in outputs:
            outputs.append(output)
        compiles.append(step._replace(output=outputs[-1]))
    return compiles


def _read_fragment(path: str) -> Compile | None:
    # A second line is the command's next source, which has a file of its own too.
    return _read_line(files.read_text(path, errors.CorpusError).partition("\n")[0])


def _read_line(line: str) -> Compile | None:
    text = _ESCAPE.sub(_json_escape, line)
    try:
        record = json.loads(text.rstrip().removesuffix(","))
    except ValueError:
        return None  # Clang was killed while it wrote this.
    texts = record["directory"], record["file"], record.get("output", "-"), *record["arguments"]
    directory, source, output, executable, *words = map(files.native, texts)
    source = files.absolute(directory, source)
    if output in ("-", os.devnull) or _PROBE.search(source) or _PROBE.search(directory + "/"):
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


def _driver_jobs(path: str) -> list[driver.Job]:
    lines = files.read_text(path, errors.CorpusError).split("\n") if os.path.exists(path) else []
    commands = (command_line.split_quoted(line) for line in lines if line.startswith(' "'))
    return [driver.Job(words[0], tuple(words[1:])) for words in commands if words]
