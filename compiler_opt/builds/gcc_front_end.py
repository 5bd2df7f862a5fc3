"""Asks gcc about one of a build's compiles, and writes none of that compile's files."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from compiler_opt.builds import front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import process

_STATE = re.compile(r"^  (-[\w=+-]+)\S*[ \t]+(\S+)$", re.M)
_SYMBOL = re.compile(r"^(\S+)/\d+ \(.*\n((?:  .*\n)+)", re.M)


class Symbol(NamedTuple):
    """A function or a variable that a source defines."""

    is_function: bool
    is_used: bool  # Whether it is emitted though nothing refers to it.


def states(step: Compile) -> Mapping[str, str]:
    """By each flag and --param that gcc knows, its value. Raises process.ToolError.

    A flag that is on or off is listed without `no-`, as "[enabled]" or "[disabled]".
    """
    kinds = ("common", "optimizers", "params", "target")
    return dict(_STATE.findall(_ask(step, "-Q", *(f"--help={kind}" for kind in kinds))))


def passes(step: Compile) -> set[str]:
    """Those that its gcc has, unless its flags turn them off. Raises process.ToolError."""
    return set(re.findall(r"^\s*(\S+)\s*:\s+ON$", _ask(step, "-fdump-passes"), re.M))


def machine(step: Compile) -> str:
    """The target's triple. Raises process.ToolError."""
    return _ask(step, "-dumpmachine").strip()


def _ask(step: Compile, *question: str) -> str:
    chosen = (word for word in step.words if re.fullmatch(r"-([Ofm].*|-param=.*)", word))
    quiet = tuple(word for word in front_end.writing_nothing([*chosen]) if "-map=" not in word)
    return _answer(step.directory, (*step.words[:2], *quiet, *question))


@functools.lru_cache(maxsize=256)
def _answer(directory: str, command: tuple[str, ...]) -> str:
    """Most compiles of a build have the same flags. The words that are read must be English."""
    empty = ("-S", os.devnull, "-o", os.devnull)
    done = process.run(["env", "LC_ALL=C", *command, *empty], cwd=directory)
    return os.fsdecode(bytes(done.stdout + done.stderr))


def symbols(step: Compile) -> dict[str, Symbol]:
    """From the table that gcc has before it optimises. Raises process.ToolError."""
    flags = ("-S", "-flto", "-fno-fat-lto-objects", "-fdump-ipa-cgraph=stdout")
    dump = os.fsdecode(front_end.run(step, flags, os.devnull))
    table = dump.partition("Initial Symbol table:")[2].partition("Removing unused symbols")[0]
    return {
        name.lstrip("*"): Symbol("Type: function" in about, " force_output" in about)
        for name, about in _SYMBOL.findall(table)
        if " definition" in about.partition("\n")[0]
    }
