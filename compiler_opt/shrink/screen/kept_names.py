"""The functions that no plan or policy may touch: the user's, and those that handle secrets."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from compiler_opt import errors
from compiler_opt.llvm import demangle

# Matched against a name's words, joined by single underscores.
_SECRET = re.compile(
    r"(?:^|_)(?:\w*zeroi[sz]e|wipe|memwipe|cleanse|scrub|burn|memzero|zeromem|forcezero|force_zero"
    r"|explicit_(?:bzero|memset)|mem(?:set|zero)_(?:s|explicit)|timingsafe|timing_safe"
    r"|(?:secure|safe)_?(?:zero|bzero|clear|erase|mem|free|compare|cmp|equal)\w*"
    r"|(?:clear|erase|zero)_(?:key|secret|password|sensitive)\w*"
    r"|const(?:ant)?_?time|ct|crypto_(?:verify|memcmp|memneq)|sodium_(?:memcmp|compare))(?:_|$)"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")


def check_patterns(patterns: Iterable[str], origin: str) -> None:
    """Raises unless each pattern for functions to leave alone is a regular expression."""
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise errors.Error(
                f"{origin} {pattern} is not a regular expression: {error}."
            ) from None


def matches(symbol: str, patterns: Iterable[str]) -> bool:
    """By the symbol, or by its demangled name."""
    return any(re.search(p, symbol) or re.search(p, demangle.demangle(symbol)) for p in patterns)


@functools.lru_cache(maxsize=1 << 16)
def is_secret(symbol: str) -> bool:
    """Whether a function's name says that it wipes a secret, or runs in constant time."""
    name = re.split(r"[(<]", demangle.demangle(symbol).replace("(anonymous namespace)", ""))[0]
    return bool(_SECRET.search(_WORD_BREAK.sub("_", name).lower()))
