"""Runs a search into a plan's directory, starting from whatever that holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Container, Mapping, Sequence, Set

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, results
from compiler_opt.binary import linked
from compiler_opt.builds import build_run, user_build
from compiler_opt.compiling import attributes, marks
from compiler_opt.compiling import workspace as workspaces
from compiler_opt.compiling.setting import Setting, Settings
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import options
from compiler_opt.llvm import cc1, llvm_options, objects
from compiler_opt.shrink.guards import comparison, without_link
from compiler_opt.shrink.guards import settings as guard_settings
from compiler_opt.shrink.plan import applied, index, probe
from compiler_opt.shrink.screen import kept_names
from compiler_opt.shrink.search import (
    blame,
    checkpoint,
    flip_snapshot,
    link_program,
    migration,
    plan_directory,
    result,
    search,
    settings,
    starts,
    verification,
)
from compiler_opt.shrink.search.unit_state import Refusal, UnitState

_HOSTED = re.compile("linux|apple|bsd|windows|wasi|fuchsia")
_NOT_ELF = re.compile("apple|windows|wasm|aix")
_States = Mapping[str, UnitState]


@dataclasses.dataclass(frozen=True)
class Request:
    """What `tune` was asked for. The fields are its flags and settings."""

    output_path: str
    budget: search.Budget
    binaries: Sequence[str] = ()
    module_filter: str | None = None
    policy_path: str | None = None
    seed: int = 0
    keep: Sequence[str] = ()
    build_command: str | None = None
    test_command: str | None = None
    snapshot_path: str | None = None
    tuning: settings.Tune = settings.Tune()
    guarding: guard_settings.Guards = guard_settings.Guards()
    storing: options.Snapshot = options.Snapshot()
    # From `shrink`, in place of the two commands: the corpus's build, which has just been made with
    # the plan's build flags.
    built: verification.Baseline | None = None
    left_sources: Set[str] = frozenset()  # From `shrink` too: those that are to get no rules.


def tune(
    workspace: workspaces.Workspace, executor: executors.Executor, request: Request
) -> results.PlanResult:
    """Writes a plan, which is whole and usable after every round. Returns its result."""
    probe.require_rules(workspace.compiler)
    kept_names.check_patterns(request.keep, "--keep")
    if request.build_command and not request.binaries:
        raise errors.Error("--build_command needs --binary, the program whose size to measure.")
    if request.test_command and not request.build_command:
        raise errors.Error("--test_command needs --build_command, to build what it tests.")
    if request.snapshot_path:
        workspace.support.require_default()
    corpus = workspace.corpus
    if not corpus.links and (corpus.origin.get("lto") or corpus.modules[0].has_thinlto):
        progress.say(
            "warning: this build inlines at the link (-flto), which the corpus does not have. "
            "For a plan that applies, extract with --build_command and --binary."
        )
    directory = plan_directory.PlanDirectory(request.output_path, workspace.corpus, request.keep)
    with contextlib.closing(directory), build_run.scratch_directory() as scratch:
        if directory.head.flags and not request.built:
            raise errors.PlanError(
                f"the plan in {directory.path} has build flags, which only `shrink` builds with. "
                "Run shrink again, or choose another --output_path."
            )
        kept_names.check_patterns(directory.head.keep, "In plan.json, the pattern to keep")
        return _Tuner(workspace, executor, request, directory).run(scratch)


class _Tuner:
    def __init__(
        self,
        workspace: workspaces.Workspace,
        executor: executors.Executor,
        request: Request,
        directory: plan_directory.PlanDirectory,
    ) -> None:
        self._executor, self._request, self._directory = executor, request, directory
        self._binaries = [os.path.abspath(path) for path in request.binaries]
        corpus = workspace.corpus
        wanted = {m.name for m in corpora.load(corpus.path, request.module_filter).modules}
        self._left = {m.name for m in corpus.modules if corpus.source_of(m) in request.left_sources}
        self._unsearched = ({m.name for m in corpus.modules} - wanted) | self._left
        # What the plan already does elsewhere is part of the figures.
        seen = [m for m in corpus.modules if m.name in wanted or directory.has_settings(m.name)]
        self._workspace = dataclasses.replace(
            workspace, corpus=dataclasses.replace(corpus, modules=tuple(seen))
        )
        # `shrink` may have left one of several images out of LTO.
        with_lto = {index.binary_name(link.binary) for link in corpus.links if request.built}
        self._searched = [
            b for b in self._binaries if not with_lto or index.binary_name(b) in with_lto
        ]
        self._program = program = link_program.program_for(
            self._workspace, self._searched, len(seen) == len(corpus.modules)
        )
        self._policy = ""
        if program.takes_policy:
            self._policy = request.policy_path or _default_policy(workspace, request.tuning)
        elif request.policy_path or request.snapshot_path or request.module_filter:
            raise errors.Error(
                "an LTO link is searched whole and by rules alone, so --policy_path, "
                "--snapshot_path and --module_filter do not apply. Leave them out."
            )
        self._policy_directory = self._policy and workspace.checked_policy(self._policy)
        how, names = request.guarding, sorted(map(os.path.basename, self._binaries))
        objective = identity.fingerprint(
            names, directory.head.keep, how.enabled, how.frame_allowance_bytes
        )
        self._saved = checkpoint.Checkpoint(directory.path, objective, program.keys())
        program.left, about = self._left, {"compiler": workspace.compiler.version}
        directory.head = directory.head._replace(**about, guards=request.guarding.changes())

    def run(self, scratch: str) -> results.PlanResult:
        request, plain, program = self._request, self._request.built, self._program
        if request.build_command:
            seconds = request.tuning.build_deadline_seconds
            user = user_build.UserBuild(
                request.build_command, request.test_command, self._binaries, seconds
            )
            plain = verification.baseline(
                user, scratch, request.guarding, self._directory.head.keep
            )
        build = plain.build.user if plain else None
        has_marks = self._takes_marks() and (plain is None or plain.build.takes_marks)
        self._directory.head = self._directory.head._replace(marks=has_marks)
        started = time.monotonic()
        program.compile_plain(self._executor, self._saved, request.budget.deadline(started))
        is_whole = program.is_measured and self._searched == self._binaries
        if build and is_whole and build.size() != program.default_size:
            raise errors.Error(
                f"--build_command gives {build.size():,} bytes, and the corpus's link "
                f"{program.default_size:,}. Build without a plan, and extract again."
            )
        if not any(target.plain.calls for target in program.targets.values()):
            progress.say("warning: no module has a call to decide. Is it built with -Oz or -Os?")
        # Only an ELF link can be read. Any other is guarded as it would be with no build.
        sees_links = plain is not None and bool(plain.build.named)
        known = without_link.known(self._binaries)
        if plain and sees_links:
            known = plain.build.known(plain.terms.without_rules)
        if scope := self._directory.head.scope:
            known = known._replace(hot=scope.hot_functions)
        program.install_guards(request.guarding, self._directory.head.keep, known)
        program.dropped = frozenset(self._directory.head.dropped)
        if request.tuning.attributes:
            # A frame pointer that the build itself asks for stays.
            is_ours = "frame-pointer" in self._directory.head.flags
            barred = set() if is_ours else {attributes.NO_FRAME_POINTER}
            program.attributes = frozenset(attributes.WORDS.keys() - barred)
        if request.tuning.llvm_options:
            program.llvm_options = llvm_options.supported(self._workspace.compiler)
        chosen = {
            n
            for n, t in program.targets.items()
            if any(m.name not in self._unsearched for m in t.twins)
        }
        if request.snapshot_path:
            flip_snapshot.write(
                self._executor,
                program,
                chosen,
                request.snapshot_path,
                request.storing,
                policy_path=self._policy_directory,
                seed=request.seed,
                deadline=(started + request.budget.deadline(started)) / 2,
            )
        self._start()
        start, start_saved = {n: t.state for n, t in program.targets.items()}, program.saved
        self._search = search.Search(
            program,
            self._executor,
            request.budget,
            request.tuning,
            started,
            chosen=chosen,
            curve=self._saved.curve,
            policy_path=self._policy_directory,
            seed=request.seed,
        )
        if self._saved.curve:
            progress.say(f"Resuming after {program.compiles} compiles.")
        for _ in self._search.rounds():
            self._write()
        while not sees_links and (violations := self._stack_violations()):
            self._refuse(violations)
        outcome = self._write()
        if plain and not self._search.interrupted:
            try:
                outcome = self._verify(plain, start, start_saved)
            except user_build.FlakyTestError:
                if not request.built:
                    progress.say(f"The plan in {self._directory.path} is not tested.")
                raise
        return outcome

    def _takes_marks(self) -> bool:
        """Only in ELF is their section not loaded."""
        paths = (module.file_paths[1] for module in self._workspace.corpus.modules[:1])
        words = [
            word for path in filter(os.path.isfile, paths) for word in corpora.read_command(path)
        ]
        is_free = marks.OPTION not in words and not _NOT_ELF.search(
            cc1.value_of(words, "-triple") or ""
        )
        return is_free and self._request.tuning.marks

    def _start(self) -> None:
        """Puts each unit under the plan's settings, which its users may have edited."""
        program, directory = self._program, self._directory
        states, tasks = {}, dict[str, executors.Task]()
        for name in (name for name in program.targets if name not in self._left):
            planned, stored = program.planned(name, directory.modules), self._saved.stored.get(name)
            if name in directory.answers:
                self._workspace.support.require_default()
                answers = directory.answers[name]
                tasks[name] = functools.partial(migration.from_answers, program.job(name), answers)
            elif stored and stored.state.settings == planned.settings and self._holds(name, stored):
                is_current = stored.objective == self._saved.objective
                fresh = program.targets[name].state.with_code_of(stored.state)
                states[name] = stored.state if is_current else fresh
            elif planned.settings:
                tasks[name] = self._under(name, planned.settings, planned.saved)
        if directory.answers:
            aside = os.path.join(directory.path, migration.VERSION_1)
            progress.say(f"Turning the version 1 plan into rules. Its files go to {aside}.")
        program.keep_best_subset(states | self._run(tasks))

    def _holds(self, name: str, stored: checkpoint.Stored) -> bool:
        """Whether an earlier run's result is still allowed."""
        settings, guards = stored.state.settings, self._program.targets[name].guards
        is_allowed = not settings or all(map(self._program.job(name).allows, settings))
        return is_allowed and not (guards and guards.check(stored.state.code))

    def _under(self, name: str, settings: Settings, saved: Settings) -> executors.Task:
        return functools.partial(starts.from_settings, self._program.job(name), settings, saved)

    def _run(self, tasks: Mapping[str, executors.Task]) -> dict[str, UnitState]:
        with fan_out.FanOut(self._executor, "compile the plan", len(tasks)) as stage:
            states = dict(stage.run(tasks.items(), name=str))
        if stage.failures:
            raise errors.Error("not all of the plan can be compiled, so it was left as it is.")
        return {name: states[name] for name in tasks}

    def _write(self) -> results.PlanResult:
        request, program = self._request, self._program
        self._directory.write(program.plans(self._directory.modules))
        for target in program.targets.values():
            for module in target.twins:
                self._saved.save(module.name, target.plain, target.state)
        self._saved.save_curve(self._search.curve)
        described = {
            **self._workspace.describe(),
            "binaries": self._binaries,
            "policy": self._policy or "heuristic",
            "seed": request.seed,
            "max_compiles_per_module": request.budget.compiles_per_module,
            "time_budget_seconds": request.budget.seconds,
            **request.guarding.describe(),
            "keep": self._directory.head.keep,
        }
        outcome = result.describe(program, self._search, self._directory.head.dropped, described)
        outcome.write(self._directory.path)
        return outcome

    def _drop(self, symbol: str) -> None:
        program = self._program
        self._directory.drop(symbol)
        program.dropped |= {symbol}
        self._restore({name: target.state for name, target in program.targets.items()})

    def _stack_violations(self) -> list[comparison.Violation]:
        """For want of a build, from the compiles."""
        targets, limits = self._program.targets, self._request.guarding
        if not limits.enabled or not any(target.state.settings for target in targets.values()):
            return []
        plain = {name: t.plain for name, t in targets.items() if self._program.counts(name)}
        tuned = {name: targets[name].state.code for name in plain}
        command = corpora.read_command(self._workspace.corpus.modules[0].file_paths[1])
        is_hosted = bool(_HOSTED.search(cc1.value_of(command, "-triple") or "linux"))
        keys = (key for name in plain for key in targets[name].state.settings)
        held = {key.changes for key in keys if key.name.endswith(attributes.NO_TAIL_CALLS)}
        return list(without_link.stack_violations(plain, tuned, limits, is_hosted, held))

    def _refuse(self, violations: Sequence[comparison.Violation]) -> None:
        progress.say(f"With the plan, {violations[0]}. Taking out the rules at fault.")
        targets, at_fault = self._program.targets, blame.rules_at_fault(self._program, violations)
        for name, blamed in at_fault.items():
            state = targets[name].state
            for key, violation in blamed.items():
                why = violation.guard, violation.name, violation.detail
                state.refusals[key] = Refusal(*why, state.saved.get(key, 0))
        self._restore({name: target.state for name, target in targets.items()}, at_fault)

    def _restore(self, states: _States, refused: Mapping[str, Container[Setting]] = {}) -> None:
        """Makes the plan that of some states, less the settings that are refused or dropped."""
        program, tasks = self._program, dict[str, executors.Task]()
        for name, target in program.targets.items():
            wanted = states.get(name) or UnitState(target.plain)
            kept = {
                key: value
                for key, value in wanted.settings.items()
                if key.name not in program.dropped and key not in refused.get(name, ())
            }
            start = wanted if kept == wanted.settings else UnitState(target.plain)
            program.set_state(name, target.state.with_code_of(start))
            if kept != start.settings:
                tasks[name] = self._under(name, kept, wanted.saved)
        for name, state in self._run(tasks).items():
            program.set_state(name, state)
        self._write()

    def _verify(
        self, baseline: verification.Baseline, start: _States, start_saved: int
    ) -> results.PlanResult:
        """Measures the plan, and goes back to the earlier one, or to none, if that is smaller."""
        program, build = self._program, baseline.build.user
        default_size = build.size()
        exports = {name for path in self._binaries for name in objects.symbol_table(path).exported}
        plain, before = files.digest(*self._binaries), linked.contents(self._binaries)
        plain_data = build.data_size()

        def measure() -> int:
            verification.build_until_passing(baseline, self._directory, self._refuse, self._drop)
            # Data is flashed too, so text that only moved there is no saving.
            return build.size() + max(build.data_size() - plain_data, 0)

        size = measure()
        if program.saved and files.digest(*self._binaries) == plain:
            raise errors.Error(
                f"the plan is in {self._directory.path}, but --build_command gave the same binary "
                "with it as without. It must recompile everything (--clean-first), with "
                "compiler-opt-cc as its launcher, and under LTO as that of its links too."
            )
        searched = {name: target.state for name, target in program.targets.items()}
        is_new = any(searched[name].settings != state.settings for name, state in start.items())
        if is_new and start_saved and size > default_size - start_saved:
            self._restore(start)
            if measure() > size:
                self._restore(searched)
            else:
                progress.say("warning: the search did not beat the earlier plan, which stays.")
            size = measure()
        if size > default_size:
            progress.say(f"warning: the plan added {size - default_size} bytes, so it was emptied.")
            self._restore({})
            measure()
        outcome, after = self._write(), linked.contents(self._binaries)
        outcome.sections = linked.section_rows(before, after)
        applied.note_unseen(self._directory.path, self._binaries)
        now = {name for path in self._binaries for name in objects.symbol_table(path).exported}
        outcome.exports = results.Exports(sorted(exports - now), sorted(now - exports))
        outcome.measured, outcome.policy_size = True, build.size()
        outcome.write(self._directory.path)
        return outcome


def _default_policy(workspace: workspaces.Workspace, tuning: settings.Tune) -> str:
    default = tuning.default_policy
    try:
        return default and workspace.checked_policy(default) and default
    except (errors.PolicyError, errors.ToolchainError) as error:
        progress.say(f"Tuning without the {default} policy: {str(error).splitlines()[0]}")
        return ""
