"""A program under LTO. Each link is a unit, and its size is real."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence, Set

from compiler_opt import errors
from compiler_opt.base import identity, progress
from compiler_opt.binary import link_model
from compiler_opt.compiling import attributes, compiled, link_unit, module_unit, setting
from compiler_opt.compiling.setting import Scope
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.data.corpus import Corpus, Module
from compiler_opt.data.links import StoredLink
from compiler_opt.llvm import input_files, lld, llvm_options, process
from compiler_opt.shrink.plan import index, plan
from compiler_opt.shrink.screen import attribute_screen
from compiler_opt.shrink.search import checkpoint
from compiler_opt.shrink.search.module_program import ModuleProgram
from compiler_opt.shrink.search.moves.alone import Alone
from compiler_opt.shrink.search.moves.bundle import Bundle
from compiler_opt.shrink.search.moves.first_guess import FirstGuess
from compiler_opt.shrink.search.moves.options import Options
from compiler_opt.shrink.search.moves.packed_flips import PackedFlips
from compiler_opt.shrink.search.moves.sweep import SWEEPS
from compiler_opt.shrink.search.program import Program, Target
from compiler_opt.shrink.search.unit_climb import Job
from compiler_opt.shrink.search.unit_state import UnitState

_FLIPS = (
    functools.partial(PackedFlips, worth=2.5),  # They save that much more than the ranking expects.
    # These take their modules' compiles too, and the link would have found much of their gain.
    functools.partial(PackedFlips, scope=Scope.BEFORE_LINK, worth=0.4),
)
_FLIPS_OF_COMPILES = (functools.partial(PackedFlips, scope=Scope.BEFORE_LINK),)


def program_for(workspace: Workspace, binaries: Sequence[str], sees_all: bool = True) -> Program:
    """Of links if the corpus has any, and else of modules."""
    if workspace.corpus.links:
        return LinkProgram(workspace, binaries)
    return ModuleProgram(workspace, binaries, sees_all)


def _name_of(link: StoredLink) -> str:
    return index.binary_name(link.binary)


def _chosen_links(corpus: Corpus, binaries: Sequence[str]) -> list[StoredLink]:
    """The corpus's LTO links for some binaries, or all if none is named."""
    names = set(map(index.binary_name, binaries))
    chosen = [link for link in corpus.links if not names or _name_of(link) in names]
    if unknown := names - set(map(_name_of, chosen)):
        raise errors.CorpusError(
            f"the corpus has no LTO link for {min(unknown)}. Give it to extract as a --binary, or "
            "tune it into a plan of its own."
        )
    if len(set(map(_name_of, chosen))) < len(chosen):
        raise errors.CorpusError("two binaries have one name. Extract and tune each by itself.")
    return chosen


@dataclasses.dataclass
class _Baseline:
    unit: link_unit.LinkUnit
    state: UnitState
    size_model: link_model.SizeModel
    defined: Mapping[str, Set[str]]  # By module, its functions.


def _takes_rules(unit: link_unit.LinkUnit, plain: compiled.CompiledModule) -> bool:
    """Rules need the pipeline to be spelled out, and lld then runs it without the link's summary.

    Only type tests use that, for devirtualisation and control-flow integrity. So a link that has
    any is tried first.
    """
    inputs = [f"{top}/{name}" for top, _, names in os.walk(unit.link.directory) for name in names]
    if unit.link.is_stand_in or input_files.has_cfi(inputs):
        return False
    if unit.link.lto == "full" and not input_files.has_type_tests(inputs):
        return True
    try:
        return unit.run({}, spelled_out=True)[0].pieces == plain.pieces
    except process.ToolError:
        return False


