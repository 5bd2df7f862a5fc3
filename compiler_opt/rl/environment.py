"""A corpus together with the tools that compile it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

from compiler_opt.data import corpus as corpora
from compiler_opt.llvm import toolchain
from compiler_opt.rl import compilation_runner, inlining_runner, policy, settings


class CompilerPath(str):
    """A cluster's worker uses its own copy of this compiler."""

    __slots__ = ()


class SizeToolPath(str):
    """A cluster's worker that lacks this tool reads sizes in process."""

    __slots__ = ()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Environment:
    corpus: corpora.Corpus
    compiler: toolchain.Compiler
    llvm_size_path: str | None = None
    launcher_path: str | None = None

    def inlining_runner(self, seed: int | None = None) -> inlining_runner.InliningRunner:
        return inlining_runner.InliningRunner(
            **self._arguments(),
            seed=seed,
            limits=settings.Compile().limits,
            command_override=self.corpus.command_override,
        )

    def runner(self, seed: int | None = None) -> compilation_runner.CompilationRunner:
        """The runner that gin chooses for collecting."""
        custom: Callable[..., Any] | None = settings.Collect().runner
        return custom(**self._arguments()) if custom else self.inlining_runner(seed)

    def _arguments(self) -> dict[str, Any]:
        return {
            "clang_path": CompilerPath(self.compiler.path),
            "llvm_size_path": self.llvm_size_path and SizeToolPath(self.llvm_size_path),
            "launcher_path": self.launcher_path,
            "moving_average_decay_rate": settings.Collect().moving_average_decay_rate,
        }

    def checked_policy(self, path: str | None) -> str:
        """Resolves a policy, or '' for the heuristic, if the compiler can run it."""
        if not path:
            self.compiler.require_heuristic()
            return ""
        directory = policy.resolve(path)
        policy.check(policy.load(directory), self.compiler)
        return directory

    def key(self, module: corpora.Module) -> str:
        """Changes with the module, its command or the tools, and so whenever its size may."""
        return fingerprint(self._identity, module.digest())

    @functools.cached_property
    def _identity(self) -> str:
        custom = settings.Collect().runner
        return fingerprint(
            self.compiler.identity,
            self.llvm_size_path,
            self.launcher_path,
            self.corpus.command_override,
            corpora.FlagEdits(),
            custom and (custom.__module__, custom.__qualname__),
        )

    def describe(self) -> dict[str, Any]:
        return {"corpus": self.corpus.path, "compiler": self.compiler.version}
