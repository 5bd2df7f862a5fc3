"""Runs only the front end for one of a build's compiles, and writes none of its files."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence

from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import cc1, process

IR = ("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
_WRITES_WITH_VALUE = frozenset(("-MF", "-MT", "-MQ", "-MJ", "--serialize-diagnostics", "-Xlinker"))
_WRITES = re.compile(
    r"-c|-(M|Wp,-M|save-temps|ftime-trace|fsave-optimization|flto|g(?!cc)"
    r"|fstack-usage|fcallgraph-info|fdump-|fopt-info|Wa,-a).*",
    re.S,
)
_NEED_LTO = ("-fno-sanitize=cfi", "-fno-whole-program-vtables")


def writing_nothing(words: Sequence[str]) -> list[str]:
    """A compile's words, less those that say what it is to write."""
    return cc1.without(words, _WRITES_WITH_VALUE, _WRITES)


def run(step: Compile, flags: tuple[str, ...], output: str = "-") -> bytes:
    """What the front end prints with `flags`. Raises process.ToolError."""
    without_lto = () if step.gcc else _NEED_LTO
    command = [*writing_nothing(step.words), "-w", *without_lto, *flags, "-o", output]
    return bytes(process.run(command, process.Limits(None, None), cwd=step.directory).stdout)


def preprocess(step: Compile) -> tuple[bytes, list[str]]:
    """The preprocessed text, and the files that went into it. Raises process.ToolError."""
    with tempfile.NamedTemporaryFile(prefix="compiler-opt-") as listing:
        text = run(step, ("-E", "-P", "-MD", "-MT", "all", "-MF", listing.name))
        # It is a rule for make, after "all:".
        words = re.findall(r"(?:\\[ #]|[^\s\\])+", os.fsdecode(listing.read()))[1:]
    names = (re.sub(r"\\(.)|\$(\$)", r"\1\2", word) for word in words)
    return text, [os.path.join(step.directory, name) for name in names]
