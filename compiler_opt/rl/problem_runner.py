"""Compiles modules with stock clang, answering its questions about one problem."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Sequence

from compiler_opt import files, settings
from compiler_opt.data import corpus
from compiler_opt.data import trace as traces
from compiler_opt.llvm import objects, process, remarks, session, toolchain
from compiler_opt.policies import interface, loading
from compiler_opt.problems import problem as problems
from compiler_opt.problems import support
from compiler_opt.rl import compilation_runner, module_compiler, size_check


class ProblemRunner(compilation_runner.CompilationRunner):
    """Rewards a compile by its object's size. `problem` is given, or named by a subclass.

    With no `llvm_size_path`, sizes are read in process, and the compiler's own llvm-size confirms
    the default ones. With a `seed`, a policy's decisions are sampled, from a stream that depends
    only on the seed and the module; otherwise they are greedy. With no `edits`, those that gin has
    are used.
    """

    problem: problems.Problem
    is_link = False

    def __init__(
        self,
        clang_path: str | None,
        llvm_size_path: str | None,
        launcher_path: str | None = None,
        moving_average_decay_rate: float = 1,
        *,
        seed: int | None = None,
        limits: process.Limits = process.DEFAULT_LIMITS,
        edits: corpus.FlagEdits | None = None,
        command_override: Sequence[str] | None = None,
        problem: problems.Problem | None = None,
    ) -> None:
        clang_path = clang_path or support.find_compiler().path
        super().__init__(clang_path, llvm_size_path, launcher_path, moving_average_decay_rate)
        self._seed, self.problem = seed, problem or self.problem
        edits = edits or settings.configured(corpus.FlagEdits)
        self.compiler = module_compiler.ModuleCompiler(
            clang_path, launcher_path, limits, edits, command_override
        )

    def _compile_fn(
        self, file_paths: Sequence[str], tf_policy_path: str, reward_only: bool
    ) -> tuple[traces.Trace | None, int]:
        is_plain = reward_only and not tf_policy_path
        advisor = None if is_plain else self.advisor(file_paths, tf_policy_path)
        with self.compile(file_paths, advisor) as (object_path, episode, _):
            size = self.text_size(object_path, file_paths, is_default=not tf_policy_path)
        return None if reward_only or not episode.decisions else self.trace(episode, advisor), size

    def text_size(self, path: str, file_paths: Sequence[str], *, is_default: bool) -> int:
        """Of the object that a module gave."""
        if self._llvm_size_path or not is_default:
            return objects.text_size(path, self._llvm_size_path)
        return size_check.checked_text_size(path, self.compiler.clang_path, file_paths[0])

    def trace(self, episode: session.Episode, advisor: session.Advisor | None) -> traces.Trace:
        """A whole compile's, less its rewards."""
        trace = traces.from_episode(episode, self.problem)
        if not self._support.has_default:
            trace.pop(self.problem.default_feature, None)
        if self._seed is not None and isinstance(advisor, interface.PolicyAdvisor):
            trace |= advisor.sampling_lists()
        return trace

    def size(self, file_paths: Sequence[str], tf_policy_path: str = "") -> int:
        """A module's size under a policy, or under the heuristic."""
        return self._compile_fn(file_paths, tf_policy_path, reward_only=True)[1]

    def advisor(self, file_paths: Sequence[str], policy_path: str) -> session.Advisor:
        """What answers for a module: the policy, sampling if there is a seed, or the heuristic."""
        if not policy_path:
            self._support.require_default()
            return self.problem.default_advisor()
        chosen, seed = loading.load(policy_path), self._seed
        loading.check(chosen, self._support)
        if seed is not None:
            digest = self._digest(file_paths)
            seed = int(hashlib.sha256(f"{seed} {digest}".encode()).hexdigest(), 16)
        return chosen.advisor(seed, is_c=self.is_c(file_paths), is_link=self.is_link)

    def compile(
        self,
        file_paths: Sequence[str],
        advisor: session.Advisor | None,
        recorded: str = "",
        seconds: float | None = None,
    ) -> contextlib.AbstractContextManager[module_compiler.Compilation]:
        """Plainly if there is no advisor. `recorded` matches the passes whose records to keep."""

        def flags(directory: str) -> list[str]:
            return remarks.flags(f"{directory}/records", recorded) if recorded else []

        return self.compiler.compile(
            file_paths, advisor, self.problem, flags=flags, seconds=seconds
        )

    def is_c(self, file_paths: Sequence[str]) -> bool:
        return module_compiler.is_c(file_paths)

    def _digest(self, file_paths: Sequence[str]) -> str:
        return files.digest(file_paths[0])

    @functools.cached_property
    def _support(self) -> support.Support:
        return support.of(toolchain.inspect(str(self._clang_path)), self.problem)
