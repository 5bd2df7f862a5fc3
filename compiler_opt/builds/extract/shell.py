"""Finds the compile in an entry that is a line of shell, without running the rest of it."""

from __future__ import annotations

import itertools
import os
import re
import shlex

from compiler_opt import errors
from compiler_opt.llvm import command_line

_SEPARATORS = frozenset(("&&", "||", ";", "|", "&"))
_SHELLS = frozenset(("sh", "bash", "dash", "zsh"))
_REDIRECTION = re.compile(r"(?:[12&]?>>?|<)(.*)", re.S)
# Elsewhere an operator counts only as a word of its own, since the format lets -DT=a<b>&c stand.
_LEADING_CD = re.compile(r"""\A(\s*cd\s+(?:"[^"]*"|'[^']*'|\\.|[^\s;&'"\\])+)\s*(&&|;)""")
_MAX_DEPTH = 8


def split(text: str) -> list[str]:
    text = re.sub(r"\A\s*\((.*)\)\s*\Z", r"\1", text, flags=re.S)
    try:
        return shlex.split(_LEADING_CD.sub(r"\1 \2 ", text.replace("\\\n", "")))
    except ValueError as error:
        raise errors.CorpusError(f"its command cannot be split: {error}") from None


def compile_in(words: list[str], directory: str, source: str) -> tuple[str, list[str]]:
    """The directory and the words of the command that compiles `source`."""
    commands = _commands(words, directory, _MAX_DEPTH)
    if not commands:
        raise errors.CorpusError("its command names no compiler")

    def likeness(command: tuple[str, list[str]]) -> tuple[bool, bool, int]:
        names = [os.path.basename(word) for word in command[1]]
        return os.path.basename(source) in names, "-c" in names, len(names)

    return max(commands, key=likeness)


def _commands(words: list[str], directory: str, depth: int) -> list[tuple[str, list[str]]]:
    """Each simple command, with the directory and the variables that earlier ones leave it."""
    commands: list[tuple[str, list[str]]] = []
    exported: list[str] = []
    for is_separator, group in itertools.groupby(words, _SEPARATORS.__contains__):
        command = [] if is_separator else _without_redirections(list(group))
        if command[:1] == ["cd"] and len(command) > 1:
            directory = os.path.normpath(os.path.join(directory, command[-1]))
        elif command[:1] == ["export"]:
            exported += filter(command_line.is_assignment, command)
        elif depth and _is_script(command):
            inner = _commands(split(command[2]), directory, depth - 1)
            commands += [(place, [*exported, *rest]) for place, rest in inner]
        elif command:
            program = command[1:] if command[0] == "exec" else command
            commands.append((directory, [*exported, *program]))
    return commands


def _is_script(command: list[str]) -> bool:
    is_shell = len(command) == 3 and os.path.basename(command[0]) in _SHELLS
    return is_shell and bool(re.fullmatch(r"-[a-z]*c", command[1]))


def _without_redirections(command: list[str]) -> list[str]:
    kept, rest = [], iter(command)
    for word in rest:
        if not (redirection := _REDIRECTION.fullmatch(word)):
            kept.append(word)
        elif not redirection[1]:
            next(rest, None)
    return kept
