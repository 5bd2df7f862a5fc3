"""Compiles one module of a corpus into a temporary object."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.data import carried, corpus
from compiler_opt.llvm import command_line, link_output, objects, process, session, toolchain
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.problems import inlining
from compiler_opt.problems.problem import Problem


class Compilation(NamedTuple):
    """A finished compile. Its files last for the `with` block."""

    object_path: str
    episode: session.Episode
    directory: str

    def pieces(self) -> dict[str, Piece]:
        return objects.all_pieces(self.object_path)

    def records(self) -> bytes:
        """The optimisation records, if they were asked for and anything was optimised."""
        return link_output.records(self.directory)


def run(
    command: Sequence[str],
    advisor: session.Advisor | None,
    problem: Problem,
    directory: str,
    limits: process.Limits,
    cwd: str | None = None,
) -> session.Episode:
    """Runs a compile or a link, plainly or with a channel in `directory`."""
    if advisor is None:
        process.run(command, limits, cwd)
        return session.Episode()
    flags = problem.flags(base := f"{directory}/channel", is_learned=advisor.is_learned)
    with session.Session([*command, *flags], [base], limits, cwd=cwd) as running:
        running.answer_all(advisor)
    return running.episodes[0]


@dataclasses.dataclass(frozen=True)
class ModuleCompiler:
    """Runs clang on a module's `file_paths`: its bitcode, its command and any ThinLTO index."""

    clang_path: str
    launcher_path: str | None = None
    limits: process.Limits = process.DEFAULT_LIMITS
    edits: corpus.FlagEdits = dataclasses.field(default_factory=corpus.FlagEdits)
    command_override: Sequence[str] | None = None

    @contextlib.contextmanager
    def compile(
        self,
        file_paths: Sequence[str],
        advisor: session.Advisor | None = None,
        problem: Problem = inlining.INLINING,
        *,
        flags: Callable[[str], Sequence[str]] = lambda directory: (),
        seconds: float | None = None,
    ) -> Iterator[Compilation]:
        """Compiles a module, plainly if there is no advisor.

        `flags` gives more -cc1 flags, which may name files in the compile's own directory.
        """
        command = self.command(file_paths)
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            output, more = os.path.join(directory, "o"), list(flags(directory))
            if "-cc1" not in command:
                more = [word for flag in more for word in ("-Xclang", flag)]
            full = [*command, "-o", output, *more]
            try:
                episode = run(full, advisor, problem, directory, self.limits_within(seconds))
                if not os.path.exists(output):
                    raise process.ToolError(1, full, "", "the compiler wrote no object")
            except process.ToolError as error:
                # Without the channel, which would wait for ever if a user pasted the command.
                error.cmd = [*command, "-o", os.devnull]
                raise
            yield Compilation(output, episode, directory)

    def limits_within(self, seconds: float | None) -> process.Limits:
        if seconds is None:
            return self.limits
        return self.limits._replace(seconds=min(seconds, self.limits.seconds or seconds))

    def command(self, file_paths: Sequence[str]) -> list[str]:
        """The command that compiles a module, less its output."""
        override, clang = self.command_override, str(self.clang_path)
        for path in file_paths:
            if not os.path.isfile(path) and not (path == file_paths[1] and override):
                raise errors.CorpusError(f"{path} is missing. Extract the corpus again.")
        arguments = list(override or corpus.read_command(file_paths[1]))
        launcher = [self.launcher_path] if self.launcher_path else []
        inputs = corpus.input_arguments(file_paths)
        # MLGO's overrides for ThinLTO corpora may be written for the driver.
        if override and "-c" in arguments and "-cc1" not in arguments:
            return [*launcher, *toolchain.driver(clang), *self.edits.apply(arguments), *inputs]
        files = carried.find(arguments, file_paths[1])
        arguments = self.edits.apply(corpus.backend_arguments(arguments, has_files=bool(files)))
        if files is None:
            return [*launcher, clang, "-cc1", *arguments, *inputs]
        tools = [toolchain.which(tool) or tool for tool in (*launcher, clang)]
        return carried.run_in(files[1], [*tools, "-cc1", *arguments, *inputs])

    def prelink_command(self, file_paths: Sequence[str], lto: str) -> list[str]:
        """The command, less its output, that makes a module's object for "full" or "thin" LTO."""
        command = [word for word in self.command(file_paths) if word != "-emit-obj"]
        return [*command, "-emit-llvm-bc", f"-flto={lto}", "-flto-unit"]


def is_c(file_paths: Sequence[str]) -> bool:
    """Whether a module's source is C, by the name in its command."""
    arguments = corpus.read_command(file_paths[1]) if os.path.isfile(file_paths[1]) else ()
    return command_line.is_c(corpus.main_file_name(arguments))
