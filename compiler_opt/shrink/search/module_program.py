"""A program without LTO. Each module is a unit, and the link model says what it is worth."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from compiler_opt import errors
from compiler_opt.binary import link_model
from compiler_opt.compiling.module_unit import ModuleUnit
from compiler_opt.compiling.policy_module import PolicyModule
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.llvm import objects
from compiler_opt.shrink.plan import plan
from compiler_opt.shrink.screen import attribute_screen
from compiler_opt.shrink.search import checkpoint, plain_binary
from compiler_opt.shrink.search.moves.bundle import Bundle
from compiler_opt.shrink.search.moves.options import Options
from compiler_opt.shrink.search.moves.packed_flips import PackedFlips
from compiler_opt.shrink.search.moves.sweep import SWEEPS
from compiler_opt.shrink.search.program import OutOfTimeError, Program, Target
from compiler_opt.shrink.search.unit_climb import Job
from compiler_opt.shrink.search.unit_state import UnitState

_LARGE = 100_000  # Bytes of a module.


def _plain_state(unit: ModuleUnit) -> UnitState:
    code = unit.measure({})
    attribute_screen.describe(code, [unit.read_source()] if code.frames else [])
    return UnitState(code, compiles=1, seconds_per_compile=code.seconds)


class ModuleProgram(Program):
    """`sees_all` is false if the corpus has been narrowed."""

    def __init__(
        self, workspace: Workspace, binaries: Sequence[str], sees_all: bool = True
    ) -> None:
        super().__init__(workspace, binaries)
        self._compiler, self._sees_all = workspace.module_compiler, sees_all
        self.is_measured, self.counts_binaries = not binaries, bool(binaries)

    def keys(self) -> dict[str, str]:
        return {module.name: self.workspace.key(module) for module in self.workspace.corpus.modules}

    def compile_plain(
        self,
        executor: executors.Executor,
        saved: checkpoint.Checkpoint | None = None,
        deadline: float = math.inf,
    ) -> None:
        images = {path: objects.symbol_table(path) for path in self.binaries}
        for path, image in images.items():
            image.require_symbols(path)
        corpus, known = self.workspace.corpus, saved.stored if saved else {}
        modules = corpus.largest_first()
        read = {name: each.plain for name, each in known.items() if each.plain.triple}
        states = {module: UnitState(read[module.name]) for module in modules if module.name in read}
        tasks = {
            module: functools.partial(_plain_state, ModuleUnit(self._compiler, module.file_paths))
            for module in modules
            if module not in states
        }
        with fan_out.FanOut(executor, "baseline", len(modules), done=len(states)) as stage:
            states.update(stage.run(tasks.items(), deadline=lambda: deadline))
        stage.check(self.workspace.compiling.max_failure_share)
        self.failures = stage.failures
        if len(states) + len(self.failures) < len(modules):
            raise OutOfTimeError(
                f"only {len(states)} of {len(modules)} modules were compiled once within the time "
                "budget. Give a longer --time_budget, or choose modules with --module_filter."
            )
        if not states:
            raise errors.Error("no module could be compiled.")
        distinct: dict[object, Target] = {}
        for module, state in sorted(states.items(), key=lambda item: item[0]):
            sizes = frozenset((name, piece.size) for name, piece in state.code.pieces.items())
            key = (corpus.source_of(module), sizes) if self.binaries else module
            distinct.setdefault(key, Target([], state.code, state)).twins.append(module)
        self.targets = {target.module.name: target for target in distinct.values()}
        plain = {name: target.plain.pieces for name, target in self.targets.items()}
        if saved:
            images = {p: plain_binary.plain_image(saved, p, images[p], plain) for p in images}
        self.model = link_model.ProgramModel(images, plain, self._sees_all and not self.failures)
        self._plain_size, self.default_size = self.model.size, self.model.true_size
        self.compiles = sum(target.state.compiles for target in self.targets.values())

    def _screened_together(self) -> list[tuple[Sequence[str], set[str]]]:
        strong = (target.plain.strong_symbols() for target in self.targets.values())
        return [(list(self.targets), set[str]().union(*strong))]

    @property
    def size(self) -> int:
        return self.model.size

    @property
    def saved(self) -> int:
        return self._plain_size - self.size

    def lost_exports(self) -> set[str]:
        return self.model.lost_exports()

    def planned(self, name: str, plans: Mapping[str, plan.ModulePlan]) -> plan.ModulePlan:
        return max((plans[m.name] for m in self.targets[name].twins), key=lambda p: len(p.settings))

    def plans(self, earlier: Mapping[str, plan.ModulePlan]) -> dict[str, plan.ModulePlan]:
        return {
            twin.name: plan.ModulePlan(earlier[twin.name].entry, t.state.settings, t.state.saved)
            for t in self.targets.values()
            for twin in t.twins
        }

    def job(self, name: str, policy_path: str = "") -> Job:
        target = self.targets[name]
        callees = {call.callee for calls in target.state.code.calls.values() for call in calls}
        return Job(
            ModuleUnit(self._compiler, target.module.file_paths),
            self.model.size_model(name, callees),
            target.state,
            PolicyModule(
                self._compiler, self.workspace.problem, target.module.file_paths, policy_path
            ),
            target.guards,
            self.dropped_for(name),
            self.options_for(name),
            self.offered(name),
            target.plain.features,
            # A small module is cheap to try option by option, which also finds the better set.
            moves=(*SWEEPS, *[Bundle] * (target.plain.object_size > _LARGE), Options, PackedFlips),
        )

    def set_state(self, name: str, state: UnitState) -> None:
        if state.code.pieces != self.targets[name].state.code.pieces:
            self.model.replace(name, state.code.pieces)
        super().set_state(name, state)
