"""A corpus's LTO links as they stand. Each is a target, and its size is that of a real link."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.data import links as recorded
from compiler_opt.execution import executors, fan_out
from compiler_opt.guards import recursion, screen
from compiler_opt.guards import settings as guard_settings
from compiler_opt.llvm import link_inputs, process
from compiler_opt.llvm.options import SECOND_PASS
from compiler_opt.plans import index, plan
from compiler_opt.plans.rules import BEFORE
from compiler_opt.rl import workspace as workspaces
from compiler_opt.size import compiled, link_model
from compiler_opt.tuning import link_unit, trials, units
from compiler_opt.tuning import program as programs


def name_of(link: recorded.RecordedLink) -> str:
    """How a plan knows a link: by the base name of what it makes."""
    return os.path.basename(link.binary)


def chosen_links(corpus: corpora.Corpus, binaries: Sequence[str]) -> list[recorded.RecordedLink]:
    """The corpus's LTO links for some binaries, or all if none is named."""
    names = set(map(os.path.basename, binaries))
    found = [link for link in corpus.links if not names or name_of(link) in names]
    if corpus.links and (unknown := names - set(map(name_of, found))):
        raise errors.CorpusError(
            f"the corpus has no LTO link for {min(unknown)}. Give it to extract as a --binary, or "
            "tune it into a plan of its own."
        )
    if len(set(map(name_of, found))) < len(found):
        raise errors.CorpusError("two binaries have one name. Extract and tune each by itself.")
    return found


@dataclasses.dataclass
class _Baseline:
    unit: link_unit.LinkUnit
    state: trials.ModuleState
    size_model: link_model.SizeModel


def _baseline(unit: link_unit.LinkUnit) -> _Baseline:
    unit, name = unit.with_linked_modules(), name_of(unit.link)
    code, image, data_size = unit.run({})
    code.linked, started = (image.text_size, image.text_size), time.monotonic()
    unit = dataclasses.replace(unit, plain_data_size=data_size, callees=unit.live_callees(code))
    # Rules need the pipeline to be spelled out, and lld then runs it without the link's summary,
    # which whole-program devirtualisation and control-flow integrity use. So try it first.
    steerable = dataclasses.replace(unit, passes=link_unit.passes_for(unit.link))
    try:
        probed = steerable.run({}, spelled_out=True)[0]
        inputs = (
            f"{top}/{name}" for top, _, names in os.walk(unit.link.directory) for name in names
        )
        unit = (
            steerable if probed.pieces == code.pieces and not link_inputs.has_cfi(inputs) else unit
        )
    except process.ToolError:
        pass
    seconds = time.monotonic() - started
    for paths in unit.modules.values():
        code.never_return += units.ModuleUnit(unit.compiler, paths).never_return()
    model = link_model.ProgramModel({name: image}, {name: code.pieces})
    state = trials.ModuleState(code, compiles=1, seconds_per_compile=seconds)
    return _Baseline(unit, state, model.size_model(name, set()))


