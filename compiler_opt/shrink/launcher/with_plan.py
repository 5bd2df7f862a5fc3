"""Adds a plan's rules to a compile. This runs for every file of a build, so it imports little."""

from __future__ import annotations

import os

from compiler_opt import errors
from compiler_opt.compiling import attributes, marks, rules
from compiler_opt.llvm import command_line, llvm_options, toolchain
from compiler_opt.shrink.launcher import compile_command, with_flags
from compiler_opt.shrink.plan import index

_NEEDS_THE_DRIVER = ("-fno-lto", "-working-directory", "--config", "-x", "-emit-", "-cc1")


def apply(
    command: compile_command.CompileCommand, plan: index.Index, path: str
) -> list[str] | None:
    """Returns the command to run, or None if the plan does not have the file."""
    if any(llvm_options.MARK in word for word in command.expanded):
        return command.words  # plan.cmake has been here.
    if plan.links and "-c" not in command.expanded:
        from compiler_opt.shrink.launcher import at_link

        if flags := at_link.flags(command, plan, path):
            return _with_flags(command, flags)
    if "-c" not in command.expanded:
        _note_other_name(command, plan)
    if (entry := _entry(command, plan)) is None:
        return None
    if not any(entry.effect) or (compiler := command.compiler()) is None:
        return command.words
    if command.source and command.is_lto != bool(plan.links):
        raise errors.Error(
            f"the plan is for a build with{'' if plan.links else 'out'} -flto, under which "
            "inlining happens at the link. Extract this build with --build_command, and tune it."
        )
    file, options = entry.rules and os.path.join(path, entry.rules), entry.option_names
    if compiler.version != plan.compiler:
        _note_other_compiler(path, plan.compiler, compiler)
        # Another release may not know them.
        options = options if toolchain.release_name(compiler.version) == plan.release else ()
    content, lines, _ = rules.read(file) if file else (b"", {}, {})
    if features := {attributes.split(line.partition(",")[2])[0] for line in lines} - {""}:
        _require_features(command, features)
    flags = rules.flags(file, content, options)
    if plan.marks and command.can_be_marked:
        flags += marks.for_compile(marks.of_rules(entry.source, entry.option_names, content))
    return _with_flags(command, flags + compile_command.colour_flags(command.expanded))


def _note_other_name(command: compile_command.CompileCommand, plan: index.Index) -> None:
    """Tests and tools have code of their own. A link of nothing but the plan's is its binary."""
    name, words = os.path.basename(command.named_output), command.expanded
    if not plan.binary_names or index.unversioned(name) in plan.binary_names:
        return
    entries = plan.scope.sources if plan.scope else plan.entries
    known = {path.rpartition("/")[2] for entry in entries for path in (entry.object, entry.source)}
    inputs = (word for word in words if word.endswith(".o") or command_line.is_source(word))
    given = {word.rpartition("/")[2] for word in inputs if word[:1] != "-"} - {name}
    if given and given <= known and with_flags.MAKES_NO_CODE.isdisjoint(words):
        compile_command.say(
            f"note: the plan is for {', '.join(plan.binary_names)}, so the link of {name} gets "
            "none of it. If that binary was renamed, shrink or tune again."
        )


def _require_features(command: compile_command.CompileCommand, features: set[str]) -> None:
    """A line that repeats another processor's features would make code for that one."""
    from compiler_opt.llvm import ir, process

    asked = [*command.start, *command.arguments, *attributes.SHOW_FEATURES]
    try:
        text = bytes(process.run(asked, process.Limits(None, None)).stdout)
    except process.ToolError:
        return  # The compiler will say why.
    if {ir.read(text).features} != features:
        raise errors.Error(attributes.OTHER_FEATURES)


def _with_flags(command: compile_command.CompileCommand, flags: list[str]) -> list[str]:
    compile_command.filter_stderr(rules.NOISE)
    return command.words_with(flags)


def _entry(command: compile_command.CompileCommand, plan: index.Index) -> index.Entry | None:
    """Asking the driver takes as long as a small compile, so it is asked only in case of doubt."""
    names = [entry.source.rpartition("/")[2] for entry in plan.entries]
    known = set(names)
    words = [word for word in command.expanded if word[:1] != "-"]
    sources = [w for w in words if w.rpartition("/")[2] in known or command_line.is_source(w)]
    if not any(source.rpartition("/")[2] in known for source in sources):
        return None
    if (
        len(sources) == 1
        and "-c" in command.expanded
        and names.count(sources[0].rpartition("/")[2]) == 1
        and any(word.startswith("-flto") for word in command.expanded) == bool(plan.links)
        and not any(word.startswith(_NEEDS_THE_DRIVER) for word in command.expanded)
    ):
        return index.look_up(plan.entries, os.path.abspath(sources[0]), "")
    if command.job():
        return index.look_up(plan.entries, command.source, command.output)
    is_several = len(sources) > 1 or "-c" not in command.expanded
    if is_several and with_flags.MAKES_NO_CODE.isdisjoint(command.expanded) and command.compiler():
        for source in sources:
            if (entry := index.look_up(plan.entries, os.path.abspath(source), "")) and any(
                entry.effect
            ):
                raise errors.Error(
                    f"{source} gets its rules only in a command that compiles it alone, with -c."
                )
    return None


def _note_other_compiler(path: str, tuned_with: str, compiler: toolchain.Compiler) -> None:
    from compiler_opt.shrink.plan import probe

    probe.require_rules(compiler)
    compile_command.note_once(
        f"using a plan from {tuned_with} with {compiler.version}. Tune again to check its guards "
        "and its saving.",
        key=(path, tuned_with, compiler.version),
    )
