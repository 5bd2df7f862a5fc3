"""What one trial runs: a compile under a set of rules."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Protocol

from compiler_opt import files
from compiler_opt.llvm import options, process, remarks
from compiler_opt.plans import rules as plan_rules
from compiler_opt.rl import module_compiler
from compiler_opt.size import compiled
from compiler_opt.tuning import flips

_NEVER_RETURNS = re.compile(rb"\n; Function Attrs:.* noreturn\b.*\nde.*? @([\w.$]+)\(")


class Unit(Protocol):
    """Something that can be compiled again and again. The same rules give the same code."""

    def compile(self, rules: flips.Rules, seconds: float | None = None) -> compiled.CompiledModule:
        """Raises process.ToolError if the compiler fails or takes longer than `seconds`."""


def write_rules(directory: str, rules: flips.Rules) -> tuple[str, bytes, list[str]]:
    """Writes a trial's rules into a directory. Returns the file, its content and the options."""
    chosen = sorted(filter(options.is_option, rules))
    lines = (plan_rules.line(key, rule) for key, rule in rules.items() if key not in chosen)
    path, content = os.path.join(directory, "rules.csv"), "".join(lines).encode()
    if content:
        files.write_atomically(path, content)
    return path if content else "", content, chosen


@dataclasses.dataclass(frozen=True)
class ModuleUnit:
    """A module under rules by name, as a plan gives them to the user's build."""

    compiler: module_compiler.ModuleCompiler
    file_paths: Sequence[str]

    def compile(self, rules: flips.Rules, seconds: float | None = None) -> compiled.CompiledModule:
        def flags(directory: str) -> list[str]:
            return [
                *remarks.flags(f"{directory}/records"),
                *plan_rules.flags(*write_rules(directory, rules)),
            ]

        with self.compiler.compile(self.file_paths, flags=flags, seconds=seconds) as done:
            return compiled.from_records(done.pieces(), done.records(), is_plain=not rules)

    def never_return(self) -> list[str]:
        """The functions that the module declares `noreturn`, which no object or record shows."""
        command = self.compiler.command(self.file_paths)
        if "-emit-obj" not in command:
            return []
        command[command.index("-emit-obj")] = "-emit-llvm"
        text = process.run(
            [*command, "-disable-llvm-passes", "-o", "-"], self.compiler.limits
        ).stdout
        return [name.decode(errors="replace") for name in _NEVER_RETURNS.findall(text)]
