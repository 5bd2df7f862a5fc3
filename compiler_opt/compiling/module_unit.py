"""A trial of one module: a compile under settings."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Sequence

from compiler_opt.base import files
from compiler_opt.compiling import compiled, module_compiler, rules
from compiler_opt.compiling.setting import Settings
from compiler_opt.llvm import ir, process, remarks


def write_settings(directory: str, settings: Settings) -> tuple[str, bytes, list[str]]:
    """Writes a trial's file of rules into a directory. Returns it, its content and the options."""
    path = os.path.join(directory, "rules.csv")
    if content := "".join(key.line(value) for key, value in settings.items()).encode():
        files.write_atomically(path, content)
    options = sorted(key.llvm_option for key in settings if key.llvm_option)
    return path if content else "", content, options


@dataclasses.dataclass(frozen=True)
class ModuleUnit:
    """A module under rules by name, as a plan gives them to the user's build."""

    compiler: module_compiler.ModuleCompiler
    file_paths: Sequence[str]

    def measure(self, settings: Settings, seconds: float | None = None) -> compiled.CompiledModule:
        def flags(directory: str) -> list[str]:
            return [
                *remarks.flags(f"{directory}/records"),
                *rules.flags(*write_settings(directory, settings)),
            ]

        started = time.monotonic()
        with self.compiler.compile(self.file_paths, flags=flags, seconds=seconds) as done:
            took = time.monotonic() - started
            code = compiled.from_records(done.pieces(), done.records(), is_plain=not settings)
        return dataclasses.replace(code, seconds=took)

    def read_source(self) -> ir.Module:
        """What no object or record shows."""
        command = self.compiler.command(self.file_paths)
        if "-emit-obj" not in command:
            return ir.Module()
        command[command.index("-emit-obj")] = "-emit-llvm"
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            command += ["-disable-llvm-passes", "-o", f"{directory}/ir"]
            process.run(command, self.compiler.limits)
            return ir.read(files.read_bytes(command[-1]))
