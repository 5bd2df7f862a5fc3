"""Runs only clang's front end for one of a build's compiles, and writes none of its files."""

from __future__ import annotations

from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import process

PREPROCESSED = ("-E", "-P")
IR = ("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
_WRITES_WITH_VALUE = ("-MF", "-MT", "-MQ", "-MJ", "--serialize-diagnostics")
_WRITES = ("-M", "-Wp,-M", "-save-temps", "-ftime-trace", "-fsave-optimization", "-flto", "-g")
_NEED_LTO = ("-fno-sanitize=cfi", "-fno-whole-program-vtables")


def run(step: Compile, flags: tuple[str, ...]) -> bytes:
    """Raises process.ToolError."""
    words, rest = [], iter(step.words)
    for word in rest:
        if word in _WRITES_WITH_VALUE:
            next(rest, None)
        elif word != "-c" and not word.startswith(_WRITES) or word.startswith("-gcc"):
            words.append(word)
    command = [*words, "-w", *_NEED_LTO, *flags, "-o", "-"]
    return bytes(process.run(command, process.Limits(None, None), cwd=step.directory).stdout)
