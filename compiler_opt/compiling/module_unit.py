"""A trial of one module: a compile under settings."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence

from compiler_opt import files
from compiler_opt.compiling import compiled, module_compiler
from compiler_opt.llvm import process, remarks
from compiler_opt.plans import rules as plan_rules
from compiler_opt.plans.setting import Settings

_NEVER_RETURNS = re.compile(rb"\n; Function Attrs:.* noreturn\b.*\nde.*? @([\w.$]+)\(")
_ASSEMBLY = re.compile(rb' asm (?:\w+ )*("[^"]*", "[^"]*")')
_FRAME_REGISTER = re.compile(rb"(?i)(?:\b|\\0[9A])([er]?bpl?|r7|r11|[xw]29|fp|s0|x8)\b")


def write_settings(directory: str, settings: Settings) -> tuple[str, bytes, list[str]]:
    """Writes a trial's file of rules into a directory. Returns it, its content and the options."""
    path = os.path.join(directory, "rules.csv")
    if content := "".join(key.line(value) for key, value in settings.items()).encode():
        files.write_atomically(path, content)
    return (
        path if content else "",
        content,
        sorted(k.llvm_option for k in settings if k.llvm_option),
    )


@dataclasses.dataclass(frozen=True)
class ModuleUnit:
    """A module under rules by name, as a plan gives them to the user's build."""

    compiler: module_compiler.ModuleCompiler
    file_paths: Sequence[str]

    def measure(self, settings: Settings, seconds: float | None = None) -> compiled.CompiledModule:
        def flags(directory: str) -> list[str]:
            return [
                *remarks.flags(f"{directory}/records"),
                *plan_rules.flags(*write_settings(directory, settings)),
            ]

        with self.compiler.compile(self.file_paths, flags=flags, seconds=seconds) as done:
            return compiled.from_records(done.pieces(), done.records(), is_plain=not settings)

    def read_source(self) -> tuple[list[str], bool]:
        """What no object or record shows.

        That is the functions that the module declares `noreturn`, and whether its inline assembly
        may use the register that a frame pointer would take.
        """
        command = self.compiler.command(self.file_paths)
        if "-emit-obj" not in command:
            return [], True
        command[command.index("-emit-obj")] = "-emit-llvm"
        done = process.run([*command, "-disable-llvm-passes", "-o", "-"], self.compiler.limits)
        names = [name.decode(errors="replace") for name in _NEVER_RETURNS.findall(done.stdout)]
        return names, any(map(_FRAME_REGISTER.search, _ASSEMBLY.findall(done.stdout)))
