"""Tries a rule on a compiler, since vendors number their versions their own way."""

from __future__ import annotations

import os

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.compiling import rules
from compiler_opt.llvm import toolchain

_SOURCE = b"static int callee(int x) { return x + 1; } int caller(int x) { return callee(x); }"


def require_rules(compiler: toolchain.Compiler) -> None:
    """Raises unless a compiler obeys a plan's rules."""
    if not compiler.release or not toolchain.remembered(
        compiler.path, "rules", lambda: {"obeys": _obeys(compiler.path)}
    ).get("obeys"):
        raise errors.ToolchainError(
            f"{compiler.name} cannot take a plan's rules.\n"
            'Install clang 18 or newer, or run: pip install ".[toolchain]"'
        )


def _obeys(path: str) -> bool:
    import tempfile  # The launcher seldom gets here.

    from compiler_opt.llvm import process

    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        source, file = os.path.join(directory, "probe.c"), os.path.join(directory, "rules.csv")
        content = rules.line("callee", rules.NEVER).encode()
        files.write_atomically(source, _SOURCE)
        files.write_atomically(file, content)
        command = [*toolchain.driver(path), "-Oz", "-S", "-emit-llvm", "-xc", source, "-o", "-"]
        try:
            done = process.run(command + rules.flags(file, content), process.Limits(30))
        except process.ToolError:
            return False
    return b"@callee(" in done.stdout
