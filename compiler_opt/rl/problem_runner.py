"""Compiles modules with stock clang, answering its questions about one problem."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler_opt.base import files, settings
from compiler_opt.compiling import module_compiler, overruling
from compiler_opt.compiling.policy_module import PolicyModule
from compiler_opt.compiling.workers import runner_tools
from compiler_opt.data import corpus
from compiler_opt.data import trace as traces
from compiler_opt.llvm import process, protocol, remarks, session, toolchain
from compiler_opt.policies import interface, loading, network
from compiler_opt.problems import problem as problems
from compiler_opt.problems import support
from compiler_opt.rl import compilation_runner, costs, exploration, features, size_check


class ProblemRunner(compilation_runner.CompilationRunner):
    """Rewards a compile by its object's cost. `problem` is given, or named by a subclass.

    With no `llvm_size_path`, sizes are read in process, and the compiler's own llvm-size confirms
    the default ones. With a `seed`, a policy's decisions are sampled, from a stream that depends
    only on the seed and the module; otherwise they are greedy. With no `edits`, those that gin has
    are used.
    """

    is_link = False
    added_features: Sequence[protocol.TensorSpec] = ()  # As in the latest trace.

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
        self.problem = problem or self.problem
        if isinstance(clang_path, runner_tools.ToolPath):
            clang_path = clang_path.compiler
        edits = edits or settings.configured(corpus.FlagEdits)
        compiler = module_compiler.ModuleCompiler(
            clang_path, launcher_path, limits, edits, command_override
        )
        compilation_runner.give_orders(self, compiler=compiler, seed=seed)

    @property
    def compiler(self) -> module_compiler.ModuleCompiler:
        return self._orders.compiler

    def extra_features(
        self, file_paths: Sequence[str], features: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """A subclass's own features for one decision, given the compiler's. A policy sees both."""
        return {}

    @property
    def adds_features(self) -> bool:
        return type(self).extra_features is not ProblemRunner.extra_features

    def _compile_fn(
        self, file_paths: Sequence[str], tf_policy_path: str, reward_only: bool
    ) -> tuple[traces.Trace | None, float]:
        is_plain = reward_only and not tf_policy_path
        advisor = None if is_plain else self.advisor(file_paths, tf_policy_path)
        recorded = remarks.ADVICE_PASSES if self._orders.call_sites and not reward_only else ""
        with self.compile(file_paths, advisor, recorded) as done:
            is_default = not (tf_policy_path or self._orders.exploration)
            cost = self._cost_of(done.object_path, file_paths, is_default=is_default)
            if reward_only or not done.episode.decisions:
                return None, cost
            trace = self.trace(done.episode, advisor)
            if self._orders.exploration and self.problem.uses_language:
                trace[traces.IS_C] = np.full(len(done.episode.decisions), self.is_c(file_paths))
            if recorded:
                sites = np.array(remarks.call_sites(done.records(), done.episode), object)
                trace |= dict(zip(traces.CALL_SITE, sites.T, strict=True))
        return trace, cost

    def _traces_the_default(self) -> bool:
        # A stand-in is a guess, and a full link that asks questions runs more passes.
        return bool(self.problem.default_feature) and not self.is_link

    def costs_by_function(
        self, file_paths: Sequence[str], advisor: session.Advisor | None, reward: str
    ) -> tuple[costs.Costs, session.Episode]:
        """Compiles a module whose episodes are functions, plainly if there is no advisor."""
        recorded = remarks.SPILL_PASSES if reward == costs.SPILL_COST else ""
        with self.compile(file_paths, advisor, recorded) as done:
            size = int(self._cost_of(done.object_path, file_paths, is_default=advisor is None))
            # An alias has no bytes of its own.
            sizes = {n: p.size or p.symbol_size for n, p in done.pieces().items() if p.symbol_size}
            counted: dict[str, float] = dict(sizes)
            if recorded:
                spills = remarks.spill_costs(done.records())
                counted = {name: spills.get(name, 0.0) for name in sizes}
        return costs.Costs(size, sizes, counted), done.episode

    def _cost_of(self, path: str, file_paths: Sequence[str], *, is_default: bool) -> float:
        cost, orders = self.object_cost(path), self._orders
        is_ours = type(self).object_cost is ProblemRunner.object_cost and orders.cost is None
        if is_default and is_ours and not orders.size_tool:
            size_check.check(path, int(cost), self.compiler.clang_path, file_paths[0])
        return cost

    def trace(self, episode: session.Episode, advisor: session.Advisor | None) -> traces.Trace:
        """A whole compile's, less its rewards."""
        trace = traces.from_episode(episode, self.problem)
        if isinstance(advisor, features.Extended):
            trace |= advisor.own.lists()
            self.added_features, advisor = advisor.own.specs, advisor.advisor
        if isinstance(advisor, exploration.ExploringAdvisor):
            trace |= advisor.explorer.lists()
        elif self._orders.seed is not None and isinstance(advisor, interface.PolicyAdvisor):
            trace |= advisor.sampling_lists()
        if self.problem.default_feature and not self._support.has_default:
            for untrue in (self.problem.default_feature, traces.DEFAULT_ACTION):
                trace.pop(untrue, None)
        return trace

    def size(self, file_paths: Sequence[str], tf_policy_path: str = "") -> float:
        """A module's cost under a policy, or under the heuristic."""
        return compilation_runner.run(self, file_paths, tf_policy_path, reward_only=True)[1]

    def advisor(
        self, file_paths: Sequence[str], policy_path: str, *, samples_by_kind: bool = True
    ) -> session.Advisor:
        """What answers for a module: the policy or the heuristic, sampling or exploring."""
        if policy_path:
            chosen = loading.load(policy_path, self.problem)
            loading.check(chosen, self._support, has_more_features=self.adds_features)
            seed = self._orders.seed_for(lambda: self._digest(file_paths))
            advisor: session.Advisor = chosen.advisor(
                seed, is_c=self.is_c(file_paths), is_link=self.is_link
            )
            if samples_by_kind and seed is not None and not self.problem.is_per_function:
                if isinstance(advisor, network.NetworkAdvisor):
                    advisor = exploration.SamplingAdvisor(advisor, seed)
        else:
            self._support.require_default()
            advisor = self.problem.default_advisor()
        if how := self._orders.exploration_for(lambda: self._digest(file_paths)):
            advisor = exploration.ExploringAdvisor(advisor, self.problem, how)
        if not self.adds_features:
            return advisor
        describe = functools.partial(self.extra_features, file_paths)
        return features.Extended(advisor, self.problem, describe)

    def compile(
        self,
        file_paths: Sequence[str],
        advisor: session.Advisor | None,
        recorded: str = "",
        seconds: float | None = None,
    ) -> contextlib.AbstractContextManager[module_compiler.Compilation]:
        """Plainly if there is no advisor. `recorded` matches the passes whose records to keep."""
        module = PolicyModule(self.compiler, self.problem, file_paths)
        return module.compile(advisor, recorded, seconds)

    def channel_unit(self, file_paths: Sequence[str], policy_path: str) -> overruling.ChannelUnit:
        """A module under a policy, or the heuristic."""
        new_advisor = functools.partial(self.advisor, file_paths, policy_path)
        return overruling.ChannelUnit(functools.partial(self.compile, file_paths), new_advisor)

    def is_c(self, file_paths: Sequence[str]) -> bool:
        return module_compiler.is_c(file_paths)

    def _digest(self, file_paths: Sequence[str]) -> str:
        return files.digest(file_paths[0])

    @functools.cached_property
    def _support(self) -> support.Support:
        return support.of(toolchain.inspect(str(self.compiler.clang_path)), self.problem)
