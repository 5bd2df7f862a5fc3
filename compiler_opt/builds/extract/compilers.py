"""Finds the compiler at the start of a command, behind whatever wraps it."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds.extract.compile_database import Entry
from compiler_opt.llvm import cc1, driver, process, toolchain
from compiler_opt.llvm.command_line import WRAPPERS, is_assignment

COMPILER_NAME = re.compile(
    r"(?:(?P<target>.+)-)?(?:clang|gcc|cc|(?:clang|g|c)\+\+)(?:-[\d.]+)?(?:-posix|-win32)?(?:\.exe)?"
)


class Launch(NamedTuple):
    """How an entry starts its compiler."""

    start: tuple[str, ...]  # Variables, wrappers and the compiler.
    arguments: tuple[str, ...]
    name: str  # The compiler, as the entry has it.
    clang: str | None = None  # The executable that does the work, if that is a clang.
    target: str | None = None  # What that clang compiles for by default.
    bypassed: str = ""  # A wrapper that is left out, because it did not get through to clang.


class Recogniser:
    """Tries the start of a command on an empty file, once for each directory.

    A wrapper is asked about the real files only if it passed that dry run on to clang and touched
    nothing beside them. One that deletes or edits objects, as libtool does, would harm the build.
    """

    def __init__(self) -> None:
        self._trials: dict[tuple[tuple[str, ...], str], driver.Job | None] = {}
        self._lock = threading.Lock()

    def launch(self, entry: Entry) -> Launch:
        words = list(entry.words)
        named = _named_compiler(words, entry.source)
        source = os.path.basename(entry.source)
        leading = itertools.takewhile(
            lambda word: not word.startswith(("-", "@")) and os.path.basename(word) != source, words
        )
        # A compiler of an unknown name is the first word after which options are understood.
        ends = [named] if named is not None else range(len(list(leading)))
        ends = [end for end in ends if not _is_skipped(words[end])]
        if not ends:
            raise errors.CorpusError("its command names no compiler")
        for end in ends:
            if launched := self._try(words[:end], words[end:], entry.directory):
                return launched
        prefix, rest = words[: ends[0]], words[ends[0] :]
        essential = list(filter(is_assignment, prefix))
        wrappers = [word for word in prefix if not _is_skipped(word)]
        if wrappers and os.path.basename(wrappers[-1]) == "zig":  # A compiler of two words.
            essential.append(wrappers.pop())
        if wrappers and (launched := self._try(essential, rest, entry.directory)):
            return launched._replace(bypassed=wrappers[0])
        return Launch(_start(essential, rest[0]), tuple(rest[1:]), rest[0])

    def _try(self, prefix: list[str], rest: list[str], directory: str) -> Launch | None:
        start = _start(prefix, rest[0])
        with self._lock:
            if (start, directory) not in self._trials:
                self._trials[start, directory] = _dry_run(start, directory)
        job = self._trials[start, directory]
        if job is None:
            return None
        clang = os.path.normpath(os.path.join(directory, job.executable))
        # The name that the user knows, and that an upgrade keeps, if it is the same program.
        if (known := toolchain.which_from(rest[0], directory)) and files.is_same_file(known, clang):
            clang = known
        return Launch(start, tuple(rest[1:]), rest[0], clang, cc1.value_of(job.options, "-triple"))


def _is_skipped(word: str) -> bool:
    return is_assignment(word) or os.path.basename(word) in WRAPPERS


def _named_compiler(words: Sequence[str], source: str) -> int | None:
    """The index of the first word that is named like a compiler, or the last of a run of them."""
    named = None
    for index, word in enumerate(words):
        name = os.path.basename(word)
        is_value = index > 0 and words[index - 1] in ("-x", "-o", "-I")
        if COMPILER_NAME.fullmatch(name) and not (word[0] == "-" or is_value or _is_skipped(word)):
            named = index
        elif named is not None or word == "-c" or name == os.path.basename(source):
            break
    return named


def _start(prefix: Sequence[str], compiler: str) -> tuple[str, ...]:
    kept = [w for w in prefix if is_assignment(w) or os.path.basename(w) not in WRAPPERS]
    return (*(["env"] if kept and is_assignment(kept[0]) else []), *kept, compiler)


def _dry_run(start: Sequence[str], directory: str) -> driver.Job | None:
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as scratch:
        source, output = os.path.join(scratch, "empty.c"), os.path.join(scratch, "empty.o")
        for path in (source, output):
            open(path, "w").close()
            os.utime(path, (0, 0))
        try:
            jobs = driver.jobs(start, ["-w", "-c", source, "-o", output], directory)
        except process.ToolError:
            return None
        left = {
            name.path: name.stat(follow_symlinks=False).st_mtime for name in os.scandir(scratch)
        }
    if left != {source: 0, output: 0} or not jobs or jobs[-1].output != output:
        return None
    return next((job for job in jobs if job.is_cc1), None)