def _baseline(
    unit: link_unit.LinkUnit, sources: Mapping[str, Sequence[str]], threads: int
) -> _Baseline:
    name, passes = _name_of(unit.link), link_unit.passes_for(unit.link)
    linked = unit.linked_modules()
    unit = dataclasses.replace(unit, modules={n: p for n, p in unit.modules.items() if n in linked})
    units = {n: module_unit.ModuleUnit(unit.compiler, sources[n]) for n in sources if n in linked}
    with executors.on_all_cores(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        parts = dict(zip(unit.modules, pool.map(unit.plain_part, unit.modules), strict=True))
        unit = dataclasses.replace(unit, plain_parts=parts)
        plain = pool.submit(unit.run, {})
        reading = pool.map(module_unit.ModuleUnit.read_source, units.values())
        (code, image, data_size), read = plain.result(), dict(zip(units, reading, strict=True))
    code.linked = code.linked._replace(flashed=code.linked.flashed - data_size)
    unit = dataclasses.replace(
        unit,
        passes=passes if _takes_rules(dataclasses.replace(unit, passes=passes), code) else "",
        plain_data_size=data_size,
        plain_text_size=image.text_size,
        callees=unit.live_callees(code),
        defined={module: frozenset(read[module].calls) for module in unit.modules},
    )
    attribute_screen.describe(code, list(read.values()))
    model = link_model.ProgramModel({name: image}, {name: code.pieces})
    state = UnitState(code, compiles=1, seconds_per_compile=code.seconds)
    defined = {module: set(source.calls) for module, source in read.items()}
    return _Baseline(unit, state, model.size_model(name, set()), defined)


def _flashed(code: compiled.CompiledModule) -> int:
    return code.linked.flashed


class LinkProgram(Program):
    """A module that is in several links gets no rules before them."""

    most_workers, takes_policy = math.inf, False

    def __init__(self, workspace: Workspace, binaries: Sequence[str]) -> None:
        super().__init__(workspace, binaries)
        self._links = {_name_of(link): link for link in _chosen_links(workspace.corpus, binaries)}
        self.is_measured = not any(link.is_stand_in for link in self._links.values())

    def keys(self) -> dict[str, str]:
        modules = sorted(map(self.workspace.key, self.workspace.corpus.modules))
        return {n: identity.fingerprint(link.digest(), modules) for n, link in self._links.items()}

    def compile_plain(
        self,
        executor: executors.Executor,
        saved: checkpoint.Checkpoint | None = None,
        deadline: float = math.inf,
    ) -> None:
        corpus, compiler = self.workspace.corpus, self.workspace.module_compiler
        counts = collections.Counter(name for link in corpus.links for name in link.modules)
        takers = (m for m in corpus.modules if counts[m.name] == 1 and m.name not in self.left)
        paths, tasks = {module.name: module.file_paths for module in takers}, {}
        threads = max(min(executor.num_workers, os.cpu_count() or 1) // len(self._links), 1)
        for name, link in self._links.items():
            modules = {module: paths[module] for module in link.modules if module in paths}
            sources = {m.name: m.file_paths for m in corpus.modules if m.name in link.modules}
            plain = link_unit.without_plan(link)
            unit = link_unit.LinkUnit(plain, compiler, modules, has_ruled_inputs=plain is not link)
            tasks[name] = functools.partial(_baseline, unit, sources, threads)
        with fan_out.FanOut(executor, "baseline", len(tasks), unit="links") as stage:
            self._baselines: dict[str, _Baseline] = dict(stage.run(tasks.items(), name=str))
        if stage.failures:
            raise errors.Error("a recorded link cannot be run again. Extract the corpus again.")
        for name in tasks:
            state = self._baselines[name].state
            self.targets[name] = Target([Module(name, corpus.path)], state.code, state)
            if not self._baselines[name].unit.passes and not self._links[name].is_stand_in:
                progress.say(
                    f"warning: the link of {name} changes when its passes are spelled out, as with "
                    "-fwhole-program-vtables or CFI, so it gets no rules of its own."
                )
        self.compiles = len(tasks)
        self.default_size = sum(target.plain.linked.text for target in self.targets.values())

    @property
    def size(self) -> int:
        return sum(_flashed(target.state.code) for target in self.targets.values())

    @property
    def saved(self) -> int:
        return self.default_size - sum(t.state.code.linked.text for t in self.targets.values())

    def lost_exports(self) -> set[str]:
        return {
            name
            for link, target in self.targets.items()
            for name in self._baselines[link].size_model.exported() & target.plain.pieces.keys()
            if name not in target.state.code.pieces
        }

    def job(self, name: str, policy_path: str = "") -> Job:
        baseline, plain = self._baselines[name], self.targets[name].plain
        unit, is_before = baseline.unit, baseline.unit.link.is_stand_in
        # Features are for the compiles, each of which can tell whether it is for that processor.
        left = set[str]().union(*(baseline.defined.get(module, ()) for module in self.left))
        offered = {
            attribute: functions - left
            for attribute, functions in self.offered(name).items()
            if (unit.modules if is_before or attribute in attributes.ARM_FEATURES else unit.passes)
        }
        flips = _FLIPS if unit.passes else _FLIPS_OF_COMPILES  # If the link takes no rules.
        return Job(
            unit,
            baseline.size_model,
            self.targets[name].state,
            guards=self.targets[name].guards,
            dropped=self.dropped_for(name),
            llvm_options=self.options_for(name, [*llvm_options.ENDINGS] if unit.passes else []),
            objective=_flashed,
            moves=(*SWEEPS, Bundle, FirstGuess, Options, Alone, *flips),
            attributes=offered,
            features=plain.features,
            scope_of_compiles=Scope.BEFORE_LINK,
            scope_of_attributes=Scope.BEFORE_LINK if is_before else Scope.UNIT,
            traits={"in a link": 1},
        )

    def planned(self, name: str, plans: Mapping[str, plan.ModulePlan]) -> plan.ModulePlan:
        own = plans.get(plan.link_key(name)) or plan.ModulePlan(self._entry(name))
        settings, saved = dict(own.settings), dict(own.saved)
        for module in self._baselines[name].unit.modules:
            settings |= setting.with_scope(plans[module].settings, Scope.BEFORE_LINK)
            saved |= setting.with_scope(plans[module].saved, Scope.BEFORE_LINK)
        return plan.ModulePlan(own.entry, settings, saved)

    def plans(self, earlier: Mapping[str, plan.ModulePlan]) -> dict[str, plan.ModulePlan]:
        parts = {}
        for name, target in self.targets.items():
            state, unit, key = target.state, self._baselines[name].unit, plan.link_key(name)
            entry = self._entry(name)._replace(
                rules=earlier[key].entry.rules if key in earlier else ""
            )
            own = setting.in_scope(state.settings, Scope.UNIT)
            parts[key] = plan.ModulePlan(entry, own, state.saved)
            for module in unit.callees:
                before = (unit.for_module(module, each) for each in (state.settings, state.saved))
                parts[module] = plan.ModulePlan(earlier[module].entry, *before)
        return parts

    def _entry(self, name: str) -> index.Entry:
        unit = self._baselines[name].unit
        linker = lld.release(lld.version(str(unit.link.linker)))
        linker = index.GNU if unit.link.is_stand_in else linker
        return index.Entry(name, name, "", True, (), unit.link.lto, unit.passes, linker)
