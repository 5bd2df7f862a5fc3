"""A clang and an llvm-size that a user's runner can start as they are, on any machine.

The bundled compiler is `zig`, which takes clang's arguments only after the word "clang", and comes
with no llvm-size. Small scripts in the cache stand in for both. This file is the second's.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import sys

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import objects, toolchain


class ToolPath(str):
    """The "clang" or "llvm-size" that goes with `compiler`. A cluster's worker finds its own."""

    tool: str
    compiler: str


def find(tool: str, compiler: str) -> ToolPath:
    """The "clang" or "llvm-size" for a compiler."""
    if tool == "clang":
        words = toolchain.driver(compiler)
    elif companion := toolchain.companion(compiler, tool):
        words = [companion]
    else:
        words = toolchain.installed(tool)[:1] or [sys.executable, "-m", __name__]
    path = ToolPath(words[0] if len(words) == 1 else _script(tool, words))
    path.tool, path.compiler = tool, compiler
    return path


def _script(name: str, words: list[str]) -> str:
    content = os.fsencode(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path = files.cache_dir("tools", hashlib.sha256(content).hexdigest()[:16], name)
    if not os.access(path, os.X_OK):
        with files.replacing(path) as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o755)
    return path


def _print_sizes(paths: list[str]) -> None:
    if not paths or any(path.startswith("-") for path in paths):
        sys.exit("error: this stand-in for llvm-size takes only files. Set llvm_size_path.")
    print("   text\tfilename")
    try:
        for path in paths:
            print(f"{objects.text_size(path):7}\t{path}")
    except (errors.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _print_sizes(sys.argv[1:])
