"""A corpus together with the tools and settings that compile it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any

from compiler_opt import errors, identity
from compiler_opt.data import corpus as corpora
from compiler_opt.execution import executors
from compiler_opt.llvm import command_line, toolchain
from compiler_opt.policies import loading
from compiler_opt.problems import catalogue, inlining
from compiler_opt.problems import problem as problems
from compiler_opt.problems import support as supports
from compiler_opt.rl import compilation_runner, costs, link_runner, problem_runner, settings


@dataclasses.dataclass(frozen=True)
class Workspace:
    """All that a command needs to compile a corpus's modules."""

    corpus: corpora.Corpus
    compiler: toolchain.Compiler
    llvm_size_path: str | None = None
    launcher_path: str | None = None
    compiling: settings.Compile = settings.Compile()
    collecting: settings.Collect = settings.Collect()
    edits: corpora.FlagEdits = dataclasses.field(default_factory=corpora.FlagEdits)
    problem: problems.Problem = inlining.INLINING

    def with_problem(self, policy_path: str | None = None) -> Workspace:
        """For the problem that the settings name, or else for the policy's."""
        return dataclasses.replace(self, problem=chosen_problem(self.collecting, policy_path))

    @property
    def cost_kind(self) -> str:
        """What `costs.measure` gives here."""
        return (
            f"{'function' if self.problem.is_per_function else 'module'} {self.collecting.reward}"
        )

    @functools.cached_property
    def support(self) -> supports.Support:
        return supports.of(self.compiler, self.problem)

    @property
    def is_linked(self) -> bool:
        """Whether the modules are LTO links, whose sizes are those of binaries."""
        return isinstance(self.corpus.modules[0], link_runner.LinkModule)

    def with_links_as_modules(self) -> Workspace:
        """Under LTO it is the link that inlines, so that is where a policy is run."""
        if not self.corpus.links or self.collecting.runner:
            return self
        modules = tuple(map(link_runner.LinkModule.of, self.corpus.links))
        return dataclasses.replace(self, corpus=dataclasses.replace(self.corpus, modules=modules))

    def problem_runner(self, seed: int | None = None) -> problem_runner.ProblemRunner:
        arguments: dict[str, Any] = self._arguments() | {
            "seed": seed,
            "problem": self.problem,
            "limits": self.compiling.limits,
            "edits": self.edits,
            "command_override": self.corpus.command_override,
        }
        if not self.is_linked:
            return problem_runner.ProblemRunner(**arguments)
        sources = self.corpus.origin.get("sources", {})
        c_links = [
            module.name
            for module, link in zip(self.corpus.modules, self.corpus.links, strict=True)
            if all(command_line.is_c(sources.get(name, "")) for name in link.modules)
        ]
        return link_runner.LinkRunner(self.corpus.links, c_links, **arguments)

    def runner(self, seed: int | None = None) -> compilation_runner.CompilationRunner:
        """The runner that the settings choose for collecting."""
        custom = self.collecting.runner
        return custom(**self._arguments()) if custom else self.problem_runner(seed)

    def _arguments(self) -> dict[str, Any]:
        return {
            "clang_path": executors.CompilerPath(self.compiler.path),
            "llvm_size_path": self.llvm_size_path and executors.SizeToolPath(self.llvm_size_path),
            "launcher_path": self.launcher_path,
            "moving_average_decay_rate": self.collecting.moving_average_decay_rate,
        }

    def checked_policy(self, path: str | None) -> str:
        """Resolves a policy, or '' for the heuristic, if the compiler can run it."""
        if not path:
            self.support.require_default()
            return ""
        directory = loading.resolve(path)
        loading.check(loading.load(directory), self.support)
        return directory

    def key(self, module: corpora.Module) -> str:
        """Changes with the module, its command or the tools, and so whenever its size may."""
        return identity.fingerprint(self._identity, module.digest())

    @functools.cached_property
    def _identity(self) -> str:
        custom, edits = self.collecting.runner, self.edits
        return identity.fingerprint(
            self.compiler.identity,
            self.llvm_size_path,
            self.launcher_path,
            self.corpus.command_override,
            identity.Spelling(
                f"FlagEdits(additional_flags={edits.additional_flags!r}, "
                f"delete_flags={edits.delete_flags!r}, replace_flags={edits.replace_flags!r})"
            ),
            custom and (custom.__module__, custom.__qualname__),
        )

    def describe(self) -> dict[str, Any]:
        """For a manifest or a result. Plain inlining goes unsaid, as its identities began."""
        described = {"corpus": self.corpus.path, "compiler": self.compiler.version}
        if self.problem.name != inlining.INLINING.name:
            described |= {"problem": self.problem.name, "reward": self.collecting.reward}
        return described | describe_vocabulary(self.problem)


def describe_vocabulary(problem: problems.Problem) -> dict[str, str]:
    """Its entry in a manifest, if the problem has one."""
    digest = hashlib.sha256(problem.vocabulary).hexdigest()
    return {"vocabulary_sha256": digest} if problem.vocabulary else {}


def chosen_problem(how: settings.Collect, policy_path: str | None) -> problems.Problem:
    """The policy's problem if there is a policy, which the settings must not contradict."""
    problem = catalogue.named(how.problem or inlining.INLINING.name)
    if how.ir2vec_vocabulary:
        if problem is not inlining.INLINING:
            raise errors.Error("only inlining has embeddings. Unset Collect.ir2vec_vocabulary.")
        problem = inlining.with_vocabulary(how.ir2vec_vocabulary)
    if policy_path and not how.runner:
        own = loading.load(policy_path).problem
        if how.problem and own.name != problem.name:
            raise errors.PolicyError(
                f"{policy_path} takes {own.name} decisions, and Collect.problem is "
                f"{how.problem!r}. Leave that setting, or its config, out."
            )
        if own.vocabulary and problem.vocabulary not in (b"", own.vocabulary):
            raise errors.PolicyError(
                f"{policy_path} was trained with another vocabulary. Unset "
                "Collect.ir2vec_vocabulary, since the policy has its own."
            )
        problem = problem if problem.name == own.name and not own.vocabulary else own
    if how.reward == costs.SPILL_COST and not problem.is_per_function:
        raise errors.Error("Collect.reward='spill_cost' is for register allocation's problems.")
    if how.runner and problem is not inlining.INLINING:
        raise errors.Error("Collect.runner chooses its own problem. Unset Collect.problem.")
    return problem
