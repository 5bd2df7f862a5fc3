"""Adds a plan's build flags to the compiles and links that are in its scope."""

from __future__ import annotations

import os
import zlib

from compiler_opt.base import files
from compiler_opt.compiling import marks
from compiler_opt.llvm import gcc, input_files
from compiler_opt.shrink.launcher import compile_command
from compiler_opt.shrink.plan import build_flags, gcc_options, index
from compiler_opt.shrink.plan import scope as scopes

MAKES_NO_CODE = frozenset(("-E", "-S", "-M", "-MM", "-r", "-fsyntax-only", "-cc1", "-cc1as"))


def apply(
    command: compile_command.CompileCommand, plan: index.Index, path: str
) -> tuple[compile_command.CompileCommand, bool]:
    """The command with its flags, and whether it may have the plan's rules too."""
    words = command.expanded
    if not command.has_inputs() or not MAKES_NO_CODE.isdisjoint(words):
        return command, True
    if plan.scope and gcc.has_its_name(command.tool) and (release := gcc.release(command.tool)):
        return _for_gcc(command, plan, path, release)
    is_linker = command.is_lld
    if plan.scope and "-c" not in words:
        binary = plan.scope.binary(os.path.basename(command.named_output))
        if binary and binary.linker in (scopes.GCC, scopes.LD):
            from compiler_opt.shrink.launcher import at_gnu_link

            if _is_elsewhere(plan.scope, [], words, os.path.abspath(command.named_output), path):
                return command, False
            return command.with_flags(at_gnu_link.flags(command, plan, binary, path)), True
    if not (plan.flags or plan.scope) or not (is_linker or command.compiler()):
        return command, True
    names, output = plan.flags, os.path.abspath(command.named_output)
    if command.asks_for_cfi:
        names = [name for name in names if name != "no-lto"]
    is_compile = "-c" in words or output.endswith(build_flags.HEADERS)
    if is_compile and any(word.endswith((".s", ".S")) for word in words):
        return command, True
    sources, binary = list[scopes.Source](), scopes.Binary("")
    if plan.scope:  # A plan of version 2 has none, and is for every compile and link.
        sources = _sources(plan.scope, words, output if is_compile else "")
        if any(source.gcc for source in sources):
            name = os.path.basename(command.tool)
            compile_command.note_once(
                f"the plan is for gcc, and does nothing to what {name} compiles.", key=(path, name)
            )
            return command, False
        binary = plan.scope.binary(os.path.basename(output))
        is_known = bool(sources) if is_compile else binary is not None
        if not is_known or _is_elsewhere(plan.scope, sources, words, output, path):
            needs_lld = not is_compile and not is_linker and _has_our_bitcode(names, words)
            lld = build_flags.for_link(["lld"]) if needs_lld else []
            return command.with_flags(lld), not is_known
    if not is_compile and (binary.noinline or binary.walled):
        if command.asks_for_cfi or input_files.has_cfi(input_files.named_by(words)):
            binary = binary._replace(noinline=(), walled=())
    if is_compile:
        flags = scopes.for_compile(names, sources)
    elif is_linker:
        flags = [*build_flags.for_lld(binary.flags(names)), *binary.repairs(names, path)]
    else:
        flags = scopes.for_link(names, binary, path, sources)
    is_header = output.endswith(build_flags.HEADERS)
    if plan.marks and len(sources) == 1 and command.can_be_marked and not is_header:
        if own := scopes.for_compile(plan.flags, sources):
            flags += marks.for_compile(marks.of_flags(sources[0].source, own))
    return command.with_flags(flags), True


def _for_gcc(
    command: compile_command.CompileCommand, plan: index.Index, path: str, release: str
) -> tuple[compile_command.CompileCommand, bool]:
    """As `apply`, for a command of gcc's, which may compile, link or do both."""
    words, output = command.expanded, os.path.abspath(command.named_output)
    is_compile = "-c" in words
    binary = None if is_compile else plan.scope.binary(os.path.basename(output))
    binary = binary if binary and binary.linker in (scopes.GCC, scopes.LD) else None
    sources = [s for s in _sources(plan.scope, words, output if is_compile else "") if s.gcc]
    if not (sources if is_compile else binary):
        return command, True
    if _is_elsewhere(plan.scope, sources, words, output, path):
        return command, False
    tuned_with = next((each.gcc for each in (*sources, binary) if each and each.gcc), release)
    if tuned_with != release:
        compile_command.note_once(
            f"using a plan from gcc {tuned_with} with {release}, less its options. Shrink again "
            "to get those.",
            key=(path, tuned_with, release),
        )
        sources = [source._replace(options=()) for source in sources]
    flags = []
    if binary:
        from compiler_opt.shrink.launcher import at_gnu_link

        flags += at_gnu_link.flags(command, plan, binary, path)
        flags += binary.options if tuned_with == release else ()
    flags += scopes.for_compile(plan.flags, sources) if sources else ()
    if plan.marks and len(sources) == 1:
        flags += marks.for_gcc(sources[0].gcc_mark(plan.flags))
    if any(map(gcc_options.is_rule, flags)):
        flags += compile_command.colour_flags(words)
        compile_command.filter_stderr(gcc_options.NOISE)
    return command.with_flags(flags), not is_compile


def _sources(scope: scopes.Scope, words: list[str], output: str) -> list[scopes.Source]:
    known = {source.source.rpartition("/")[2] for source in scope.sources}
    paths = (word for word in words if word.rpartition("/")[2] in known and word[:1] != "-")
    matches = (index.look_up(scope.sources, os.path.abspath(path), output) for path in paths)
    return [source for source in matches if source]


def _has_our_bitcode(names: list[str], words: list[str]) -> bool:
    """Another program may link a library that the plan has turned into bitcode."""
    if {"lto", "thin-lto"}.isdisjoint(names) or any(word.startswith("-flto") for word in words):
        return False
    return any(input_files.bitcode(input_files.named_by(words)))


def _is_elsewhere(
    scope: scopes.Scope, sources: list[scopes.Source], words: list[str], output: str, path: str
) -> bool:
    """Whether a command is of another configuration than the plan's.

    A link's own flags seldom say, so each compile that is leaves a mark for its object.
    """
    if not sources:
        known = {source.object.rpartition("/")[2] for source in scope.sources}
        objects = [os.path.abspath(word) for word in words if word.rpartition("/")[2] in known]
        marked = [os.path.exists(_mark(path, place)) for place in objects or [os.getcwd()]]
        return 2 * sum(marked) >= len(marked)
    built = scopes.configuration(words)
    is_other = all(source.built != built for source in sources)
    for mark in (_mark(path, output), _mark(path, os.getcwd())):
        try:
            if is_other:
                files.write_atomically(mark, b"")
            else:
                os.unlink(mark)
        except OSError:
            pass
    if is_other:
        compile_command.note_once(
            f"the plan is for a build with {sources[0].built}, and does nothing in this one, "
            f"which has {built}.",
            key=(path, "configuration"),
        )
    return is_other


def _mark(plan_path: str, place: str) -> str:
    key = os.fsencode(f"{plan_path}\0{place}")
    return files.cache_dir("elsewhere", f"{zlib.crc32(key):08x}{zlib.adler32(key):08x}")
