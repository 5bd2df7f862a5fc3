"""Runs an LTO link as if it were one module, whose size is the binary's."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from compiler_opt.compiling import module_compiler
from compiler_opt.compiling.policy_module import PolicyModule
from compiler_opt.data import corpus, links
from compiler_opt.llvm import link_output, lld, remarks, session
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.rl import problem_runner


class LinkModule(corpus.Module):
    """Stands for a link among modules. Its `directory` is a hash of the link's inputs and flags."""

    @classmethod
    def of(cls, link: links.StoredLink) -> LinkModule:
        return cls(os.path.basename(link.binary), link.digest())

    @property
    def file_paths(self) -> tuple[str, ...]:
        return self.name, self.directory

    def digest(self) -> str:
        return self.directory


class _Linked(module_compiler.Compilation):
    def pieces(self) -> dict[str, Piece]:
        return link_output.pieces(self.directory)


class LinkRunner(problem_runner.ProblemRunner):
    """Takes a LinkModule's `file_paths`. `c_links` are the names of those that have only C."""

    is_link = True

    def __init__(
        self, recorded: Sequence[links.StoredLink], c_links: Sequence[str], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._links = {LinkModule.of(link).file_paths: link for link in recorded}
        self._c_links = c_links

    @contextlib.contextmanager
    def compile(
        self,
        file_paths: Sequence[str],
        advisor: session.Advisor | None,
        recorded: str = "",
        seconds: float | None = None,
    ) -> Iterator[module_compiler.Compilation]:
        link, problem = self._links[tuple(file_paths)], self.problem
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            command = [*link.command(), "-o", output := os.path.join(directory, "binary")]
            if recorded or problem.is_per_function:
                command += link_output.flags(directory, recorded or remarks.SPILL_PASSES)
            if advisor is not None:
                command += lld.channel_flags(link.lto, command, inlines=not problem.is_per_function)
            limits = self.compiler.limits_within(seconds)
            episode = module_compiler.run(
                command, advisor, problem, directory, limits, link.directory
            )
            yield _Linked(output, episode, directory)

    def is_c(self, file_paths: Sequence[str]) -> bool:
        return file_paths[0] in self._c_links

    def _digest(self, file_paths: Sequence[str]) -> str:
        return file_paths[1]


@dataclasses.dataclass(frozen=True)
class PolicyLink(PolicyModule):
    """A link under a policy, which its `runner` links where a module would be compiled."""

    runner: problem_runner.ProblemRunner = dataclasses.field(kw_only=True)

    @property
    def is_c(self) -> bool:
        return self.runner.is_c(self.file_paths)

    def advisor(self) -> session.Advisor:
        return self.runner.advisor(self.file_paths, self.policy_path)

    def compile(
        self, advisor: session.Advisor | None, recorded: str = "", seconds: float | None = None
    ) -> contextlib.AbstractContextManager[module_compiler.Compilation]:
        return self.runner.compile(self.file_paths, advisor, recorded, seconds)
