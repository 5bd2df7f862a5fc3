"""Searches a corpus for settings that improve on a plan. It runs no build and writes no plan."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import identity, progress, results
from compiler_opt.compiling import attributes
from compiler_opt.compiling.setting import Setting, Settings
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.data import corpus
from compiler_opt.llvm import cc1, llvm_options, objects
from compiler_opt.shrink.guards import without_link
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.plan.plan import Plan
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import (
    blame,
    checkpoint,
    flip_snapshot,
    link_program,
    migration,
    plan_parts,
    result,
    search,
    starts,
)
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.shrink.search.unit_state import Refusal, UnitState

_HOSTED = re.compile("linux|apple|bsd|windows|wasi|fuchsia")


class RuleSearch:
    """One search, whose best `plan` so far can be taken after any round.

    It goes on from `start`, and from the state that is stored in the plan at `state_path`.
    `left_out` counts the settings of `start` that it had to begin without. `answers` are a version
    1 plan's. Raises PlanError if `start` is not a plan for this corpus.
    """

    def __init__(
        self,
        workspace: Workspace,
        request: search.Request,
        start: Plan,
        state_path: str,
        answers: Mapping[str, migration.Answers] = {},
    ) -> None:
        self._request, self._answers, whole = request, answers, workspace.corpus
        self._head = start.head._replace(compiler=workspace.compiler.version)
        self._parts, self._other_parts = plan_parts.place(start, whole)
        wanted = {m.name for m in corpus.load(whole.path, request.module_filter).modules}
        left = {m.name for m in whole.modules if whole.source_of(m) in request.left_sources}
        self._unsearched = ({m.name for m in whole.modules} - wanted) | left
        # What the plan already does elsewhere is part of the figures.
        wanted |= {name for name, part in self._parts.items() if part.settings} | answers.keys()
        seen = tuple(module for module in whole.modules if module.name in wanted)
        self._workspace = dataclasses.replace(
            workspace, corpus=dataclasses.replace(whole, modules=seen)
        )
        self._binaries = [os.path.abspath(path) for path in request.binaries]
        self._program = program = link_program.program_for(
            self._workspace, self._binaries, len(seen) == len(whole.modules)
        )
        program.left, program.dropped = left, frozenset(self._head.dropped)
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
            names, self._head.keep, how.enabled, how.frame_allowance_bytes
        )
        self._saved = checkpoint.Checkpoint(state_path, objective, program.keys())

    @property
    def plan(self) -> Plan:
        parts = self._parts | self._program.plans(self._parts)
        return Plan(self._head, [*parts.values(), *self._other_parts])

    @property
    def saved(self) -> int:
        """The bytes that `plan` is predicted to save."""
        return self._program.saved

    @property
    def is_interrupted(self) -> bool:
        return self._search.interrupted

    def run(self, executor: executors.Executor, known: screen.Known | None) -> Iterator[None]:
        """Pauses after each round, and at the end, with its state stored.

        `known` is from a build of the binaries that has just run. Without one, the stack is
        guarded as far as the compiles show it.
        """
        request, program, started = self._request, self._program, time.monotonic()
        self._executor, deadline = executor, started + (request.seconds or math.inf)
        program.compile_plain(executor, self._saved, deadline)
        if known and program.is_measured:
            size = sum(objects.symbol_table(path).text_size for path in self._binaries)
            if size != program.default_size:
                raise errors.Error(
                    f"--build_command gives {size:,} bytes, and the corpus's link "
                    f"{program.default_size:,}. Build without a plan, and extract again."
                )
        if not any(target.plain.calls for target in program.targets.values()):
            progress.say("warning: no module has a call to decide. Is it built with -Oz or -Os?")
        self._set_limits(known or without_link.known(self._binaries))
        targets = program.targets.items()
        chosen = {n for n, t in targets if any(m.name not in self._unsearched for m in t.twins)}
        policy, curve = self._policy_directory, self._saved.curve
        if path := request.snapshot_path:
            halfway = (started + deadline) / 2
            flip_snapshot.write(
                executor, program, path, request.storing, halfway, chosen, policy, request.seed
            )
        self._start_from_plan()
        self._search = search.Search(program, executor, request, started, curve, chosen, policy)
        if curve:
            progress.say(f"Resuming after {program.compiles} compiles.")
        for _ in self._search.rounds():
            self.store_state()
            yield
        while not known and (violations := self._stack_violations()):
            self.refuse(violations)
        self.store_state()
        yield

    def _set_limits(self, known: screen.Known) -> None:
        """Says what may be tried."""
        program, head, tuning = self._program, self._head, self._request.tuning
        known = known._replace(hot=head.scope.hot_functions) if head.scope else known
        program.install_guards(self._request.guarding, head.keep, known)
        if tuning.attributes:
            # A frame pointer that the build itself asks for stays.
            barred = set() if "frame-pointer" in head.flags else {attributes.NO_FRAME_POINTER}
            program.attributes = frozenset(attributes.WORDS.keys() - barred)
        if tuning.llvm_options:
            program.llvm_options = llvm_options.supported(self._workspace.compiler)

    def _start_from_plan(self) -> None:
        """Puts each unit under the plan's settings, which its users may have edited."""
        program = self._program
        states, tasks = {}, dict[str, executors.Task]()
        for name in (name for name in program.targets if name not in program.left):
            planned, stored = program.planned(name, self._parts), self._saved.stored.get(name)
            if answers := self._answers.get(name):
                self._workspace.support.require_default()
                tasks[name] = functools.partial(migration.from_answers, program.job(name), answers)
            elif stored and stored.state.settings == planned.settings and self._holds(name, stored):
                is_current = stored.objective == self._saved.objective
                fresh = program.targets[name].state.with_code_of(stored.state)
                states[name] = stored.state if is_current else fresh
            elif planned.settings:
                tasks[name] = self._under(name, planned.settings, planned.saved)
        wanted = {key for p in self._parts.values() for key in p.settings}
        program.keep_best_subset(states | self._compile(tasks))
        self.left_out = len(wanted - self.plan.settings)

    def _holds(self, name: str, stored: checkpoint.Stored) -> bool:
        """Whether an earlier run's result is still allowed."""
        settings, guards = stored.state.settings, self._program.targets[name].guards
        is_allowed = not settings or all(map(self._program.job(name).allows, settings))
        return is_allowed and not (guards and guards.check(stored.state.code))

    def _under(self, name: str, settings: Settings, saved: Settings) -> executors.Task:
        return functools.partial(starts.from_settings, self._program.job(name), settings, saved)

    def _compile(self, tasks: Mapping[str, executors.Task]) -> dict[str, UnitState]:
        with fan_out.FanOut(self._executor, "compile the plan", len(tasks)) as stage:
            states = dict(stage.run(tasks.items(), name=str))
        if stage.failures:
            raise errors.Error("not all of the plan can be compiled, so it was left as it is.")
        return {name: states[name] for name in tasks}

    def _stack_violations(self) -> list[Violation]:
        targets, limits = self._program.targets, self._request.guarding
        if not limits.enabled or not any(target.state.settings for target in targets.values()):
            return []
        plain = {name: t.plain for name, t in targets.items() if self._program.counts(name)}
        tuned = {name: targets[name].state.code for name in plain}
        command = corpus.read_command(self._workspace.corpus.modules[0].file_paths[1])
        is_hosted = bool(_HOSTED.search(cc1.value_of(command, "-triple") or "linux"))
        keys = (key for name in plain for key in targets[name].state.settings)
        held = {key.changes for key in keys if key.name.endswith(attributes.NO_TAIL_CALLS)}
        return list(without_link.stack_violations(plain, tuned, limits, is_hosted, held))

    def store_state(self) -> None:
        for target in self._program.targets.values():
            for module in target.twins:
                self._saved.save(module.name, target.plain, target.state)
        self._saved.save_curve(self._search.curve)

    def result(self) -> results.PlanResult:
        """As the search predicts it."""
        request = self._request
        described = {
            **self._workspace.describe(),
            "binaries": self._binaries,
            "policy": self._policy or "heuristic",
            "seed": request.seed,
            "max_compiles_per_module": request.compiles_per_module,
            "time_budget_seconds": request.seconds,
            **request.guarding.describe(),
            "keep": self._head.keep,
        }
        return result.describe(self._program, self._search, self._head.dropped, described)

    def refuse(
        self, violations: Sequence[Violation], *, is_late: bool = False
    ) -> list[blame.Suspects]:
        """Takes out the settings that may have made a binary break the guards."""
        if not (at_fault := blame.rules_at_fault(self._program, violations, is_late=is_late)):
            raise errors.Error(f"with no rule for this corpus, {violations[0]}.")
        progress.say(f"With the plan, {violations[0]}. Taking out the rules at fault.")
        for (name, key), why in at_fault.items():
            state = self._program.targets[name].state
            state.refusals[key] = Refusal(why.guard, why.name, why.detail, state.saved.get(key, 0))
        groups = blame.in_groups(self._program, at_fault)
        self.remove(lambda name, key: (name, key) in at_fault)
        return groups

    def put_back(self, suspects: blame.Suspects, passes: Callable[[], bool]) -> None:
        """Keeps them if the plan is then smaller, and `passes`. Otherwise it bars them."""
        program, name, size = self._program, suspects.target, self._program.size
        before = program.targets[name].state
        task = self._under(name, before.settings | suspects.settings, before.saved | suspects.saved)
        program.set_state(name, state := self._compile({name: task})[name])
        if program.size < size and passes():
            for key in suspects.settings.keys() & state.settings.keys():
                state.refusals.pop(key, None)
        else:
            program.set_state(name, state.with_code_of(before))
            self.bar(suspects)

    def bar(self, suspects: blame.Suspects) -> None:
        """Keeps the search from finding them again."""
        target = self._program.targets[suspects.target]
        names = {key.name for key in suspects.settings}
        target.barred |= names - {key.name for key in target.state.settings}

    def drop(self, setting_name: str) -> None:
        """Takes out the settings of a name, and bars them for good."""
        self._head = self._head._replace(dropped=[*self._head.dropped, setting_name])
        self._program.dropped |= {setting_name}
        self.remove(lambda _, key: key.name == setting_name)

    def remove(self, is_unwanted: Callable[[str, Setting], bool]) -> None:
        """Takes out some settings, each known with its unit's name, and compiles what is left."""
        program, tasks = self._program, dict[str, executors.Task]()
        self._parts = {n: p.only(lambda k: not is_unwanted("", k)) for n, p in self._parts.items()}
        self._other_parts = [p.only(lambda k: not is_unwanted("", k)) for p in self._other_parts]
        for name, target in program.targets.items():
            state = target.state
            kept = {k: value for k, value in state.settings.items() if not is_unwanted(name, k)}
            if kept != state.settings:
                program.set_state(name, state.with_code_of(UnitState(target.plain)))
                if kept:
                    tasks[name] = self._under(name, kept, state.saved)
        for name, state in self._compile(tasks).items():
            program.set_state(name, state)


def _default_policy(workspace: Workspace, tuning: Tune) -> str:
    default = tuning.default_policy
    try:
        return default and workspace.checked_policy(default) and default
    except (errors.PolicyError, errors.ToolchainError) as error:
        progress.say(f"Tuning without the {default} policy: {str(error).splitlines()[0]}")
        return ""
