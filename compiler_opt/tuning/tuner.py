"""Runs a search into a plan's directory, starting from whatever that holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence, Set

from compiler_opt import errors, files, identity, progress, results
from compiler_opt.builds import build_run, user_build
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import options
from compiler_opt.execution import executors, fan_out
from compiler_opt.guards import comparison, kept_names, without_link
from compiler_opt.guards import settings as guard_settings
from compiler_opt.llvm import cc1, objects
from compiler_opt.llvm import options as llvm_options
from compiler_opt.plans import probe
from compiler_opt.plans.rules import BEFORE
from compiler_opt.rl import workspace as workspaces
from compiler_opt.size import linked, witnesses
from compiler_opt.tuning import (
    binaries,
    blame,
    checkpoint,
    flip_snapshot,
    link_program,
    link_search,
    plan_directory,
    result,
    search,
    settings,
    starts,
    trials,
    verification,
)
from compiler_opt.tuning import program as programs

_HOSTED = re.compile("linux|apple|bsd|windows|wasi|fuchsia")
_States = Mapping[str, trials.ModuleState]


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
    if corpus.links and (request.policy_path or request.snapshot_path or request.module_filter):
        raise errors.Error(
            "an LTO link is searched whole and by rules alone, so --policy_path, --snapshot_path "
            "and --module_filter do not apply. Leave them out."
        )
    if not corpus.links and (corpus.origin.get("lto") or corpus.modules[0].has_thinlto):
        progress.say(
            "warning: this build inlines at the link (-flto), which the corpus does not have. "
            "For a plan that applies, extract with --build_command and --binary."
        )
    directory = plan_directory.PlanDirectory(request.output_path, workspace.corpus, request.keep)
    with contextlib.closing(directory), build_run.scratch_directory() as scratch:
        if directory.flags and not request.built:
            raise errors.PlanError(
                f"the plan in {directory.path} has build flags, which only `shrink` builds with. "
                "Run shrink again, or choose another --output_path."
            )
        kept_names.check_patterns(directory.keep, "In plan.json, the pattern to keep")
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
        self._links = link_program.chosen_links(workspace.corpus, request.binaries)
        self._policy = (
            "" if self._links else request.policy_path or _default_policy(workspace, request.tuning)
        )
        self._policy_directory = self._policy and workspace.checked_policy(self._policy)
        self._binaries = [os.path.abspath(path) for path in request.binaries]
        corpus = workspace.corpus
        self._chosen = {m.name for m in corpora.load(corpus.path, request.module_filter).modules}
        left = {m.name for m in corpus.modules if corpus.source_of(m) in request.left_sources}
        self._chosen, self._left = self._chosen - left, left
        # What the plan already does elsewhere is part of the figures.
        wanted = self._chosen | left
        seen = [m for m in corpus.modules if m.name in wanted or directory.has_rules(m.name)]
        self._sees_all = len(seen) == len(corpus.modules)
        self._workspace = dataclasses.replace(
            workspace, corpus=dataclasses.replace(corpus, modules=tuple(seen))
        )
        how = request.guarding
        names = sorted(map(os.path.basename, self._binaries))
        objective = identity.fingerprint(
            names, directory.keep, how.enabled, how.frame_allowance_bytes
        )
        keys = {module.name: workspace.key(module) for module in seen}
        if self._links:
            modules = sorted(keys.values())
            keys = {
                link_program.name_of(link): identity.fingerprint(link.digest(), modules)
                for link in self._links
            }
            self._chosen = set(keys)
        self._saved = checkpoint.Checkpoint(directory.path, objective, keys)

    def run(self, scratch: str) -> results.PlanResult:
        request, plain = self._request, self._request.built
        stored, curve = self._saved.load(), self._saved.load_curve()
        if request.build_command:
            seconds = request.tuning.build_deadline_seconds
            user = user_build.UserBuild(
                request.build_command, request.test_command, self._binaries, seconds
            )
            plain = verification.baseline(user, scratch, request.guarding, self._directory.keep)
        build = plain.build.user if plain else None
        started = time.monotonic()
        self._program = program = self._plain_program(stored, request.budget.deadline(started))
        if build and self._links and build.size() != program.default_size:
            raise errors.Error(
                f"--build_command gives {build.size():,} bytes, and the corpus's link "
                f"{program.default_size:,}. Build without a plan, and extract again."
            )
        if not any(target.plain.calls for target in program.targets.values()):
            progress.say("warning: no module has a call to decide. Is it built with -Oz or -Os?")
        known = (
            plain.build.known(plain.terms.without_rules)
            if plain
            else without_link.known(self._binaries)
        )
        program.install_guards(request.guarding, self._directory.keep, known)
        program.dropped = frozenset(self._directory.dropped)
        if request.tuning.llvm_options:
            program.llvm_options = llvm_options.supported(self._workspace.compiler)
        chosen = {
            n for n, t in program.targets.items() if any(m.name in self._chosen for m in t.twins)
        }
        if request.snapshot_path:
            flip_snapshot.write(
                self._workspace,
                self._executor,
                program,
                chosen,
                request.snapshot_path,
                request.storing,
                policy_path=self._policy_directory,
                seed=request.seed,
                deadline=(started + request.budget.deadline(started)) / 2,
            )
        self._start(stored)
        start, start_saved = {n: t.state for n, t in program.targets.items()}, program.saved
        self._search = (link_search.LinkSearch if self._links else search.Search)(
            program,
            self._executor,
            request.budget,
            request.tuning,
            started,
            chosen=chosen,
            curve=curve,
            policy_path=self._policy_directory,
            seed=request.seed,
        )
        if curve:
            progress.say(f"Resuming after {program.compiles} compiles.")
        for _ in self._search.rounds():
            self._write()
        while not plain and (violations := self._stack_violations()):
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

    def _plain_program(
        self, stored: Mapping[str, checkpoint.Stored], deadline: float
    ) -> programs.Program:
        if self._links:
            return link_program.LinkProgram(self._workspace, self._executor, self._links)
        for path in self._binaries:
            objects.image(path).require_symbols(path)
        return programs.Program(
            self._workspace,
            self._executor,
            self._binaries,
            {name: found.plain for name, found in stored.items()},
            deadline,
            read_image=functools.partial(binaries.plain_image, self._saved),
            sees_all=self._sees_all,
        )

    def _start(self, stored: Mapping[str, checkpoint.Stored]) -> None:
        """Puts each module under the plan's rules, which its users may have edited."""
        program, directory = self._program, self._directory
        states, tasks = {}, dict[str, executors.Task]()
        for name, target in program.targets.items():
            if name in self._left:
                continue
            planned, found = program.planned(name, directory.modules), stored.get(name)
            if found and found.state.rules == planned.rules and name not in directory.answers:
                state = found.state if found.is_current else target.state.with_code_of(found.state)
                is_allowed = not state.rules or all(map(program.job(name).allows, state.rules))
                if is_allowed and target.guards and not target.guards.check(state.code):
                    states[name] = state
                    continue
            if name in directory.answers:
                self._workspace.support.require_default()
                answers = directory.answers[name]
                tasks[name] = functools.partial(starts.from_answers, program.job(name), answers)
            elif planned.rules:
                job = program.job(name)
                tasks[name] = functools.partial(
                    starts.from_rules, job, planned.rules, planned.saved
                )
        if directory.answers:
            progress.say(
                "Turning the version 1 plan into rules. It stays in "
                f"{os.path.join(directory.path, plan_directory.VERSION_1)}."
            )
        program.adopt_best(states | self._run(tasks))

    def _run(self, tasks: Mapping[str, executors.Task]) -> dict[str, trials.ModuleState]:
        with fan_out.FanOut(self._executor, "compile the plan", len(tasks)) as stage:
            states = dict(stage.run(tasks.items(), name=str))
        if stage.failures:
            raise errors.Error("not all of the plan can be compiled, so it was left as it is.")
        return {name: states[name] for name in tasks}

    def _write(self) -> results.PlanResult:
        request, program = self._request, self._program
        changes = program.plans(self._directory.modules)
        self._directory.write(self._workspace.compiler.version, changes)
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
            "guards": "on" if request.guarding.enabled else "off",
            "frame_allowance_bytes": request.guarding.frame_allowance_bytes,
            "stack_allowance_bytes": request.guarding.stack_allowance_bytes,
            "stack_allowance_share": request.guarding.stack_allowance_share,
            "keep": self._directory.keep,
        }
        outcome = result.describe(program, self._search, self._directory.dropped, described)
        files.write_json(os.path.join(self._directory.path, results.PLAN_RESULT), outcome)
        return outcome

    def _drop(self, symbol: str) -> None:
        program = self._program
        self._directory.drop(symbol)
        program.dropped |= {symbol}
        self._restore({name: target.state for name, target in program.targets.items()})

    def _stack_violations(self) -> list[comparison.Violation]:
        """For want of a build, from the compiles."""
        targets, limits = self._program.targets, self._request.guarding
        if not limits.enabled or not any(target.state.rules for target in targets.values()):
            return []
        plain = {name: t.plain for name, t in targets.items() if self._program.counts(name)}
        tuned = {name: targets[name].state.code for name in plain}
        command = corpora.read_command(self._workspace.corpus.modules[0].file_paths[1])
        is_hosted = bool(_HOSTED.search(cc1.value_of(command, "-triple") or "linux"))
        return list(without_link.stack_violations(plain, tuned, limits, is_hosted))

    def _refuse(self, violations: Sequence[comparison.Violation]) -> None:
        program, tasks = self._program, dict[str, executors.Task]()
        progress.say(f"With the plan, {violations[0]}. Taking out the rules at fault.")
        for name, blamed in blame.rules_at_fault(program, violations).items():
            state = program.targets[name].state
            for key, violation in blamed.items():
                why = violation.guard, violation.name, violation.detail
                state.refusals[key] = trials.Refusal(*why, state.saved.get(key, 0))
            rules = {key: rule for key, rule in state.rules.items() if key not in blamed}
            program.follow(
                name, state.with_code_of(trials.ModuleState(program.targets[name].plain))
            )
            if rules:
                job = program.job(name)
                tasks[name] = functools.partial(starts.from_rules, job, rules, state.saved)
        for name, state in self._run(tasks).items():
            program.follow(name, state)
        self._write()

    def _restore(self, states: _States) -> None:
        """Makes the plan that of some states, less any rule that has been dropped since."""
        program, tasks = self._program, dict[str, executors.Task]()
        for name, target in program.targets.items():
            wanted = states.get(name) or trials.ModuleState(target.plain)
            if is_stale := any(key.removeprefix(BEFORE) in program.dropped for key in wanted.rules):
                wanted, rules, saved = trials.ModuleState(target.plain), wanted.rules, wanted.saved
            program.follow(name, target.state.with_code_of(wanted))
            if is_stale:
                tasks[name] = functools.partial(starts.from_rules, program.job(name), rules, saved)
        for name, state in self._run(tasks).items():
            program.follow(name, state)
        self._write()

    def _verify(
        self, baseline: verification.Baseline, start: _States, start_saved: int
    ) -> results.PlanResult:
        """Measures the plan, and goes back to the earlier one, or to none, if that is smaller."""
        program, default_size = self._program, self._program.default_size
        build = baseline.build.user
        exports = {name for path in self._binaries for name in objects.image(path).exported}
        plain, before = files.digest(*self._binaries), linked.contents(self._binaries)
        plain_data = build.data_size()

        def measure() -> int:
            compiler = self._workspace.compiler.version
            verification.build_until_passing(
                baseline, self._directory, compiler, self._refuse, self._drop
            )
            # Data is flashed too, so text that only moved there is no saving.
            return build.size() + max(build.data_size() - plain_data, 0)

        size = measure()
        if program.saved and files.digest(*self._binaries) == plain:
            raise errors.Error(
                f"the plan is in {self._directory.path}, but --build_command gave the same binary "
                "with it as without. It must recompile everything (--clean-first), with "
                "compiler-opt-cc as its launcher, and under LTO as that of its links too."
            )
        found = {name: target.state for name, target in program.targets.items()}
        is_new = any(found[name].rules != state.rules for name, state in start.items())
        if is_new and start_saved and size > default_size - start_saved:
            self._restore(start)
            if measure() > size:
                self._restore(found)
            else:
                progress.say("warning: the search did not beat the earlier plan, which stays.")
            size = measure()
        if size > default_size:
            progress.say(f"warning: the plan added {size - default_size} bytes, so it was emptied.")
            self._restore({})
            measure()
        outcome, after = self._write(), linked.contents(self._binaries)
        outcome["sections"] = linked.section_rows(before, after)
        outcome["witnesses"] = witnesses.choose(after.symbols, before.symbols)
        now = {name for path in self._binaries for name in objects.image(path).exported}
        outcome["exports"] = {"gone": sorted(exports - now), "new": sorted(now - exports)}
        outcome["measured"], outcome["policy_size"] = True, build.size()
        files.write_json(os.path.join(self._directory.path, results.PLAN_RESULT), outcome)
        return outcome


def _default_policy(workspace: workspaces.Workspace, tuning: settings.Tune) -> str:
    default = tuning.default_policy
    try:
        return default and workspace.checked_policy(default) and default
    except (errors.PolicyError, errors.ToolchainError) as error:
        progress.say(f"Tuning without the {default} policy: {str(error).splitlines()[0]}")
        return ""
