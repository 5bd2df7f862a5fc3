"""What can be told of a compiler's command without asking it: wrappers and response files."""

from __future__ import annotations

import os
import re

from compiler_opt import errors
from compiler_opt.base import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_RESPONSE_DEPTH = 32
MAX_ARGUMENTS = 1_000_000

# These change no flag, and running them could start a server or reach other machines.
WRAPPERS = frozenset(("ccache", "sccache", "distcc", "icecc", "buildcache", "compiler-opt-cc"))
_SOURCE_SUFFIXES = tuple(".c .i .cc .cp .cpp .cxx .c++ .C .CC .CPP .ii .m .mm .cppm".split())
_RESPONSE_WORD = r"""(?:[^\s\\'"]|\\.|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')+"""
_RESPONSE_PART = r"""\\(.)|"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'"""


def is_assignment(word: str) -> bool:
    """Whether a word sets a variable, to a shell or to `env`."""
    return "=" in word and word.partition("=")[0].isidentifier()


def strip_wrappers(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits off `env`, ccache and the like. Returns (NAME=VALUE settings, compiler command)."""
    settings, rest = [], list(command)
    while rest:
        name = os.path.basename(rest[0])
        if name == "env":
            while len(rest) > 1 and rest[1].startswith("-"):
                del rest[1 : 3 if rest[1] in ("-u", "--unset") else 2]
        elif is_assignment(rest[0]):
            settings.append(rest[0])
        elif name not in WRAPPERS:
            break
        del rest[0]
    return settings, rest


def _split_quoted(text: str) -> list[str]:
    """Splits as clang splits a response file."""

    def unquote(part: re.Match[str]) -> str:
        return part[1] or re.sub(r"\\(.)", r"\1", part[2] or part[3] or "", flags=re.S)

    words = re.findall(_RESPONSE_WORD, text, re.S | re.A)
    return [re.sub(_RESPONSE_PART, unquote, word, flags=re.S) for word in words]


def expand_response_files(arguments: Sequence[str], directory: str) -> list[str]:
    """Replaces each @FILE, relative to `directory`, with the arguments in it."""
    expanded: list[str] = []
    pending = [(argument, 0) for argument in reversed(arguments)]
    seen = 0
    while pending:
        argument, depth = pending.pop()
        path = os.path.join(directory, argument[1:])
        # "@rpath/x" and the like are values; to clang, too, only a file that exists is one.
        if not argument.startswith("@") or not os.path.isfile(path):
            expanded.append(argument)
            continue
        words = _split_quoted(files.read_text(path, errors.CorpusError))
        seen += len(words)
        if depth >= MAX_RESPONSE_DEPTH or seen > MAX_ARGUMENTS:
            raise errors.CorpusError(
                f"response file {path} nests more than {MAX_RESPONSE_DEPTH} deep or gives more "
                f"than {MAX_ARGUMENTS:,} arguments. Does it include itself?"
            )
        pending += [(word, depth + 1) for word in reversed(words)]
    return expanded


def is_source(word: str) -> bool:
    """Whether a word looks like the name of a source in C or one of its relatives."""
    return word.endswith(_SOURCE_SUFFIXES)


def is_c(source: str) -> bool:
    """Whether a source is C and not C++, by its name."""
    return source.endswith((".c", ".i", ".m"))
