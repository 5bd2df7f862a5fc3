"""A fake toolchain, and corpora for it. clang.py says what its modules mean."""

from __future__ import annotations

import os
import pathlib
import py_compile
import random
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence

from compiler_opt.data import corpus
from compiler_opt.testing.fakes import clang, registers

Calls = Sequence[tuple[int, int]]  # Each call's cost, and its callee's users.


def script(path: pathlib.Path, body: str) -> pathlib.Path:
    """Writes an executable shell script."""
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def install(directory: pathlib.Path) -> pathlib.Path:
    """Writes the executables `clang` and `llvm-size`, and returns the first."""
    directory.mkdir(parents=True, exist_ok=True)
    py_compile.compile(clang.__file__, program := str(directory / "fake_clang.pyc"))
    py_compile.compile(registers.__file__, str(directory / "fake_registers.pyc"))
    size = f"""echo text data bss
        for f; do
          read -r start <"$f"
          case $start in ?ELF*) rest={registers.OVERHEAD} ;; *) rest=14 ;; esac
          echo $(($(wc -c <"$f") - rest)) 0 0
        done"""
    script(directory / "llvm-size", size)
    return script(directory / "clang", f'exec {shlex.join([sys.executable, "-S", program])} "$@"')


def calls(seed: int | str, count: int = 8) -> Calls:
    """Random ones, of which the heuristic gets some wrong."""
    generator = random.Random(seed)
    return [
        (generator.choice([-20, 0, 20, 25, 70, 90]), generator.choice([1, 3])) for _ in range(count)
    ]


def size(module_calls: Calls, decide: Callable[[int, int], bool]) -> int:
    """Of a module's object, when the calls that `decide` picks are inlined."""
    return clang.BASE_SIZE + sum(clang.growth(*call) for call in module_calls if decide(*call))


def heuristic(cost: int, users: int) -> bool:
    return cost < 10


def optimum(cost: int, users: int) -> bool:
    return clang.growth(cost, users) < 0


def write_corpus(
    path: str | os.PathLike[str],
    compiler: str | os.PathLike[str],
    modules: Mapping[str, str | tuple[str, Calls]],
) -> pathlib.Path:
    """`modules` maps each name to its mode, or to its mode and its calls."""
    path = pathlib.Path(path)
    for name, value in modules.items():
        mode, module_calls = (value, calls(name)) if isinstance(value, str) else value
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        lines = [mode, *(f"{cost} {users}" for cost, users in module_calls)]
        (path / f"{name}.bc").write_text("\n".join(lines))
        (path / f"{name}.cmd").write_bytes(b"-cc1\0-Oz\0")
    corpus.write_description(str(path), modules, False, {"compiler": os.fspath(compiler)})
    return path


def fake_corpus(
    directory: str | os.PathLike[str], modules: int = 12, *, asks_about: str = "inlining"
) -> pathlib.Path:
    """Writes the fake compiler and a corpus for it into a directory, and returns the corpus.

    Its modules ask about "inlining", or about "registers", on both of the allocator's channels.
    """
    if asks_about not in ("inlining", "registers"):
        raise ValueError(f"asks_about is {asks_about!r}, and must be 'inlining' or 'registers'.")
    root, mode = (
        pathlib.Path(directory).absolute(),
        "ok" if asks_about == "inlining" else asks_about,
    )
    contents = {f"m{index}": (mode, calls(index)) for index in range(modules)}
    return write_corpus(root / "corpus", install(root / "bin"), contents)
