"""The units of a corpus as they stand, and the size that they add up to."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import results
from compiler_opt.binary import link_model
from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.workers import executors
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.data.corpus import Module
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import plan
from compiler_opt.shrink.screen import program_screen, screen
from compiler_opt.shrink.search import checkpoint
from compiler_opt.shrink.search.unit_climb import Job
from compiler_opt.shrink.search.unit_state import UnitState


class OutOfTimeError(errors.Error):
    """The budget ended before a search could start."""


@dataclasses.dataclass
class Target:
    """A unit being tuned. Twins, such as one source built for two programs, share its result."""

    twins: list[Module]
    plain: CompiledModule
    state: UnitState
    guards: screen.Screen | None = None
    failed: bool = False
    barred: frozenset[str] = frozenset()  # The names of settings that a binary's guards refused.

    @property
    def module(self) -> Module:
        return self.twins[0]


class Program(abc.ABC):
    """Has no targets until `compile_plain`."""

    most_workers: float = 1  # On one unit at a time. With more, the plan depends on their number.
    takes_policy = True
    is_measured = True  # Whether its sizes are real, and not a model's.
    counts_binaries = True  # And not objects.

    def __init__(self, workspace: Workspace, binaries: Sequence[str]) -> None:
        self.workspace, self.binaries = workspace, binaries
        self.targets: dict[str, Target] = {}
        self.failures: list[results.FailedModule] = []
        self.model = link_model.ProgramModel({}, {})  # What the units share.
        self.default_size = self.compiles = 0
        self.attributes = frozenset[str]()  # Those that may be tried.
        self.left = set[str]()  # The modules that are to get no settings.
        self.dropped, self.llvm_options = frozenset[str](), list[str]()

    @abc.abstractmethod
    def keys(self) -> dict[str, str]:
        """For each unit, a hash of its code and its tools."""

    @abc.abstractmethod
    def compile_plain(
        self,
        executor: executors.Executor,
        saved: checkpoint.Checkpoint | None = None,
        deadline: float = math.inf,
    ) -> None:
        """Learns what the binaries are made of. `saved` may have that from an earlier run."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """What the search minimises. Only its changes mean anything."""

    @property
    @abc.abstractmethod
    def saved(self) -> int:
        """Bytes of text."""

    @abc.abstractmethod
    def lost_exports(self) -> set[str]:
        """The weak symbols that the binaries no longer export."""

    @abc.abstractmethod
    def planned(self, name: str, plans: Mapping[str, plan.ModulePlan]) -> plan.ModulePlan:
        """A target's settings in a plan."""

    @abc.abstractmethod
    def plans(self, earlier: Mapping[str, plan.ModulePlan]) -> dict[str, plan.ModulePlan]:
        """The parts of a plan that the targets' states replace."""

    @abc.abstractmethod
    def job(self, name: str, policy_path: str = "") -> Job:
        """For a worker."""

    def _screened_together(self) -> list[tuple[Sequence[str], set[str]]]:
        """Groups of targets that call each other, each with the symbols that others may need."""
        return [([name], set()) for name in self.targets]

    def install_guards(self, how: Guards, keep: Sequence[str], known: screen.Known) -> None:
        """Gives every target its screen."""
        for names, exported in self._screened_together():
            screens = program_screen.for_units(
                {name: self.targets[name].plain for name in names},
                keep,
                how.enabled,
                frame_allowance=how.frame_allowance_bytes,
                known=known,
                binaries=self.model.links,
                exported=exported,
            )
            for name in names:
                self.targets[name].guards = screens[name]

    def offered(self, name: str) -> dict[str, set[str]]:
        """For each attribute, the functions of a target that may have it."""
        plain, guards = self.targets[name].plain, self.targets[name].guards
        barred = {*guards.kept_names, *guards.known.placed, *guards.hot_names} if guards else set()
        return {
            a: set(names) - barred for a, names in plain.open_to.items() if a in self.attributes
        }

    def options_for(self, name: str, more: Sequence[str] = ()) -> list[str]:
        """Those of LLVM's that a target may have. `more` are ours, which go with them."""
        target = self.targets[name]
        options = llvm_options.for_target(self.llvm_options, target.plain.triple)
        if target.guards and target.guards.hot_names:
            return [option for option in options if option in llvm_options.FOR_COLD_CODE]
        return [*options, *more] if options else []

    def dropped_for(self, name: str) -> frozenset[str]:
        """The names of the settings that a target may not try."""
        return self.dropped | self.targets[name].barred

    def counts(self, name: str) -> bool:
        """Whether a unit is a target that reaches a binary."""
        return name in self.targets and self.model.counts(name)

    def set_state(self, name: str, state: UnitState) -> None:
        """Better or not."""
        self.compiles += state.compiles - self.targets[name].state.compiles
        self.targets[name].state = state

    def keep_if_smaller(self, states: Mapping[str, UnitState]) -> None:
        """Takes the units' new states, unless together they make the whole larger."""
        size, before = self.size, {name: self.targets[name].state for name in states}
        for name, state in states.items():
            self.set_state(name, state)
        if self.size > size:
            for name, state in states.items():
                self.set_state(name, state.with_code_of(before[name]))

    def keep_best_subset(self, states: Mapping[str, UnitState]) -> None:
        """Takes the new states of those units where that makes the whole smallest.

        It starts from all of them, since a shared function goes only when every module drops it.
        """
        size = self.size
        fallbacks = {n: state.with_code_of(self.targets[n].state) for n, state in states.items()}
        for name, state in states.items():
            self.set_state(name, state)
        for name, state in states.items():
            with_state = self.size
            self.set_state(name, fallbacks[name])
            if self.size >= with_state:
                self.set_state(name, state)
        if self.size > size:
            for name, state in fallbacks.items():
                self.set_state(name, state)
