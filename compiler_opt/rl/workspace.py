"""A workspace to learn in: with the runner, the cost and the problem that the settings choose."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from compiler_opt import errors
from compiler_opt.base import progress, user_code
from compiler_opt.compiling.workers import executors, runner_tools
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.llvm import command_line
from compiler_opt.policies import loading
from compiler_opt.problems import catalogue, inlining
from compiler_opt.problems import problem as problems
from compiler_opt.rl import (
    compilation_runner,
    costs,
    link_runner,
    problem_runner,
    settings,
    size_cache,
)
from compiler_opt.rl import own_runner as own
from compiler_opt.rl.exploration import Exploration

_Runner = TypeVar("_Runner", bound=compilation_runner.CompilationRunner)


@dataclasses.dataclass(frozen=True)
class LearningWorkspace(Workspace):
    """A workspace that also says how a compile becomes a trace, and what it costs."""

    collecting: settings.Collect = settings.Collect()
    own_runner: compilation_runner.CompilationRunner | None = None
    own_cost: Callable[[str], float] | None = None

    def with_problem(self, policy_path: str | None = None) -> LearningWorkspace:
        """With the settings' runner and cost, for their problem or else the policy's."""
        how, runner = self.collecting, None
        if how.runner:
            clang, size = (
                runner_tools.find(tool, executors.CompilerPath(self.compiler.path))
                for tool in ("clang", "llvm-size")
            )
            arguments = self._arguments()
            arguments |= {
                "clang_path": clang,
                "llvm_size_path": arguments["llvm_size_path"] or size,
            }
            runner = own.runner_from(how.runner, arguments)
        problem = chosen_problem(how, policy_path, runner)
        cost = own.cost_from(how.cost) if how.cost else None
        # Tasks carry the settings, and gin's wrappers of the user's classes cannot be pickled.
        how = dataclasses.replace(how, runner=None, cost=None, problem=None)
        return dataclasses.replace(
            self, collecting=how, problem=problem, own_runner=runner, own_cost=cost
        )

    @property
    def own_measure(self) -> dict[str, str]:
        """The names of the user's "runner" and "cost". Empty if compiles are measured by us."""
        chosen = {"runner": self.own_runner, "cost": self.own_cost}
        return {key: user_code.name_of(value) for key, value in chosen.items() if value is not None}

    @property
    def measure_name(self) -> str:
        """What its costs are, to start a sentence."""
        names = " and ".join(self.own_measure.values())
        return f"Cost by {names}" if names else f"{'Linked' if self.is_linked else 'Object'} text"

    def change(self, before: float, after: float) -> str:
        """Words for a change in cost."""
        if self.own_measure:
            return progress.cost_change(before, after)
        return progress.size_change(int(before), int(after))

    @property
    def is_by_function(self) -> bool:
        """Whether each function is an episode. The user's measure is of a whole object."""
        return self.problem.is_per_function and not self.own_measure

    def require_sizes(self, user: str, advice: str) -> None:
        """Refuses the user's own measure for `user`, which shares out bytes among decisions."""
        for setting, name in self.own_measure.items():
            raise errors.Error(
                f"{user} counts the bytes of each function, so it cannot use Collect.{setting}, "
                f"which is {name}. {advice}"
            )

    def default_costs(self) -> contextlib.closing[size_cache.SizeCache]:
        """The user's measure may change unseen, so its costs are kept only for this run."""
        memory = self._own_defaults if self.own_measure else None
        return contextlib.closing(size_cache.SizeCache(memory))

    @functools.cached_property
    def _own_defaults(self) -> dict[str, float]:
        return {}

    @property
    def cost_kind(self) -> str:
        """What `costs_by_function` gives here."""
        return (
            f"{'function' if self.problem.is_per_function else 'module'} {self.collecting.reward}"
        )

    @property
    def is_linked(self) -> bool:
        """Whether the modules are LTO links, whose sizes are those of binaries."""
        return isinstance(self.corpus.modules[0], link_runner.LinkModule)

    def with_links_as_modules(self) -> LearningWorkspace:
        """Under LTO it is the link that inlines, so that is where a policy is run."""
        if not self.corpus.links or self.own_runner is not None:
            return self
        modules = tuple(map(link_runner.LinkModule.of, self.corpus.links))
        return dataclasses.replace(self, corpus=dataclasses.replace(self.corpus, modules=modules))

    def problem_runner(
        self, seed: int | None = None, exploration: Exploration | None = None
    ) -> problem_runner.ProblemRunner:
        """Our own runner, for work that needs more of a compile than its trace and its cost."""
        arguments: dict[str, Any] = self._arguments() | {
            "problem": self.problem,
            "edits": self.edits,
        }
        if not self.is_linked:
            return self._ordered(problem_runner.ProblemRunner(**arguments), seed, exploration)
        sources = self.corpus.origin.get("sources", {})
        c_links = [
            module.name
            for module, link in zip(self.corpus.modules, self.corpus.links, strict=True)
            if all(command_line.is_c(sources.get(name, "")) for name in link.modules)
        ]
        runner = link_runner.LinkRunner(self.corpus.links, c_links, **arguments)
        return self._ordered(runner, seed, exploration)

    def runner(
        self, seed: int | None = None, exploration: Exploration | None = None
    ) -> compilation_runner.CompilationRunner:
        """The runner that the settings choose. With a seed, it samples a policy's decisions."""
        if self.own_runner is None:
            return self.problem_runner(seed, exploration)
        runner = copy.copy(self.own_runner)
        if isinstance(runner, problem_runner.ProblemRunner):
            runner.problem = self.problem  # It may have a vocabulary.
        return self._ordered(runner, seed, exploration)

    def _ordered(
        self, runner: _Runner, seed: int | None, exploration: Exploration | None
    ) -> _Runner:
        """What a subclass chose for itself, such as another compiler, stays."""
        orders = runner._orders
        compiler = dataclasses.replace(
            orders.compiler,
            limits=self.compiling.limits,
            edits=self.edits,
            command_override=self.corpus.command_override,
        )
        # Unless the user names an llvm-size, sizes are read in process.
        is_found = isinstance(orders.size_tool, runner_tools.ToolPath)
        compilation_runner.give_orders(
            runner,
            compiler=compiler,
            size_tool=None if is_found else orders.size_tool,
            cost=self.own_cost,
            seed=orders.seed if seed is None else seed,
            exploration=exploration,
            problem=self.problem,
            call_sites=self.collecting.call_sites,
        )
        return runner

    def _arguments(self) -> dict[str, Any]:
        return {
            "clang_path": executors.CompilerPath(self.compiler.path),
            "llvm_size_path": self.llvm_size_path and executors.SizeToolPath(self.llvm_size_path),
            "launcher_path": self.launcher_path,
            "moving_average_decay_rate": self.collecting.moving_average_decay_rate,
        }

    def checked_policy(self, path: str | None) -> str:
        """Resolves a policy, or '' for the heuristic, if the compiler can run it."""
        runner = self.own_runner
        if runner is not None and not isinstance(runner, problem_runner.ProblemRunner):
            return loading.resolve(path) if path else ""  # It may never ask the compiler anything.
        return self._checked(path, has_more_features=runner is not None and runner.adds_features)

    def describe(self) -> dict[str, Any]:
        """For a manifest or a result. Plain inlining goes unsaid, as its identities began."""
        described = super().describe()
        if self.problem.name != inlining.INLINING.name:
            described |= {"problem": self.problem.name, "reward": self.collecting.reward}
        if not self.problem.has_channel:
            described["actions"] = self.problem.choices
        return described | self.own_measure


