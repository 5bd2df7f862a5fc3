"""Finds a command's link, which clang's driver may run, and what a plan adds to it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.compiling import marks, rules
from compiler_opt.llvm import input_files, lld
from compiler_opt.llvm.llvm_options import ENDINGS
from compiler_opt.shrink.launcher import at_gnu_link, compile_command
from compiler_opt.shrink.plan import index


class Link(NamedTuple):
    """The linker that a command runs, and its arguments."""

    linker: str
    arguments: Sequence[str]
    prefix: Sequence[str]  # What the command needs before each flag that is for the linker.

    @property
    def lld_version(self) -> str:
        """Empty for any other linker."""
        return lld.version(self.linker)

    def for_command(self, flags: Sequence[str]) -> list[str]:
        return [word for flag in flags for word in (*self.prefix, flag)]


def link_of(command: compile_command.CompileCommand) -> Link | None:
    """None if clang's driver says that the command does not link."""
    if not command.compiler():
        return Link(command.tool, command.expanded, ())
    from compiler_opt.llvm import driver, process

    try:
        jobs = driver.jobs(command.start, command.arguments)
    except process.ToolError:
        return None  # The driver will say why.
    if not jobs or jobs[-1].is_cc1:
        return None
    return Link(jobs[-1].executable, jobs[-1].arguments, ["-Xlinker"])


def flags(command: compile_command.CompileCommand, plan: index.Index, path: str) -> list[str]:
    """Empty unless the command makes one of the plan's binaries."""
    name = os.path.basename(command.named_output)
    if (entry := plan.link(name)) and entry.linker == index.GNU:
        return at_gnu_link.options(command, plan, entry, path)
    if entry is None or (link := link_of(command)) is None:
        return []
    if not (version := link.lld_version):
        raise errors.Error(
            f"{name} is linked by {os.path.basename(link.linker)}, which cannot take a plan. Link "
            "it with -fuse-ld=lld."
        )
    file = entry.rules and os.path.join(path, entry.rules)
    # Another release may not know LLVM's own.
    tuned_with, release = entry.linker or plan.release, lld.release(version)
    if not (is_same := release == tuned_with):
        compile_command.note_once(
            f"using a plan for lld {tuned_with} with lld {release}, less its options for the link. "
            "Tune again to check its guards and its saving.",
            key=(path, tuned_with, version),
        )
    options = [name for name in entry.option_names if is_same or name in ENDINGS]
    has_rules_before = any(module.rules for module in plan.entries)
    content = rules.read(file)[0] if file else b""
    passes, mark = entry.passes, os.path.join(path, marks.script(marks.RULES, entry.object))
    if (file or ENDINGS.keys() & options) and _has_cfi(command, link):
        passes, file, content, mark = "", "", b"", ""
        compile_command.note_once(
            f"{name} is linked without its rules, since lld would drop its CFI checks with them.",
            key=(path, name, "cfi"),
        )
    words = rules.link_flags(file, content, options, passes, has_rules_before)
    return link.for_command([*words, mark] if words and os.path.isfile(mark) else words)


def _has_cfi(command: compile_command.CompileCommand, link: Link) -> bool:
    """A command that compiles too has no objects yet, and one that only links may not say."""
    return command.asks_for_cfi or input_files.has_cfi(input_files.named_by(link.arguments))


def for_policy(command: compile_command.CompileCommand, *, inlines: bool) -> Link | None:
    """The command's link, if it is by lld for ELF and so may do LTO that a policy can steer."""
    if not command.start or not command.has_inputs() or (link := link_of(command)) is None:
        return None
    if "ld.lld" not in os.path.basename(link.linker) and not command.is_lld:
        if any(word in ("-plugin", "-lto_library") for word in link.arguments) and any(
            word.startswith("-flto") for word in command.expanded
        ):
            raise errors.Error(
                f"{os.path.basename(link.linker)} cannot take a policy. Link with -fuse-ld=lld."
            )
        return None
    taken = (
        "opt-remarks-",
        "lto-obj-path",
        "thinlto-index-only",
        *(["lto-newpm-passes"] if inlines else []),
    )
    if any(part in word for word in link.arguments for part in taken):
        return None
    return None if inlines and _has_cfi(command, link) else link
