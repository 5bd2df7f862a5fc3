"""A module of IR that stays in one process from pass to pass, so that a pass takes milliseconds."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from compiler_opt.base import files
from compiler_opt.llvm import pass_server, process, session, toolchain

Counts = Mapping[str, int]  # Of each opcode, of "instructions", and of each of COUNTED.
COUNTED = {
    "functions": re.compile(rb"^define ", re.M),
    "local_functions": re.compile(rb"^define (?:internal|private|linkonce)", re.M),
    "declarations": re.compile(rb"^declare ", re.M),
    "globals": re.compile(rb"^@", re.M),
    "labels": re.compile(rb'^[\w."$-]+:', re.M),
}


def counts_in(ir: bytes) -> Counts:
    """Of a module's text."""
    opcodes = collections.Counter(map(bytes.decode, pass_server.INSTRUCTION.findall(ir)))
    others = {name: len(pattern.findall(ir)) for name, pattern in COUNTED.items()}
    return {**opcodes, "instructions": opcodes.total(), **others}


def library_names(clang: toolchain.Compiler) -> list[str]:
    """Where a compiler's own libLLVM may be: beside it, or where the system's loader looks."""
    beside = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(clang.path))), "lib")
    name = "libLLVM.so." + ".".join(map(str, clang.release[:2]))
    return [os.path.join(beside, name), os.path.join(beside, "libLLVM.dylib"), name]


class LivingModule:
    """A pass that fails raises ToolError, and leaves the module as it was.

    The process is then gone, so the next call starts another, which repeats the earlier passes.
    """

    def __init__(self, clang: toolchain.Compiler, limits: process.Limits) -> None:
        self._libraries, self._limits = library_names(clang), limits
        self._server: process.Process | None = None
        self._loaded, self._passes = b"", list[str]()
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    def start(self) -> None:
        """Raises ToolError if LLVM's library cannot be loaded."""
        directory = tempfile.mkdtemp(prefix="compiler-opt-")
        self._stack.callback(shutil.rmtree, directory, ignore_errors=True)
        requests, replies, self._path = (f"{directory}/{n}" for n in ("in", "out", "module"))
        self._requests = session.open_fifo(requests, self._stack)[1]
        reading = session.open_fifo(replies, self._stack)[0]
        command = [sys.executable, "-I", pass_server.__file__, requests, replies, *self._libraries]
        self._server = self._stack.enter_context(process.Process(command, self._limits))
        self._server.watch(reading)
        self._ask("ready", "")

    def close(self) -> None:
        self._server = None
        self._stack.close()

    def load(self, ir: bytes) -> Counts:
        """Replaces the module."""
        if not self._server:
            self.start()
        files.write_atomically(self._path, ir)
        counts: Counts = self._ask("load", self._path)
        self._loaded, self._passes = ir, []
        return counts

    def run(self, name: str, *, keeps: bool = True) -> Counts:
        """The counts after a pass. Unless it `keeps` the result, the module stays as it is."""
        self._revive()
        counts: Counts = self._ask("run" if keeps else "run_on_copy", name)
        self._passes += [name] if keeps else []
        return counts

    def text(self) -> bytes:
        self._revive()
        self._ask("write", self._path)
        return files.read_bytes(self._path)

    def _revive(self) -> None:
        if not self._server:
            passes = self._passes
            self.load(self._loaded)
            self._passes = passes
            for name in passes:
                self._ask("run", name)

    def _ask(self, method: str, argument: str) -> Any:
        server = self._server
        assert server
        server.restart_clock()
        server.stderr.clear()
        reply = b""
        try:
            os.write(self._requests, json.dumps([method, argument]).encode() + b"\n")
            while not reply.endswith(b"\n"):
                if (received := server.read()) is None:
                    raise server.failure("ended without a reply")
                reply += received[1]
        except BaseException:  # After an interrupt too, or the next request would get this reply.
            self.close()
            raise
        return json.loads(reply)
