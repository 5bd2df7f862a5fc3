"""A corpus's modules as they stand, and the size that they add up to."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

from compiler_opt import errors
from compiler_opt.data import corpus as corpora
from compiler_opt.execution import executors, fan_out
from compiler_opt.guards import program_screen, screen
from compiler_opt.guards import settings as guard_settings
from compiler_opt.llvm import objects
from compiler_opt.llvm.objects.parts import Image
from compiler_opt.plans import plan
from compiler_opt.rl import workspace as workspaces
from compiler_opt.size import compiled, link_model
from compiler_opt.tuning import trials, units


class OutOfTimeError(errors.Error):
    """The budget ended before a search could start."""


@dataclasses.dataclass
class ModuleProgress:
    """A module being tuned. Twins, such as one source built for two programs, share its result."""

    twins: list[corpora.Module]
    plain: compiled.CompiledModule
    state: trials.ModuleState
    guards: screen.Screen | None = None
    failed: bool = False

    @property
    def module(self) -> corpora.Module:
        return self.twins[0]


def _plain_state(unit: units.ModuleUnit) -> trials.ModuleState:
    started = time.monotonic()
    code = unit.compile({})
    seconds = time.monotonic() - started
    code.never_return = unit.never_return() if code.calls else []
    return trials.ModuleState(code, compiles=1, seconds_per_compile=seconds)


class Program:
    """Compiles every module plainly, to learn what the binaries are made of.

    `known` has the plain compiles that an earlier run made. `read_image` describes a binary, given
    the modules' plain pieces. `sees_all` is false if the corpus has been narrowed.
    """

    dropped: frozenset[str] = frozenset()
    llvm_options: Sequence[str] = ()

    def __init__(
        self,
        workspace: workspaces.Workspace,
        executor: executors.Executor,
        binaries: Sequence[str],
        known: Mapping[str, compiled.CompiledModule] | None = None,
        deadline: float = math.inf,
        *,
        read_image: Callable[[str, Mapping[str, link_model.Pieces]], Image] | None = None,
        sees_all: bool = True,
    ) -> None:
        self.corpus, self._runner = workspace.corpus, workspace.problem_runner()
        states = self._compile(workspace, executor, known or {}, deadline)
        distinct: dict[object, ModuleProgress] = {}
        for module, state in sorted(states.items(), key=lambda item: item[0]):
            sizes = frozenset((name, piece.size) for name, piece in state.code.pieces.items())
            key = (self.corpus.source_of(module), sizes) if binaries else module
            distinct.setdefault(key, ModuleProgress([], state.code, state)).twins.append(module)
        self.targets = {target.module.name: target for target in distinct.values()}
        plain = {name: target.plain.pieces for name, target in self.targets.items()}
        images = {p: read_image(p, plain) if read_image else objects.image(p) for p in binaries}
        self.model = link_model.ProgramModel(images, plain, sees_all and not self.failures)
        self._plain_size, self.default_size = self.model.size, self.model.true_size
        self.is_measured = not binaries
        self.compiles = sum(target.state.compiles for target in self.targets.values())

    def _compile(
        self,
        workspace: workspaces.Workspace,
        executor: executors.Executor,
        known: Mapping[str, compiled.CompiledModule],
        deadline: float,
    ) -> dict[corpora.Module, trials.ModuleState]:
        modules, compiler = self.corpus.largest_first(), self._runner.compiler
        states = {m: trials.ModuleState(known[m.name]) for m in modules if m.name in known}
        tasks = {
            module: functools.partial(_plain_state, units.ModuleUnit(compiler, module.file_paths))
            for module in modules
            if module not in states
        }
        with fan_out.FanOut(executor, "baseline", len(modules), done=len(states)) as stage:
            states.update(stage.run(tasks.items(), deadline=lambda: deadline))
        stage.check(workspace.compiling.max_failure_share)
        self.failures = stage.failures
        if len(states) + len(self.failures) < len(modules):
            raise OutOfTimeError(
                f"only {len(states)} of {len(modules)} modules were compiled once within the time "
                "budget. Give a longer --time_budget, or choose modules with --module_filter."
            )
        if not states:
            raise errors.Error("no module could be compiled.")
        return states

    def install_guards(
        self, how: guard_settings.Guards, keep: Sequence[str], known: screen.Known
    ) -> None:
        """Gives every target its guards, before any has left its plain state."""
        plain = {name: target.plain for name, target in self.targets.items()}
        for name, found in program_screen.for_modules(plain, self.model, how, keep, known).items():
            self.targets[name].guards = found

    @property
    def is_linked(self) -> bool:
        """Whether sizes are of binaries, and not of objects."""
        return bool(self.model.links)

    @property
    def size(self) -> int:
        """What the search minimises. Only its changes mean anything."""
        return self.model.size

    @property
    def saved(self) -> int:
        return self._plain_size - self.size

    def lost_exports(self) -> set[str]:
        return self.model.lost_exports()

    def planned(self, name: str, plans: Mapping[str, plan.ModulePlan]) -> plan.ModulePlan:
        """A target's rules in a plan."""
        return max((plans[m.name] for m in self.targets[name].twins), key=lambda p: len(p.rules))

    def plans(self, earlier: Mapping[str, plan.ModulePlan]) -> dict[str, plan.ModulePlan]:
        """The parts of a plan that the targets' states replace."""
        return {
            module.name: plan.ModulePlan(earlier[module.name].entry, t.state.rules, t.state.saved)
            for t in self.targets.values()
            for module in t.twins
        }

    def counts(self, name: str) -> bool:
        """Whether a module is a target that reaches a binary."""
        return name in self.targets and self.model.counts(name)

    def job(self, name: str, policy_path: str = "") -> trials.ModuleJob:
        found = self.targets[name].guards
        options = self._options(name)
        job = self._job(name, policy_path)
        return dataclasses.replace(job, guards=found, dropped=self.dropped, llvm_options=options)

    def _options(self, name: str) -> Sequence[str]:
        return self.llvm_options

    def _job(self, name: str, policy_path: str) -> trials.ModuleJob:
        target = self.targets[name]
        callees = {call.callee for calls in target.state.code.calls.values() for call in calls}
        size_model, paths = self.model.size_model(name, callees), target.module.file_paths
        return trials.ModuleJob(self._runner, paths, size_model, target.state, policy_path)

    def _replace(self, name: str, code: compiled.CompiledModule) -> None:
        self.model.replace(name, code.pieces)

    def follow(self, name: str, state: trials.ModuleState) -> None:
        """Takes a module's new state, better or not."""
        target = self.targets[name]
        if state.code.pieces != target.state.code.pieces:
            self._replace(name, state.code)
        self.compiles += state.compiles - target.state.compiles
        target.state = state

    def adopt(self, states: Mapping[str, trials.ModuleState]) -> None:
        """Takes the modules' new states, unless together they make the whole larger."""
        size, before = self.size, {name: self.targets[name].state for name in states}
        for name, state in states.items():
            self.follow(name, state)
        if self.size > size:
            for name, state in states.items():
                self.follow(name, state.with_code_of(before[name]))

    def adopt_best(self, states: Mapping[str, trials.ModuleState]) -> None:
        """Takes the new states of those modules where that makes the whole smallest.

        It starts from all of them, since a shared function goes only when every module drops it.
        """
        size = self.size
        fallbacks = {n: state.with_code_of(self.targets[n].state) for n, state in states.items()}
        for name, state in states.items():
            self.follow(name, state)
        for name, state in states.items():
            with_state = self.size
            self.follow(name, fallbacks[name])
            if self.size >= with_state:
                self.follow(name, state)
        if self.size > size:
            for name, state in fallbacks.items():
                self.follow(name, state)
