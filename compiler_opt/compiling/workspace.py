"""A corpus together with the tools and settings that compile it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any

from compiler_opt.base import identity
from compiler_opt.compiling import module_compiler, settings
from compiler_opt.compiling.workers import executors
from compiler_opt.data.corpus import Corpus, FlagEdits, Module
from compiler_opt.llvm import toolchain
from compiler_opt.policies import loading
from compiler_opt.problems import inlining, support
from compiler_opt.problems.problem import Problem


@dataclasses.dataclass(frozen=True)
class Workspace:
    """All that a command needs to compile a corpus's modules."""

    corpus: Corpus
    compiler: toolchain.Compiler
    llvm_size_path: str | None = None
    launcher_path: str | None = None
    compiling: settings.Compile = settings.Compile()
    edits: FlagEdits = dataclasses.field(default_factory=FlagEdits)
    problem: Problem = inlining.INLINING
    code_fingerprint: str = ""  # Of the user's own runner, cost and problem.

    @functools.cached_property
    def support(self) -> support.Support:
        return support.of(self.compiler, self.problem)

    @property
    def module_compiler(self) -> module_compiler.ModuleCompiler:
        """What a worker compiles the modules with, on this machine or another."""
        return module_compiler.ModuleCompiler(
            executors.CompilerPath(self.compiler.path),
            self.launcher_path,
            self.compiling.limits,
            self.edits,
            self.corpus.command_override,
        )

    def checked_policy(self, path: str | None) -> str:
        """Resolves a policy, or '' for the heuristic, if the compiler can run it."""
        return self._checked(path, has_more_features=False)

    def _checked(self, path: str | None, *, has_more_features: bool) -> str:
        if not path:
            self.support.require_default()
            return ""
        directory = loading.resolve(path)
        policy = loading.load(directory, self.problem)
        loading.check(policy, self.support, has_more_features=has_more_features)
        return directory

    def key(self, module: Module) -> str:
        """Changes with the module, its command or the tools, and so whenever its size may."""
        return identity.fingerprint(self._identity, module.digest())

    @functools.cached_property
    def _identity(self) -> str:
        return identity.fingerprint(
            self.compiler.identity,
            self.llvm_size_path,
            self.launcher_path,
            self.corpus.command_override,
            self.edits,
            self.code_fingerprint or None,
        )

    def describe(self) -> dict[str, Any]:
        """The corpus and the compiler, as a manifest or a result names them."""
        described = {"corpus": self.corpus.path, "compiler": self.compiler.version}
        return described | describe_vocabulary(self.problem)


def describe_vocabulary(problem: Problem) -> dict[str, str]:
    """A manifest's entry for the problem's vocabulary, if it has one."""
    digest = hashlib.sha256(problem.vocabulary).hexdigest()
    return {"vocabulary_sha256": digest} if problem.vocabulary else {}
