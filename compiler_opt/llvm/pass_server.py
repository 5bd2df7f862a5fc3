"""Holds one module in memory, and runs passes on it through LLVM's C API.

`living_module` runs this file as a script, since a pass may crash or hang. Its arguments are a pipe
of requests, a pipe of replies, and the names that LLVM's library may have. A request names a method
of `Server` and its argument. Each request and each reply is a line of JSON.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

INSTRUCTION = re.compile(rb'^  (?:%(?:"[^"]*"|\S+) = )?(?:\w*tail )?([a-z_]+)\b', re.M)
_TARGETS = """AArch64 AMDGPU ARM AVR BPF Hexagon Lanai LoongArch M68k Mips MSP430 NVPTX PowerPC
    RISCV Sparc SystemZ VE WebAssembly X86 XCore Xtensa""".split()
_LOCAL_LINKAGES = (2, 3, 8, 9)  # In LLVMLinkage: linkonce, linkonce_odr, internal and private.
_DEFAULT_CODEGEN = (2, 0, 0)  # The level, the relocation model and the code model.
_GIVE_NUMBERS = ("GetInstructionOpcode", "GetLinkage", "GetTargetFromTriple", "ParseIRInContext")


class _Handle(ctypes.c_void_p):
    """Unlike its base, a result of this type stays a pointer, and so needs no `argtypes`."""


class _Llvm:
    """The C API, less the prefix LLVM."""

    def __init__(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                self._library = ctypes.PyDLL(name)
                return
        sys.exit(f"LLVM's shared library is none of: {', '.join(names)}")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"LLVM{name}")
        function.restype = ctypes.c_int if name in _GIVE_NUMBERS else _Handle
        setattr(self, name, function)
        return function


def _chain(item: _Handle, following: Callable[[_Handle], _Handle]) -> Iterator[_Handle]:
    while item:
        yield item
        item = following(item)


class Server:
    def __init__(self, llvm: _Llvm) -> None:
        self._llvm, self._options = llvm, llvm.CreatePassBuilderOptions()
        self._context = self._module = self._machine = _Handle()
        self._opcode_names: dict[int, str] = {}
        for target in _TARGETS:
            with contextlib.suppress(AttributeError):  # This LLVM was built without it.
                for part in ("TargetInfo", "Target", "TargetMC"):
                    getattr(llvm, f"Initialize{target}{part}")()

    def ready(self, _: str) -> None:
        """Its reply shows that the library has loaded."""

    def load(self, path: str) -> dict[str, int]:
        llvm, buffer, message, target = self._llvm, _Handle(), _Handle(), _Handle()
        if self._context:
            llvm.ContextDispose(self._context)  # The module goes with it.
            llvm.DisposeTargetMachine(self._machine)
        self._context, self._module = llvm.ContextCreate(), _Handle()
        where = ctypes.byref(message)
        llvm.CreateMemoryBufferWithContentsOfFile(os.fsencode(path), ctypes.byref(buffer), where)
        if message or llvm.ParseIRInContext(
            self._context, buffer, ctypes.byref(self._module), where
        ):
            sys.exit(self._text(message).decode(errors="replace"))
        triple = llvm.GetTarget(self._module)
        if llvm.GetTargetFromTriple(triple, ctypes.byref(target), where):
            sys.exit(self._text(message).decode(errors="replace"))
        self._machine = llvm.CreateTargetMachine(target, triple, b"", b"", *_DEFAULT_CODEGEN)
        return self._counts(self._module)

    def run(self, passes: str) -> dict[str, int]:
        return self._run(self._module, passes)

    def run_on_copy(self, passes: str) -> dict[str, int]:
        counts = self._run(copy := self._llvm.CloneModule(self._module), passes)
        self._llvm.DisposeModule(copy)
        return counts

    def write(self, path: str) -> None:
        with open(path, "wb") as file:
            file.write(self._text(self._llvm.PrintModuleToString(self._module)))

    def _text(self, message: _Handle) -> bytes:
        text = ctypes.string_at(message)
        self._llvm.DisposeMessage(message)
        return text

    def _run(self, module: _Handle, passes: str) -> dict[str, int]:
        if error := self._llvm.RunPasses(module, passes.encode(), self._machine, self._options):
            sys.exit(ctypes.string_at(self._llvm.GetErrorMessage(error)).decode())
        return self._counts(module)

    def _counts(self, module: _Handle) -> dict[str, int]:
        """As `living_module.counts_in` counts the text, which is slow to print."""
        llvm, counts, blocks = self._llvm, collections.Counter[str](), list[_Handle]()
        for function in _chain(llvm.GetFirstFunction(module), llvm.GetNextFunction):
            if not (entry := llvm.GetFirstBasicBlock(function)):
                counts["declarations"] += 1
                continue
            blocks += _chain(entry, llvm.GetNextBasicBlock)
            counts["functions"] += 1
            counts["local_functions"] += llvm.GetLinkage(function) in _LOCAL_LINKAGES
            counts["labels"] -= not ctypes.string_at(llvm.GetBasicBlockName(entry))
        counts["labels"] += len(blocks)
        for kind in ("Global", "GlobalAlias", "GlobalIFunc"):
            first, following = (getattr(llvm, f"Get{which}{kind}") for which in ("First", "Next"))
            counts["globals"] += len([*_chain(first(module), following)])
        following, instructions = llvm.GetNextInstruction, []
        for instruction in map(llvm.GetFirstInstruction, blocks):
            while instruction:  # Most of a step is spent here, so this is not a `_chain`.
                instructions.append(instruction)
                instruction = following(instruction)
        opcodes = [*map(llvm.GetInstructionOpcode, instructions)]
        for opcode, count in collections.Counter(opcodes).items():
            if opcode not in self._opcode_names:
                printed = self._text(llvm.PrintValueToString(instructions[opcodes.index(opcode)]))
                self._opcode_names[opcode] = INSTRUCTION.findall(printed)[0].decode()
            counts[self._opcode_names[opcode]] += count
        return {**counts, "instructions": len(instructions)}


def main(requests_path: str, replies_path: str, *library_names: str) -> None:
    server = Server(_Llvm(library_names))
    with open(requests_path) as requests, open(replies_path, "w") as replies:
        for method, argument in map(json.loads, requests):
            print(json.dumps(getattr(server, method)(argument)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
