"""A fake toolchain, and corpora for it."""

import os
import pathlib
import py_compile
import random
import shlex
import sys

from compiler_opt.data import corpus
from tests.fakes import clang, registers


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def install(directory):
    """Writes the executables `clang` and `llvm-size`, and returns the first."""
    directory.mkdir(parents=True, exist_ok=True)
    program = py_compile.compile(clang.__file__, str(directory / "fake_clang.pyc"))
    py_compile.compile(registers.__file__, str(directory / "fake_registers.pyc"))
    size = f"""echo text data bss
        for f; do
          read -r start <"$f"
          case $start in ?ELF*) rest={registers.OVERHEAD} ;; *) rest=14 ;; esac
          echo $(($(wc -c <"$f") - rest)) 0 0
        done"""
    script(directory / "llvm-size", size)
    return script(directory / "clang", f'exec {shlex.join([sys.executable, "-S", program])} "$@"')


def calls(seed, count=8):
    generator = random.Random(seed)
    return [
        (generator.choice([-20, 0, 20, 25, 70, 90]), generator.choice([1, 3])) for _ in range(count)
    ]


def size(module_calls, decide):
    return clang.BASE_SIZE + sum(clang.growth(*call) for call in module_calls if decide(*call))


def heuristic(cost, users):
    return cost < 10


def optimum(cost, users):
    return clang.growth(cost, users) < 0


def write_corpus(path, compiler, modules):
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
