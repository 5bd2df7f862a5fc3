"""Puts the launcher and the link recorder in front of a build's tools, with no edit to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

import compiler_opt
from compiler_opt.llvm import process, toolchain

_SOURCE = os.path.join(os.path.dirname(__file__), "interposer.c")
_ROOT = os.path.dirname(os.path.dirname(compiler_opt.__file__))
EVERY_CLANG = {"_COMPILER_OPT_TOOLS": "*"}


def _program(package: str, module: str) -> str:
    # The build's directory must not be searched for modules. Nor is site-packages, whose start-up
    # takes as long as a small compile, until a policy needs it.
    return (
        f"import os, sys; sys.path[:1] = []; sys.path.append({_ROOT!a})\n"
        "if os.environ.get('COMPILER_OPT_POLICY'): import site; site.main()\n"
        f"from compiler_opt.{package} import {module}; {module}.main()"
    )


def environment(scratch: str) -> dict[str, str]:
    """Compiles `interposer.c`, and returns what loads it. Empty off Linux, or with no compiler."""
    library = os.path.join(scratch, "interposer.so")
    flags = ["-shared", "-nostdlib", "-fPIC", "-fno-stack-protector", "-w", _SOURCE, "-o", library]
    flags += ["-Wl,--no-as-needed", "-l:libdl.so.2", "-l:libc.so.6"]
    own = os.environ.get("LD_PRELOAD", "")
    for compiler in ("cc", *toolchain.installed("clang")) if sys.platform == "linux" else ():
        try:
            process.run([compiler, *flags])
        except process.ToolError:
            continue
        return {
            "LD_PRELOAD": f"{own} {library}".lstrip(),
            "_COMPILER_OPT_OWN_PRELOAD": own and f"LD_PRELOAD={own}",
            "_COMPILER_OPT_STARTED": str(os.stat(library).st_ctime_ns),
            "_COMPILER_OPT_PYTHON": sys.executable,
            "_COMPILER_OPT_LAUNCHER": _program("tools", "cc"),
            "_COMPILER_OPT_RECORDER": _program("builds", "link_recorder"),
        }
    return {}


def for_tools(tools: Iterable[str]) -> dict[str, str]:
    """The variable that puts the launcher in front of some compilers and linkers."""
    return {"_COMPILER_OPT_TOOLS": "\n".join(["", *sorted(set(map(os.path.realpath, tools))), ""])}
