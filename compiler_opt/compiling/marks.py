"""The marks that a plan leaves in what it builds, by which `check` knows what was applied.

Clang's mark is a string in a section that is not loaded. That of gcc, or of a link, is a symbol
with no bytes. Each is a hash of what that part of the plan does. plan.cmake works out the same.
"""

from __future__ import annotations

import zlib

try:
    from _md5 import md5  # `hashlib` would cost the launcher 5 ms.
except ImportError:
    from hashlib import md5

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

SECTION = ".GCC.command.line"
OPTION = "-record-command-line"
SYMBOL = "compiler_opt_"
SCRIPTS = "marks/"
FLAGS, RULES = "flags", "rules"


def _hash(*parts: str, content: bytes = b"") -> str:
    lines = (line.lstrip(b"\xef\xbb\xbf \t") for line in content.splitlines())
    rules = b"".join(line for line in lines if line[:1] != b"#")
    text = " ".join(parts).encode(errors="surrogateescape") + rules
    return str(md5(text).hexdigest()[:7])


def of_flags(source: str, words: Iterable[str]) -> str:
    """The mark of a source that gets build flags."""
    return "+" + _hash(FLAGS, source, *words)


def of_rules(source: str, options: Iterable[str], content: bytes) -> str:
    """The mark of a source that gets rules or options. It replaces the mark for its flags."""
    return "+" + _hash(RULES, source, *options, content=content)


def for_compile(mark: str) -> list[str]:
    """The flags that leave a mark. Joined, since CMake drops a word that repeats."""
    return [f"-Xclang={OPTION}", f"-Xclang={mark}"]


def as_symbol(mark: str) -> str:
    """How gcc, which has no flag that records a string, leaves a compile's mark."""
    return SYMBOL + mark[1:]


def for_gcc(symbol: str) -> list[str]:
    """The flags that leave a mark from `as_symbol`, if there is one."""
    return [f"-Wa,--defsym,{symbol}=0"] if symbol else []


def script(kind: str, binary: str) -> str:
    """The file in a plan that marks a link."""
    return f"{SCRIPTS}{kind}-{zlib.crc32(binary.encode(errors='replace')):08x}.ld"


def symbol(kind: str, *parts: str) -> str:
    """A link's mark."""
    return f"{SYMBOL}{kind}_{_hash(*parts)}"


def script_text(name: str) -> str:
    """A linker script that defines a mark."""
    return f"/* compiler-opt writes this, so that `check` knows the link. */\nHIDDEN({name} = 0);\n"