def chosen_problem(
    how: settings.Collect,
    policy_path: str | None,
    runner: compilation_runner.CompilationRunner | None = None,
) -> problems.Problem:
    """The runner's or the policy's problem, which the settings must not contradict."""
    problem = own.problem_from(how.problem or inlining.INLINING.name)
    if isinstance(declared := getattr(runner, "problem", None), problems.Problem):
        if how.problem and declared.name != problem.name:
            raise errors.Error(
                f"Collect.runner takes {declared.name} decisions, and Collect.problem is "
                f"{problem.name!r}. Unset one of them."
            )
        catalogue.add(problem := declared)
    if how.ir2vec_vocabulary:
        if problem is not inlining.INLINING:
            raise errors.Error("only inlining has embeddings. Unset Collect.ir2vec_vocabulary.")
        problem = inlining.with_vocabulary(how.ir2vec_vocabulary)
    if policy_path and runner is None:
        problem = _policys_problem(policy_path, problem, is_chosen=bool(how.problem))
    elif policy_path and isinstance(declared, problems.Problem):
        loading.check_problem(loading.load(policy_path, problem), problem)
        if problem.has_channel:
            problem = _policys_problem(policy_path, problem, is_chosen=True)
    if how.call_sites and problem.name != inlining.INLINING.name:
        raise errors.Error("only inlining's decisions have call sites. Unset Collect.call_sites.")
    if how.reward == costs.SPILL_COST:
        if not problem.is_per_function:
            raise errors.Error("Collect.reward='spill_cost' is for register allocation's problems.")
        if how.cost or how.runner:
            raise errors.Error(
                f"Collect.reward='spill_cost' and Collect.{'cost' if how.cost else 'runner'} both "
                "say what a compile costs. Unset one of them."
            )
    return problem


def _policys_problem(path: str, problem: problems.Problem, *, is_chosen: bool) -> problems.Problem:
    trained = loading.load(path, problem).problem
    if is_chosen and trained.name != problem.name:
        raise errors.PolicyError(
            f"{path} takes {trained.name} decisions, and Collect.problem is "
            f"{problem.name!r}. Leave that setting, or its config, out."
        )
    if trained.vocabulary and problem.vocabulary not in (b"", trained.vocabulary):
        raise errors.PolicyError(
            f"{path} was trained with another vocabulary. Unset "
            "Collect.ir2vec_vocabulary, since the policy has its own."
        )
    return problem if problem.name == trained.name and not trained.vocabulary else trained
