"""Runs `shrink`: measures a build, finds its best flags, searches on top, and publishes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, records, results
from compiler_opt.binary import image
from compiler_opt.builds import build_run, user_build
from compiler_opt.compiling.workers.executors import Executor
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.shrink import built_corpus, publishing, savings, verification
from compiler_opt.shrink.flags import (
    build_unit,
    estimates,
    flag_search,
    speed_constraint,
    trial_builds,
)
from compiler_opt.shrink.flags.budget import Budget
from compiler_opt.shrink.flags.build_parts import BuildParts, describe_choices, repairs_of
from compiler_opt.shrink.flags.consent import Consent
from compiler_opt.shrink.gcc_search import step as gcc_step
from compiler_opt.shrink.guards.guarded_build import Built
from compiler_opt.shrink.guards.repair import Fix
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import build_flags, index, placement, plan
from compiler_opt.shrink.plan.scope import ALL
from compiler_opt.shrink.screen import kept_names
from compiler_opt.shrink.search import plan_parts, program, rule_search, search
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.shrink.speed import benchmark, hot_list


@dataclasses.dataclass(frozen=True)
class Request:
    """What `shrink` was asked for. The fields are its flags and settings."""

    build_command: str
    binaries: Sequence[str]
    output_path: str
    seconds: float
    test_command: str | None = None
    keep: Sequence[str] = ()
    allow: Sequence[str] = ()
    leave: Sequence[str] = ()
    benchmark_command: str | None = None
    max_slowdown: float = 0  # In percent.
    hot: Sequence[str] = ()
    seed: int = 0
    num_workers: int = 1
    tuning: Tune = Tune()
    guarding: Guards = Guards()


class Tools(NamedTuple):
    """What the command supplies. `report` makes a page from a result's file, by the page's name."""

    open_corpus: Callable[[str], Workspace]
    executor: Callable[[], Executor]
    report: Callable[[str], Mapping[str, bytes]]


class Shrunk(NamedTuple):
    """What came of `shrink`. There is no `result` if the earlier plan was the smaller."""

    result: results.PlanResult | None
    is_tested: bool


def shrink(request: Request, tools: Tools) -> Shrunk:
    """Leaves the tree built with the plan."""
    kept_names.check_patterns(request.keep, "--keep")
    kept_names.check_patterns(request.hot, "--hot")
    if unknown := set(request.allow) - build_flags.CATALOGUE.keys():
        names = ", ".join(build_flags.CATALOGUE)
        raise errors.Error(f"--allow {min(unknown)} names no flag. Choose from: {names}.")
    binaries = list(dict.fromkeys(map(os.path.abspath, request.binaries)))
    user = user_build.UserBuild(
        request.build_command, request.test_command, binaries, request.tuning.build_deadline_seconds
    )
    with (
        publishing.claim(request.output_path),
        user.claim_tree(),
        build_run.scratch_directory() as scratch,
    ):
        output = publishing.Output(request.output_path, plan.read(request.output_path))
        earlier = output.earlier.head
        keep = list(dict.fromkeys([*earlier.keep, *request.keep]))
        request = dataclasses.replace(
            request, guarding=request.guarding.with_leeway(earlier.guards)
        )
        builds = trial_builds.TrialBuilds(user, scratch, request.guarding, keep)
        builds.allowed = sorted({*earlier.allowed, *request.allow})
        builds.wants_marks = request.tuning.marks
        try:
            with output.reassuring():
                result = _Shrinker(request, tools, builds, output, scratch).run()
        except BaseException:
            tree = f"was last built {builds.tree}, so rebuild it from clean"
            progress.say(f"The build tree {tree if builds.tree else 'has had no flag of ours'}.")
            raise
        return Shrunk(result, builds.is_tested)


class _Shrinker:
    """Making one builds and measures the project as it is shipped."""

    def __init__(
        self,
        request: Request,
        tools: Tools,
        builds: trial_builds.TrialBuilds,
        output: publishing.Output,
        scratch: str,
    ) -> None:
        self._request, self._tools, self._builds = request, tools, builds
        self._output, self._scratch, earlier = output, scratch, output.earlier.head.scope
        self._budget = Budget(builds, request.seconds, request.tuning.share_for_extra_flags)
        builds.status = self._budget.status
        builds.measure_shipped()
        self._check_project()
        self._shipped = shipped = builds.footprint()
        self._verifier = verification.Verifier(
            builds, output, scratch, lambda: builds.footprint().cost(shipped), self._slowness
        )
        self._verifier.is_late = self._budget.is_late
        progress.say(f"  {self._shipped.flashed:,} bytes of text and data.")
        leave = list(dict.fromkeys([*(earlier.leave if earlier else ()), *request.leave]))
        self._reach, self._build_key = BuildParts(builds, leave), self._key(leave)
        self._consent = Consent(frozenset(builds.allowed), builds.is_tested, self._reach.has_lto)
        self._speed = self._speed_constraint()
        self._budget.bytes_to_explain = 2 * self._shipped.flashed
        self._budget.limit = self._speed.limit if self._speed else None
        self._unit = build_unit.BuildUnit(
            builds, self._reach, output.path, self._build_key, self._speed
        )

    def run(self) -> results.PlanResult | None:
        builds, budget, output, shipped = self._builds, self._budget, self._output, self._shipped
        verifier = self._verifier
        if warning := budget.shortfall(builds=1):
            progress.say(f"warning: {warning}")
        budget.step = "flags"
        climb = build_unit.BuildClimb(self._unit, shipped, self._consent)
        climb.run([flags := flag_search.FlagSteps(climb, builds, self._reach, budget)])
        with_flags, for_gcc = climb.measurement.size, self._search_gcc(climb)
        self._best, scope = climb.best, self._unit.scope(climb.best)
        start = output.start(builds.head(climb.best.flags, scope)._replace(keep=builds.keep))
        try:
            with contextlib.ExitStack() as workers:
                if self._reach.has_clang and (reason := self._search(start, workers)):
                    progress.say(f"warning: {reason}")
                chosen = verifier.choose(start.head, self._request.tuning, self._objection())
            if not chosen:
                self._require_fit(verifier.built)
                return None
            result = verifier.result()
            budget.step, budget.saved = "last", shipped.flashed - builds.footprint().flashed
            ends = shipped, climb.measurement.size
            result.steps = savings.steps(builds, verifier, budget, chosen, result.credit, *ends)
            result.steps[1] = savings.step("free flags", with_flags)
            if for_gcc:
                for_gcc.add_to(result)
        except user_build.ControlError:
            self._unit.forget()
            raise
        if result.steps[-1].flashed > shipped.flashed:
            raise errors.Error(
                "the last build is larger than the first, though each step measured smaller. Make "
                "--build_command give the same binary each time."
            )
        if builds.shipped.overflow and not verifier.built.overflow:
            builds.test_once_it_fits()
        result.flags, result.hot = flags.rows, sorted(scope.hot_functions)
        self._complete(result, verifier.built)
        files.write_atomically(path := f"{self._scratch}/{results.PLAN_RESULT}", result.to_json())
        output.publish(chosen, result, self._tools.report(path))
        self._require_fit(verifier.built)
        return result

    def _require_fit(self, built: Built) -> None:
        if too_large := built.overflow:
            for output in (name for name, each in built.links.items() if each.link.overflow):
                pathlib.Path(output).unlink(missing_ok=True)  # So that no one flashes it.
            raise errors.Error(
                f"with the plan in {self._output.path}, {too_large}.\nIts report shows where the "
                "bytes go, and what --allow would save. Running again searches on from here."
            )

    def _speed_constraint(self) -> speed_constraint.SpeedConstraint | None:
        request, earlier = self._request, self._output.earlier.head.scope
        patterns = list(dict.fromkeys([*(earlier.hot if earlier else ()), *request.hot]))
        kept = earlier.hot_functions if earlier else set()
        if not (request.benchmark_command or patterns or kept):
            return None
        if request.benchmark_command and self._builds.shipped.overflow:
            raise errors.Error(
                "--benchmark_command cannot run a binary that does not fit. Leave it out, and name "
                "the hot functions with --hot."
            )
        share = request.max_slowdown / 100
        wanted = speed_constraint.SpeedOptions(request.benchmark_command, share, patterns, kept)
        return speed_constraint.SpeedConstraint(
            wanted, self._builds, self._reach, request.seconds, self._scratch
        )

    def _slowness(self, name: str) -> str:
        """How the tree's binaries are too slow. A plan may be no less sure than its flags were."""
        if not self._speed:
            return ""
        try:
            trial = self._speed.judge(name)
        except benchmark.BenchmarkError as error:
            return str(error)
        of_flags = self._unit.speeds.get(self._best) if name == "the plan" else None
        fault = self._speed.fault(
            trial, is_cautious=bool(of_flags and of_flags.verdict == "unknown")
        )
        return fault and f"it {fault}."

    def _check_project(self) -> None:
        compiles, output = self._builds.shipped.run.compiles, self._output
        paths = {step.output: placement.Paths(step.source, step.output) for step in compiles}
        try:
            placement.place(paths, [part for part in output.earlier.parts if not part.entry.lto])
        except errors.PlanError as error:
            raise errors.PlanError(
                f"{output.path} is taken: {error}. Choose another --output_path."
            ) from None

    def _key(self, leave: list[str]) -> str:
        builds, request = self._builds, self._request
        return identity.fingerprint(
            [builds.fingerprint(), leave, builds.allowed, list(builds.binaries)],
            sorted(
                " ".join(w for w in s.words if "compiler-opt-" not in w)
                for s in builds.shipped.run.compiles
            ),
            [request.build_command, request.test_command, builds.compiler.identity],
            records.plain(builds.footprint()),
        )

    @property
    def _for_earlier_plan(self) -> float:
        """It takes one more build, to be weighed against the new one."""
        return self._builds.full_seconds * bool(self._output.earlier.effect)

    def _search_gcc(self, climb: build_unit.BuildClimb) -> gcc_step.GccStep | None:
        """Adds gcc's options to the best flags, if it compiles anything."""
        request, reach, budget, output = self._request, self._reach, self._budget, self._output
        if not request.tuning.llvm_options or not any(s.gcc for s in reach.compiles.values()):
            return None
        budget.step, earlier = "search", output.earlier.head.scope
        wanted = gcc_step.SpeedOptions(request.num_workers, output.path, earlier, self._build_key)
        try:
            step = gcc_step.GccStep(climb, self._builds, reach, budget, wanted, self._scratch)
        except image.CannotSeeError as error:
            progress.say(f"warning: no options of gcc's are tried, since {error}.")
            return None
        seconds = budget.for_gcc(is_last=not reach.has_clang) - self._for_earlier_plan
        climb.take(step.proposals(seconds))
        return step

    def _search(self, start: plan.Plan, workers: contextlib.ExitStack) -> str:
        """Searches on top of the best flags, or returns why it cannot."""
        request, builds, budget = self._request, self._builds, self._budget
        if too_short := budget.shortfall(builds=0):
            return too_short
        budget.step, built = "search", self._unit.whole_build(self._best)
        try:
            builds.known(built)
            path = built_corpus.write(builds, built, self._scratch, request.num_workers)
        except (image.CannotSeeError, built_corpus.NoCorpusError) as error:
            return f"no rules are tried, since {error}."
        workspace = self._tools.open_corpus(path)
        try:
            plan_parts.place(start, workspace.corpus)
        except errors.PlanError:  # The build has changed its binaries, or its way of linking.
            start = plan.Plan(start.head)
        seconds = max(budget.for_search() - self._for_earlier_plan, 1)
        progress.say(f"Searching for rules and options, for up to {seconds:.0f} s{budget.status()}")
        # The flags may have left one of several images out of LTO.
        with_lto = {index.binary_name(link.binary) for link in workspace.corpus.links}
        binaries = [b for b in builds.binaries if not with_lto or index.binary_name(b) in with_lto]
        wanted = search.Request(
            binaries, seconds, None, request.seed, request.tuning, request.guarding
        )
        wanted = dataclasses.replace(wanted, left_sources=self._reach.left_sources())
        found = rule_search.RuleSearch(workspace, wanted, start, self._output.draft_path)
        try:
            executor = workers.enter_context(self._tools.executor())
            can_judge = request.guarding.enabled and budget.can_judge_search(seconds)
            self._verifier.search(found, executor, built, seconds if can_judge else math.inf)
        except program.OutOfTimeError:
            return budget.shortfall(builds=0) or "there was no time left to search for rules."
        return ""

    def _objection(self) -> str:
        """Why the earlier plan's flags do what is not allowed now. Empty if they do not."""
        earlier, reach = self._output.earlier, self._reach
        flags, scope = earlier.head.flags, earlier.head.scope
        if barred := [name for name in flags if self._consent.objection([name])]:
            return f"it needs --allow {barred[-1]}. {self._consent.objection(barred)}"
        if scope.accepted and not self._consent.allowed if scope else flags:
            return "the guards did not have the last word on its flags."
        compiles = self._builds.shipped.run.compiles
        new_patterns = {*self._request.hot} - {*(scope.hot if scope else ())}
        if new_patterns or hot_list.stale(scope, compiles):
            return "its hot list is not that of today's code."
        made = repairs_of(scope, compiles)
        for choice, reason in reach.choices_against(flags).items():
            applies = choice.kind is Fix.WITHOUT or scope and scope.binary(choice.target)
            if applies and not {choice, choice._replace(what=ALL)} & made:
                return f"it gives flags to {os.path.basename(choice.target)}, though {reason}."
        return ""

    def _complete(self, result: results.PlanResult, built: Built) -> None:
        """A search's result is against the best flags. This one is against the shipped build."""
        request, builds, reach = self._request, self._builds, self._reach
        result.default_size, result.policy_size = result.steps[0].text, result.steps[-1].text
        result.predicted_size = result.predicted_size or result.policy_size
        result.stack = builds.depths(built)
        result.binaries = [savings.explained(builds.shipped, built, name) for name in reach.named]
        result.speed = self._speed.result(self._speed.judge("the plan")) if self._speed else None
        result.choices = describe_choices(reach.choices_against(self._best.flags))
        result.shipped_level = reach.level
        result.flags = [estimates.priced(row, built, reach) for row in result.flags]
        result.notes = [
            *filter(
                None, (savings.flashed_span(builds.shipped, built, name) for name in reach.named)
            )
        ]
        if builds.shipped.overflow and not built.overflow:
            result.notes.append(f"As shipped, {builds.shipped.overflow}. With the plan it fits.")
        result.beyond_cmake = reach.beyond_cmake()
        result.settings.pop("corpus", None)
        result.settings |= {
            "compiler": builds.compiler.version,
            "binaries": list(request.binaries),
            "tested": builds.is_tested,
            "time_budget_seconds": request.seconds,
            "allow": list(builds.allowed),
            **request.guarding.describe(),
        }
