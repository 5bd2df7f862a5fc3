"""Asks clang what a command means, wherever its flags came from."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt.llvm import cc1, process

# -### prints each job as quoted words after a space. A word may hold a line break.
_WORD = re.compile(r' "((?:[^"\\]|\\.)*)"', re.S)
_JOB = re.compile(rf"^(?:{_WORD.pattern})+$", re.S | re.M)
_ERROR = re.compile(r"^.*?\berror: (.*)", re.M)


class Job(NamedTuple):
    """One program that the driver would run: the compiler proper, an assembler or a linker."""

    executable: str
    arguments: tuple[str, ...]

    @property
    def is_cc1(self) -> bool:
        # The input comes last, after its language.
        return self.arguments[:1] == ("-cc1",) and self.arguments[-3:-2] == ("-x",)

    @property
    def input(self) -> str:
        return self.arguments[-1]

    @property
    def language(self) -> str:
        return self.arguments[-2]

    @property
    def options(self) -> list[str]:
        """A -cc1 job's arguments, less its input."""
        return list(self.arguments[1:-3])

    @property
    def output(self) -> str | None:
        return cc1.value_of(self.arguments, "-o")


def jobs(start: Sequence[str], arguments: Sequence[str], directory: str | None = None) -> list[Job]:
    """What a command would run. Nothing is compiled or written.

    `start` is the compiler with whatever wraps it. Raises ToolError if the command is refused.
    """
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as scratch:
        # Even under -###, the driver itself deletes or writes the files that these name.
        record = os.path.join(scratch, "record")
        redirected = ["-MJ", record, "--serialize-diagnostics", record, "-fno-crash-diagnostics"]
        # Without the brackets, a link with -Werror would be refused.
        quietly = "--start-no-unused-arguments", *redirected, "--end-no-unused-arguments"
        arguments = with_options(arguments, *quietly)
        done = process.run([*start, "-###", *arguments], cwd=directory)
    printed = os.fsdecode(bytes(done.stderr + done.stdout))
    ours = rf"(--start\S+ )?-MJ {re.escape(record)} --?serialize-diagnostics \S+ \S+( --end\S+)?"
    asking = re.compile(f" (-###|{ours})")  # A command that the object records must be the user's.
    return [
        job._replace(arguments=tuple(asking.sub("", word) for word in job.arguments))
        for job in printed_jobs(printed)
    ]


def printed_jobs(text: str) -> list[Job]:
    """The jobs that the driver prints for -###, or logs for CC_PRINT_OPTIONS."""
    parsed = []
    for line in _JOB.finditer(text):
        words = [re.sub(r"\\(.)", r"\1", word, flags=re.S) for word in _WORD.findall(line[0])]
        parsed.append(Job(words[0], tuple(words[1:])))
    return parsed


def with_options(arguments: Sequence[str], *options: str) -> list[str]:
    """Adds options where they override the others: last, or before a `--`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *options, *arguments[end:]]


def complaints(error: process.ToolError) -> list[str]:
    """The text of each error that clang printed."""
    return _ERROR.findall(re.sub(r"\x1b\[[\d;]*m", "", error.stderr))


def explain(error: process.ToolError) -> str:
    """A failure in one line."""
    lines = error.stderr.splitlines()
    cause = next((line for line in lines if "error" in line), "".join(lines[-1:]))
    return f"{error.reason}: {cause}" if cause else error.reason


def target_of_bitcode(clang: str, path: str) -> str | None:
    """The triple that a bitcode file was made for, if it names one."""
    # Given as an input, a module has its triple replaced without a word of what it was. Linked
    # into an empty module for a target that no program has, it is named in a warning.
    empty = ["-triple", "spir-unknown-unknown", "-x", "c", os.devnull]
    flags = ["-emit-llvm-only", "-disable-llvm-passes", "-mlink-builtin-bitcode", path]
    try:
        printed = process.run([clang, "-cc1", *empty, *flags]).stderr.decode(errors="replace")
    except process.ToolError as error:
        if "different target triples" not in error.stderr:
            raise
        printed = error.stderr  # The two may not fit together, which is found afterwards.
    match = re.search(r"different target triples: .*? is '([^']+)' whereas", printed, re.S)
    return match[1] if match else None