class LinkProgram(programs.Program):
    """Rules go before the link only if there is one link, since a module may be in several."""

    is_measured = True

    def __init__(
        self,
        workspace: workspaces.Workspace,
        executor: executors.Executor,
        links: Sequence[recorded.RecordedLink],
    ) -> None:
        self.corpus, self._runner = workspace.corpus, workspace.problem_runner()
        paths = {module.name: module.file_paths for module in self.corpus.modules}
        tasks = {}
        for link in links:
            modules = {name: paths[name] for name in link.modules if len(self.corpus.links) == 1}
            plain = link_unit.without_plan(link)
            unit = link_unit.LinkUnit(
                plain, self._runner.compiler, modules, has_ruled_inputs=plain is not link
            )
            tasks[name_of(link)] = functools.partial(_baseline, unit)
        with fan_out.FanOut(executor, "baseline", len(tasks), unit="links") as stage:
            self._baselines: dict[str, _Baseline] = dict(stage.run(tasks.items(), name=str))
        if stage.failures:
            raise errors.Error("a recorded link cannot be run again. Extract the corpus again.")
        self.failures, self.targets, self.compiles = [], {}, len(tasks)
        for name in tasks:
            found = self._baselines[name]
            twins = [corpora.Module(name, self.corpus.path)]
            self.targets[name] = programs.ModuleProgress(twins, found.state.code, found.state)
            if not found.unit.passes:
                progress.say(
                    f"warning: the link of {name} changes when its passes are spelled out, as with "
                    "-fwhole-program-vtables or CFI, so it gets no rules of its own."
                )
        self.default_size = sum(target.plain.linked[0] for target in self.targets.values())

    def install_guards(
        self, how: guard_settings.Guards, keep: Sequence[str], known: screen.Known
    ) -> None:
        for name, target in self.targets.items():
            recursive, deep = (
                recursion.recursive_functions({name: target.plain}, through_errors=through)[name]
                for through in (True, False)
            )
            target.guards = screen.Screen(
                target.plain,
                recursive,
                tuple(keep),
                how.enabled,
                how.frame_allowance_bytes,
                recursive_on_error=recursive - deep,
                is_linked=True,
                known=known,
            )

    @property
    def is_linked(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return sum(target.state.code.linked[1] for target in self.targets.values())

    @property
    def saved(self) -> int:
        return self.default_size - sum(t.state.code.linked[0] for t in self.targets.values())

    def counts(self, name: str) -> bool:
        return name in self.targets

    def lost_exports(self) -> set[str]:
        return {
            name
            for link, target in self.targets.items()
            for name in self._baselines[link].size_model.exported() & target.plain.pieces.keys()
            if name not in target.state.code.pieces
        }

    def _job(self, name: str, policy_path: str) -> trials.ModuleJob:
        found = self._baselines[name]
        state = self.targets[name].state
        return trials.ModuleJob(self._runner, (), found.size_model, state, "", unit=found.unit)

    def _options(self, name: str) -> Sequence[str]:
        can_add_passes = self.llvm_options and self._baselines[name].unit.passes
        return [*self.llvm_options, *[SECOND_PASS] * bool(can_add_passes)]

    def _replace(self, name: str, code: compiled.CompiledModule) -> None:
        pass  # Each state has its own real size.

    def planned(self, name: str, plans: Mapping[str, plan.ModulePlan]) -> plan.ModulePlan:
        own = plans.get(plan.link_key(name)) or plan.ModulePlan(self._entry(name))
        rules, saved = dict(own.rules), dict(own.saved)
        for module in self._baselines[name].unit.modules:
            rules |= {BEFORE + symbol: rule for symbol, rule in plans[module].rules.items()}
            saved |= {BEFORE + symbol: count for symbol, count in plans[module].saved.items()}
        return plan.ModulePlan(own.entry, rules, saved)

    def plans(self, earlier: Mapping[str, plan.ModulePlan]) -> dict[str, plan.ModulePlan]:
        found = {}
        for name, target in self.targets.items():
            rules, saved = target.state.rules, target.state.saved
            key, own = plan.link_key(name), {k: r for k, r in rules.items() if k[0] != BEFORE}
            file = earlier[key].entry.rules if key in earlier else ""
            found[key] = plan.ModulePlan(self._entry(name)._replace(rules=file), own, saved)
            before = {key[1:]: rule for key, rule in rules.items() if key[0] == BEFORE}
            for module, callees in self._baselines[name].unit.callees.items():
                mine = {symbol: before[symbol] for symbol in before.keys() & callees}
                worth = {symbol: saved.get(BEFORE + symbol, 0) for symbol in mine}
                found[module] = plan.ModulePlan(earlier[module].entry, mine, worth)
        return found

    def _entry(self, name: str) -> index.Entry:
        unit = self._baselines[name].unit
        return index.Entry(name, name, is_loose=True, lto=unit.link.lto, passes=unit.passes)
