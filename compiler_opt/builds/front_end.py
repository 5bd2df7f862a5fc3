"""Runs only clang's front end for one of a build's compiles, and writes none of its files."""

from __future__ import annotations

import re

from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import cc1, process

PREPROCESSED = ("-E", "-P")
IR = ("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
_WRITES_WITH_VALUE = frozenset(("-MF", "-MT", "-MQ", "-MJ", "--serialize-diagnostics"))
_WRITES = re.compile(
    r"-c|-(M|Wp,-M|save-temps|ftime-trace|fsave-optimization|flto|g(?!cc)).*", re.S
)
_NEED_LTO = ("-fno-sanitize=cfi", "-fno-whole-program-vtables")


def run(step: Compile, flags: tuple[str, ...]) -> bytes:
    """What the front end prints with `flags`. Raises process.ToolError."""
    words = cc1.without(step.words, _WRITES_WITH_VALUE, _WRITES)
    command = [*words, "-w", *_NEED_LTO, *flags, "-o", "-"]
    return bytes(process.run(command, process.Limits(None, None), cwd=step.directory).stdout)
