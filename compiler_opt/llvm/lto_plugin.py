"""LLVM's plugin for GNU's linkers, by which they do LTO.

It runs no pipeline of ours, so rules and attributes go into the compiles before it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import toolchain

NAME = "LLVMgold.so"
FAT_SECTION = b"\0.llvm.lto\0"  # Among the names of an object that has both code and bitcode.


def beside(clang_path: str) -> str | None:
    """The plugin of a clang's own installation."""
    root = os.path.dirname(os.path.dirname(os.path.realpath(clang_path)))
    return next(filter(os.path.isfile, (f"{root}/{d}/{NAME}" for d in ("lib", "lib64"))), None)


def advice(release: object) -> str:
    """What to say when `beside` finds none."""
    return f"LLVM's plugin {NAME} is not beside clang. Debian has it in llvm-{release}-linker-tools"


def for_inputs(paths: Iterable[str]) -> str | None:
    """The plugin of the clang that compiled a link's inputs. None if they have no bitcode."""
    fat = (content for content in map(files.read_bytes, paths) if FAT_SECTION in content)
    if not (named := re.search(rb"clang version (\d+)\.[\d.]+", next(fat, b""))):
        return None
    for clang in filter(toolchain.which, (*toolchain.inspected(), *toolchain.installed("clang"))):
        if named[0].decode() in toolchain.inspect(clang).version and (plugin := beside(clang)):
            return plugin
    raise errors.Error(f"{advice(named[1].decode())}.")
