"""What a build flag may not do to a program, whatever its tests say. docs/guards.md lists it."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from compiler_opt.data.extract import build_run, link_watch
from compiler_opt.llvm import demangle, link_output, lld, objects, process
from compiler_opt.llvm.objects.parts import Definition, Piece

# Where the compiler itself puts things.
_USUAL = re.compile(
    r"\.(l?text|[ls]?(ro)?data|[lst]?bss|tdata|gcc_except_table|eh_frame|note|tm_clone_table"
    r"|(pre)?init_array|fini_array|init|fini|[cd]tors|ARM)(\..*)?",
    re.S,
)
_START_UP = frozenset(("_init", "_fini", "_start"))
_NONE = Piece(0, "", ())


class Layout:
    """Where a build's symbols went, and what its functions in sections of their own refer to."""

    def __init__(self, run: build_run.BuildRun, binaries: Sequence[str], has_script: bool) -> None:
        self._has_script = has_script
        self._linked = {path: objects.definitions(path) for path in binaries}
        self._sections = {path: objects.sections(path) for path in binaries}
        names = {found.name for definitions in self._linked.values() for found in definitions}
        pieces, self._placed = dict[str, Piece](), dict[str, str]()
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as scratch:
            for path in _objects(run, binaries, scratch):
                pieces |= objects.pieces(path)
                self._placed |= {
                    found.name: found.section
                    for found in objects.definitions(path)
                    if not _USUAL.fullmatch(found.section) or pieces.get(found.name, _NONE).section
                }
        for definitions in self._linked.values() if has_script else ():
            self._placed |= _placed_by_script(definitions)
        self._placed = {n: self._placed[n] for n in self._placed.keys() & names - _START_UP}
        self._functions = {
            found.name for each in self._linked.values() for found in each if found.is_function
        }
        self._references = {n: _targets(piece) for n, piece in pieces.items() if n in names}
        self._uses = collections.Counter(
            target for name in names & pieces.keys() for target in pieces[name].references
        )

    def violations(self, trial: Layout, changes_code: bool) -> list[str]:
        """How another build of the same binaries differs in ways that matter."""
        found = [
            f"{demangle.demangle(name)} {what}"
            for path in self._linked
            for name, what in self._moves(path, trial)
        ]
        for name in sorted(self._placed.keys() & self._functions) if changes_code else ():
            if what := self._change_of_calls(name, trial):
                found.append(f"{demangle.demangle(name)}, which is in {self._placed[name]}, {what}")
        return found

    def _moves(self, path: str, trial: Layout) -> Iterator[tuple[str, str]]:
        now = {found.name: found for found in trial._linked[path]}
        sections = {found.section for found in self._linked[path]}
        sections |= {section.name for section in self._sections[path]}
        # A program exports the variables that it takes from libraries, as long as it uses them.
        is_program = ".interp" in sections
        for name, old in sorted({found.name: found for found in self._linked[path]}.items()):
            new = now.get(name)
            if (
                old.is_strong_export
                and name not in _START_UP
                and (old.is_function or not is_program)
            ):
                if not (new and new.is_strong_export):
                    yield name, "would no longer be exported"
            if name in self._placed and new is None:
                yield name, f"would go from the section {self._placed[name]}"
            elif new and new.section != old.section and self._has_script:
                if name in self._placed or old.is_function or new.section not in sections:
                    yield name, f"would move from {old.section} to {new.section}"

    def _change_of_calls(self, name: str, trial: Layout) -> str:
        if name not in self._references:
            return ""  # It is prebuilt.
        if name not in trial._references:
            return "could not be checked"
        if new := trial._references[name] - self._references[name] - self._placed.keys():
            return f"would come to refer to {demangle.demangle(min(new))}"
        return "may be inlined out of it" if trial._uses[name] < self._uses[name] else ""


def _targets(piece: Piece) -> set[str]:
    """Unnamed data is known by the kind of its section, since flags rename those."""
    return {re.sub(r"^(\.\w+).*", r"\1", name) for name in piece.references}


def _placed_by_script(definitions: Sequence[Definition]) -> Mapping[str, str]:
    functions = [found for found in definitions if found.is_function]
    usual = collections.Counter(found.section for found in functions).most_common(1)
    return {found.name: found.section for found in functions if found.section != usual[0][0]}


def _objects(run: build_run.BuildRun, binaries: Sequence[str], scratch: str) -> list[str]:
    """What the build compiled or assembled, and what its binaries' LTO links made of that."""
    paths = [step.output for step in run.compiles]
    for number, link in enumerate(run.links):
        if os.path.realpath(link.output) in map(os.path.realpath, binaries):
            paths += [os.path.join(link.directory, w) for w in link.arguments if w.endswith(".o")]
            if any(step.lto for step in run.compiles):
                paths += _lto_objects(link, os.path.join(scratch, str(number)))
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path) and objects.is_elf(path)]


def _lto_objects(link: link_watch.SeenLink, directory: str) -> list[str]:
    os.mkdir(directory)
    flags = [*link_output.flags(directory), f"-Map={directory}/map", "-o", f"{directory}/binary"]
    # A command that compiles and links has deleted its objects.
    with contextlib.suppress(process.ToolError):
        command = [*lld.command(link.linker), *link.arguments, *flags]
        process.run(command, process.Limits(None, None), link.directory)
    return link_output.object_paths(directory)
