"""What a plan adds to a link that gcc or GNU ld runs."""

from __future__ import annotations

import os
import re

from compiler_opt import errors
from compiler_opt.compiling import marks, rules
from compiler_opt.llvm import gcc, input_files, lto_plugin
from compiler_opt.shrink.launcher import compile_command
from compiler_opt.shrink.plan import index, scope

_LD = re.compile(r"(.*-)?ld(\.bfd|\.gold)?")


def kind(command: compile_command.CompileCommand) -> str:
    """As `scope.Binary.linker` has it. Empty for any other tool."""
    name = os.path.basename(command.tool)
    if _LD.fullmatch(name) and not command.is_lld:
        return scope.LD
    return scope.GCC if gcc.has_its_name(name) and not command.compiler() else ""


def flags(
    command: compile_command.CompileCommand, plan: index.Index, binary: scope.Binary, path: str
) -> list[str]:
    """The build flags."""
    if kind(command) not in (scope.GCC, scope.LD):
        raise errors.Error(
            f"the plan is for a link of {binary.name} by GNU's {binary.linker}. Shrink this build."
        )
    has_lto = not {"lto", "thin-lto"}.isdisjoint(binary.flags(plan.flags))
    plugin = lto_plugin.for_inputs(input_files.named_by(command.expanded)) if has_lto else None
    words = scope.for_tool(kind(command), binary.for_gnu(plan.flags, path, plugin))
    return [*binary.for_gcc(plan.flags), *words]


def options(
    command: compile_command.CompileCommand, plan: index.Index, link: index.Entry, path: str
) -> list[str]:
    """Its rules are in its bitcode already."""
    has_plugin = any(lto_plugin.NAME in word for word in command.expanded)
    if not has_plugin and not (
        command.compiler() and any(w[:5] == "-flto" for w in command.expanded)
    ):
        raise errors.Error(f"{link.object} is linked without LTO, so it cannot take its options.")
    has_rules = any(module.rules for module in plan.entries)
    words = rules.link_flags("", b"", link.option_names, "", has_rules)
    words = [word.replace("--mllvm=", "-plugin-opt=", 1) for word in words]
    mark = os.path.join(path, marks.script(marks.RULES, link.object))
    return scope.for_tool(kind(command), [*words, mark] if os.path.isfile(mark) else words)
