"""Reads gcc's commands, which the interposer notes as each starts. Clang records its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from compiler_opt.base import files
from compiler_opt.llvm import command_line, gcc, toolchain

VARIABLE = "_COMPILER_OPT_GCC"
_TAKES_VALUE = re.compile(
    r"-([ABDILTUelouxz]|M[FQT]|X\w+|aux-info|dump(base|base-ext|dir)|wrapper|-?specs|-param"
    r"|-sysroot|i(nclude|macros|system|quote|dirafter|prefix|withprefix\w*|sysroot|multilib))"
)
_MAKES_NO_CODE = frozenset(("-E", "-S", "-M", "-MM", "-fsyntax-only", "-###"))
_LANGUAGES = {".c": "c", ".i": "cpp-output", ".ii": "c++-cpp-output"}
_LANGUAGES |= dict.fromkeys(".cc .cp .cpp .cxx .c++ .C .CPP".split(), "c++")


class Command(NamedTuple):
    """One run of the driver. `words` has its flags and inputs in their order, less -o and -x."""

    directory: str
    driver: str
    words: tuple[str, ...]
    inputs: dict[int, str]  # By its place in `words`, each one's language if it is C or C++.
    output: str  # Absolute, or empty if the command names none.

    @property
    def flags(self) -> list[str]:
        return [word for at, word in enumerate(self.words) if at not in self.inputs]

    def sources(self) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        """Each with its object, and a command for it alone."""
        for at, language in self.inputs.items():
            if language:
                stem = os.path.splitext(os.path.basename(source := self.words[at]))[0]
                # A temporary object is named here as clang names its own.
                output = self.output or f"{stem}.o" if "-c" in self.words else f"{stem}-000000.o"
                paths = (files.absolute(self.directory, each) for each in (source, output))
                yield next(paths), next(paths), (self.driver, f"-x{language}", source, *self.flags)


def read_all(notes: str) -> list[Command]:
    """Those in a directory that made code, oldest first."""
    entries = sorted(os.scandir(notes), key=lambda entry: (entry.stat().st_mtime_ns, entry.name))
    fields = (os.fsdecode(files.read_bytes(entry.path)).split("\0")[:-1] for entry in entries)
    commands = (parse(each[0], each[1:]) for each in fields if len(each) > 2)
    return [
        each
        for each in commands
        if each.inputs and _MAKES_NO_CODE.isdisjoint(each.words)
        if gcc.has_its_name(each.driver) and gcc.release(each.driver)
    ]


def parse(directory: str, given: list[str]) -> Command:
    """For a command that runs in a directory."""
    driver = toolchain.which_from(given[0], directory) or given[0]
    rest = iter(command_line.expand_response_files(given[1:], directory))
    words, inputs, output, language = list[str](), dict[int, str](), "", "none"
    for word in rest:
        value = [next(rest, "")] if _TAKES_VALUE.fullmatch(word) else []
        if word.startswith("-o"):
            output = files.absolute(directory, "".join(value) or word[2:])
        elif word.startswith("-x"):
            language = "".join(value) or word[2:]
        else:
            if not word.startswith("-"):
                inputs[len(words)] = _language(driver, word, language)
            words += [word, *value]
    return Command(directory, driver, tuple(words), inputs, output)


def _language(driver: str, path: str, given: str) -> str:
    if given != "none":
        return given if given in _LANGUAGES.values() else ""
    language = _LANGUAGES.get(os.path.splitext(path)[1], "")
    return "c++" if language == "c" and "++" in os.path.basename(driver) else language
