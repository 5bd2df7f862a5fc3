"""Sizes are read in process, and the toolchain's llvm-size confirms the default ones.

llvm-size is the authority, but takes a sixth as long to start as a typical module to compile. So a
command that compiles each module once has its objects sent back, and checks many in one run.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import process, toolchain

_T = TypeVar("_T")
_BATCH_OBJECTS, _BATCH_BYTES = 64, 256 << 20


class Unchecked(NamedTuple):
    """An object's content, and the size that was read from it."""

    content: bytes
    size: int


_postponed: contextvars.ContextVar[list[Unchecked]] = contextvars.ContextVar("postponed")


@functools.cache
def find_tool(clang_path: str) -> str | None:
    """The llvm-size that was installed with a compiler, if any."""
    return toolchain.companion(clang_path, "llvm-size")


def check(object_path: str, size: int, clang_path: str, name: str) -> None:
    """Confirms the size of an object that `clang_path` compiled from the module `name`.

    Raises ToolchainError, which ends a run, if that compiler's llvm-size says otherwise.
    """
    if (postponed := _postponed.get(None)) is not None:
        postponed.append(Unchecked(files.read_bytes(object_path), size))
    elif tool := find_tool(clang_path):
        _confirm(tool, [(name, object_path, size)])


def postponing(task: Callable[[], _T]) -> tuple[_T, list[Unchecked]]:
    """Runs a task, and returns the objects that it would have checked, for a `Batch`."""
    unchecked: list[Unchecked] = []
    token = _postponed.set(unchecked)
    try:
        return task(), unchecked
    finally:
        _postponed.reset(token)


class Batch:
    """Objects that wait for one run of llvm-size."""

    def __init__(self, tool: str | None, directory: str) -> None:
        self._tool, self._directory = tool, directory
        self._waiting: list[tuple[str, str, int]] = []
        self._bytes = 0
        self._callbacks: list[Callable[[], object]] = []

    def add(self, name: str, unchecked: Sequence[Unchecked], then: Callable[[], object]) -> None:
        """Calls `then` once a module's objects are confirmed."""
        if not (self._tool and unchecked):
            then()
            return
        for content, size in unchecked:
            path = os.path.join(self._directory, str(len(self._waiting)))
            with open(path, "wb") as file:
                self._bytes += file.write(content)
            self._waiting.append((name, path, size))
        self._callbacks.append(then)
        if len(self._waiting) >= _BATCH_OBJECTS or self._bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._tool and self._waiting:
            _confirm(self._tool, self._waiting)
        for then in self._callbacks:
            then()
        self._waiting, self._callbacks, self._bytes = [], [], 0


@contextlib.contextmanager
def batch(clang_path: str) -> Iterator[Batch]:
    """A batch whose last objects are checked when the block ends."""
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        yield (waiting := Batch(find_tool(clang_path), directory))
        waiting.flush()


class Disagreement(errors.ToolchainError):
    """llvm-size does not confirm a size, so none that was read in process can be trusted."""


def _confirm(tool: str, claims: Sequence[tuple[str, str, int]]) -> None:
    """Each claim is a module's name, its object's path and its size."""
    try:
        lines = process.run([tool, *(path for _, path, _ in claims)]).stdout.splitlines()
    except process.ToolError as error:
        raise Disagreement(
            f"{tool} cannot check the sizes: {error.stderr.strip() or error.reason}\n"
            "Name one that works with --gin_bindings=\"llvm_size_path='PATH'\"."
        ) from None
    sizes = (int(word) for line in lines for word in line.split()[:1] if word.isdigit())
    for name, _, size in claims:
        if (true_size := next(sizes, "no")) != size:
            raise Disagreement(
                f"{tool} finds {true_size} bytes in the object of {name}, and compiler-opt's own "
                f"reader {size}. Please report this. To take every size from llvm-size, give "
                f"--gin_bindings=\"llvm_size_path='{tool}'\"."
            )
