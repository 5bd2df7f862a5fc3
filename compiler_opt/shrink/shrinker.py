"""Measures a build, finds its best flags, tunes on top of those, and publishes the tested plan."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from compiler_opt import errors
from compiler_opt.base import identity, progress, records, results, views
from compiler_opt.binary import image, linked
from compiler_opt.builds import build_run, extract, link_inputs, link_recorder, user_build
from compiler_opt.builds.extract import entry_job, findings
from compiler_opt.compiling import workspace as workspaces
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus as corpora
from compiler_opt.llvm import process
from compiler_opt.shrink import draft_directory, stand_ins
from compiler_opt.shrink.explain import explanation, link_files
from compiler_opt.shrink.flags import budget as budgets
from compiler_opt.shrink.flags import build_unit, flag_search, speed_terms, terms, trial_builds
from compiler_opt.shrink.flags import reach as reaches
from compiler_opt.shrink.flags.consent import Consent
from compiler_opt.shrink.guards import comparison, guarded_build
from compiler_opt.shrink.guards import settings as guard_settings
from compiler_opt.shrink.plan import applied, build_flags, index, placement, plan
from compiler_opt.shrink.plan import scope as scopes
from compiler_opt.shrink.screen import kept_names
from compiler_opt.shrink.search import (
    plan_directory,
    program,
    search,
    settings,
    tuner,
    verification,
)
from compiler_opt.shrink.speed import benchmark

_AS_EXPECTED = findings.ADVICE_ON_LEVEL, entry_job.ASSEMBLY  # Of what `extract` warns about.
_FOR_THE_TREE = {link_recorder.EXACT: "1"}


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
    tuning: settings.Tune = settings.Tune()
    guarding: guard_settings.Guards = guard_settings.Guards()


class Tools(NamedTuple):
    """Made only once there is a corpus to search."""

    open_corpus: Callable[[str], workspaces.Workspace]
    executor: Callable[[], executors.Executor]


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
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, plan_directory.claim(request.output_path))
        plan.parts(request.output_path)  # A damaged plan is refused before any build.
        scratch = stack.enter_context(build_run.scratch_directory())
        earlier = index.read_or_empty(request.output_path)
        kept_names.check_patterns(earlier.keep, "In plan.json, the pattern to keep")
        keep = list(dict.fromkeys([*earlier.keep, *request.keep]))
        builds = trial_builds.TrialBuilds(user, scratch, request.guarding, keep)
        builds.allowed = sorted({*earlier.allowed, *request.allow})
        builds.wants_marks = request.tuning.marks
        try:
            return Shrunk(_Shrinker(request, tools, builds, scratch).run(), builds.is_tested)
        except BaseException:
            tree = f"was last built {builds.tree}, so rebuild it from clean"
            progress.say(
                f"No plan in {request.output_path} was changed, and the same command goes on from "
                f"here. The build tree {tree if builds.tree else 'has had no flag of ours'}."
            )
            raise


class _Shrinker:
    def __init__(
        self, request: Request, tools: Tools, builds: trial_builds.TrialBuilds, scratch: str
    ) -> None:
        self._request, self._tools, self._builds, self._scratch = request, tools, builds, scratch
        self._budget = budgets.Budget(builds, request.seconds, request.tuning.share_for_extra_flags)
        builds.status = self._budget.status
        self._tested: guarded_build.Built | None = None  # The search's last build, if it passed.
        self._built: dict[str, guarded_build.Built] = {}  # The last run with each whole plan.

    def run(self) -> results.PlanResult | None:
        request, builds = self._request, self._builds
        builds.measure_shipped()
        self._check_project()
        self._plain = linked.contents(builds.binaries)
        earlier = index.read_or_empty(request.output_path).scope
        leave = list(dict.fromkeys([*(earlier.leave if earlier else ()), *request.leave]))
        self._reach = reach = reaches.Reach(builds, leave)
        steps, key = [_step("as shipped", shipped := builds.footprint())], self._key(leave)
        self._shipped = shipped
        progress.say(f"  {shipped.flashed:,} bytes of text and data.")
        self._speed = self._speed_terms(earlier)
        self._budget.bytes_to_explain = 2 * shipped.flashed
        self._budget.limit = self._speed.limit if self._speed else None
        unit = build_unit.BuildUnit(builds, reach, request.output_path, key, self._speed)
        self._consent = Consent(frozenset(builds.allowed), builds.is_tested, reach.has_lto)
        climb = build_unit.BuildClimb(unit, shipped, self._consent)
        if warning := self._budget.shortfall(builds=1):
            progress.say(f"warning: {warning}")
        self._budget.step = "flags"
        flags = flag_search.FlagSteps(climb, builds, reach, self._budget)
        climb.run([flags])
        best, with_flags = climb.best, climb.measurement.size
        scope, self._flags_speed = unit.scope(best), unit.speeds.get(best)
        steps.append(_step("free flags", with_flags))
        draft = draft_directory.Draft(
            request.output_path, builds.head(best.flags, scope)._replace(keep=builds.keep)
        )
        outcome = self._tune(draft, unit, best)
        if outcome and (fault := self._speed_fault(draft.path)):
            progress.say(f"With its rules, {fault}\nSo the plan goes without them.")
            self._keep_tested(outcome := None)
        if outcome:
            path, with_plan = draft.path, builds.footprint()
            self._budget.step, self._budget.saved = "last", shipped.flashed - with_plan.flashed
            steps += self._credits(path, with_flags, with_plan, outcome.credit)
        else:
            path, outcome = os.path.join(self._scratch, "flags"), results.PlanResult(0, 0)
            plan.Writer(path).write(draft.head, [])
            steps.append(_step("options", with_flags))
        if failure := self._failure(path, "with the plan", self._tested) or self._speed_fault(path):
            unit.forget()
            raise errors.Error(
                f"with the plan, {failure}\nThat did not happen in its trials. Make "
                "--build_command give the same binary each time."
            )
        if path != draft.path or not draft.has_earlier_rules:
            if self._earlier_plan_wins(path):
                return None
        steps += [_step("rules", builds.footprint())]
        if steps[-1].flashed > steps[0].flashed:
            raise errors.Error(
                "the last build is larger than the first, though each step measured smaller. Make "
                "--build_command give the same binary each time."
            )
        outcome.stack, outcome.hot = builds.depths(self._built[path]), sorted(scope.hot_functions)
        outcome.binaries = [self._explained(self._built[path], output) for output in reach.named]
        if self._speed:
            outcome.speed = self._speed.result(self._speed.judge("the plan"))
        self._complete(outcome, steps, flags.rows)
        applied.note_unseen(path, builds.binaries)
        draft_directory.copy(path, request.output_path)
        outcome.write(request.output_path)
        return outcome

    def _speed_terms(self, earlier: scopes.Scope | None) -> speed_terms.SpeedTerms | None:
        request = self._request
        patterns = list(dict.fromkeys([*(earlier.hot if earlier else ()), *request.hot]))
        kept_names.check_patterns(patterns, "In plan.json, the hot pattern")
        kept = earlier.hot_functions if earlier else set()
        if not (request.benchmark_command or patterns or kept):
            return None
        share = request.max_slowdown / 100
        wanted = speed_terms.Wanted(request.benchmark_command, share, patterns, kept)
        return speed_terms.SpeedTerms(
            wanted, self._builds, self._reach, request.seconds, self._scratch
        )

    def _speed_fault(self, path: str) -> str:
        """Of the tree, which is built with a plan. That may be no less sure than the flags were."""
        if not self._speed:
            return ""
        is_earlier = path == self._request.output_path
        try:
            trial = self._speed.judge("the earlier plan" if is_earlier else "the plan")
        except benchmark.BenchmarkError as error:
            return str(error)
        was_unknown = self._flags_speed is not None and self._flags_speed.verdict == "unknown"
        fault = self._speed.fault(trial, is_cautious=was_unknown and not is_earlier)
        return fault and f"it {fault}."

    def _check_project(self) -> None:
        path = self._request.output_path
        paths = {
            s.output: placement.Paths(s.source, s.output) for s in self._builds.shipped.run.compiles
        }
        try:
            placement.place(paths, [part for part in plan.parts(path) if not part.entry.lto])
        except errors.PlanError as error:
            raise errors.PlanError(
                f"{path} is taken: {error}. Choose another --output_path."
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

    def _tune(
        self,
        draft: draft_directory.Draft,
        unit: build_unit.BuildUnit,
        best: build_unit.BuildSettings,
    ) -> results.PlanResult | None:
        """Leaves the tree built with the draft, and tested. None if there could be no search."""
        request, builds, budget = self._request, self._builds, self._budget
        if too_short := budget.shortfall(builds=0):
            progress.say(f"warning: {too_short}")
            return None
        budget.step, built = "search", unit.whole_build(best)
        try:
            builds.known(built)
        except image.CannotSeeError as error:
            progress.say(f"warning: no rules are tried, as the guards cannot see: {error}.")
            return None
        told = terms.of(best.flags, unit.repairs(best), best.accepted)._replace(
            changes_code=True, without_rules=built
        )
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            builds.tree = "with a plan that is not finished"
            try:
                run, binaries = stand_ins.for_corpus(built, builds.named, self._scratch)
            except (errors.ToolchainError, process.ToolError) as error:
                progress.say(f"warning: no rules are tried, since {str(error).splitlines()[0]}")
                return None
            summary = extract.extract_build(
                request.build_command,
                directory,
                corpora.FlagEdits(),
                binaries=binaries,
                num_workers=request.num_workers,
                done=run,
            )
            skipped = (f"skipped {each.what}: {each.reason}" for each in summary.skipped)
            for warning in (*summary.warnings, *skipped):
                if not warning.endswith(_AS_EXPECTED):
                    progress.say(f"warning: {warning}")
            workspace = self._tools.open_corpus(directory)
            if workspace.corpus.origin.get("lto") and not summary.links:
                progress.say("warning: without its link, no rules can be stored for this build.")
                return None
            seconds = max(budget.for_search(), 1)
            progress.say(
                f"Searching for rules and options, for up to {seconds:.0f} s{budget.status()}"
            )
            wanted = tuner.Request(
                draft.path,
                search.Budget(None, seconds),
                builds.binaries,
                seed=request.seed,
                keep=request.keep,
                tuning=request.tuning,
                guarding=request.guarding,
                built=verification.Baseline(builds, told, _FOR_THE_TREE, self._keep_tested),
                left_sources=self._reach.left_sources(),
            )
            try:
                with self._tools.executor() as executor:
                    outcome = tuner.tune(workspace, executor, wanted)
            except program.OutOfTimeError:
                progress.say(f"warning: {budget.shortfall(builds=0)}")
                return None
        if outcome.interrupted:
            raise KeyboardInterrupt
        return outcome

    def _keep_tested(self, built: guarded_build.Built | None) -> None:
        if self._tested:
            self._tested.discard()
        self._tested = built

    def _failure(
        self, path: str, what: str, tested: guarded_build.Built | None = None
    ) -> str | None:
        """Builds everything with a plan, and says how that fails the guards or the tests.

        `tested` is such a build, if the tree holds one that has passed both.
        """
        builds, stored = self._builds, index.read(path)
        if tested:
            self._built[path] = tested
            return None
        try:
            built = builds.build(path, what, _FOR_THE_TREE)
        except build_run.BuildError as error:
            return str(error)
        violations = builds.violations(built, terms.stored(stored, builds))
        self._built[path] = built
        return f"{violations[0]}." if violations else builds.user.confirmed_failure(path)

    def _earlier_plan_wins(self, new: str) -> bool:
        """Leaves the tree built with the winner."""
        path, builds = self._request.output_path, self._builds
        if not any(part.settings for part in plan.parts(path)) or not self._may_stay(path):
            return False
        size = builds.footprint().cost(self._shipped)
        if failure := self._failure(path, "with the earlier plan") or self._speed_fault(path):
            progress.say(f"  It must go, since {failure}")
        elif builds.footprint().cost(self._shipped) < size:
            return True
        builds.build(new, "with the plan", _FOR_THE_TREE)
        return False

    def _may_stay(self, path: str) -> bool:
        """Whether an earlier plan does only what is allowed now."""
        request, stored = self._request, index.read(path)
        if self._consent.objection(stored.flags):
            return False
        if stored.scope and stored.scope.accepted and not self._consent.allowed:
            return False
        if not {*request.keep} <= {*stored.keep} or stored.flags and not stored.scope:
            return False
        if not {*request.hot} <= {*(stored.scope.hot if stored.scope else ())}:
            return False
        made = reaches.repairs_of(stored.scope, self._builds.shipped.run.compiles)
        return all(
            {choice, choice._replace(what=scopes.ALL)} & made
            for choice in self._reach.choices
            if choice.kind == comparison.WITHOUT
            or stored.scope
            and stored.scope.binary(choice.target)
        )

    def _credits(
        self,
        path: str,
        with_flags: results.Footprint,
        with_plan: results.Footprint,
        credit: Mapping[str, int],
    ) -> list[results.Step]:
        """The steps between the flags and the whole plan. Each may need a build."""
        kinds = {key.kind for part in plan.parts(path) for key in part.settings}
        names = {"option": "options"} | (
            {"attribute": "attributes"} if "attribute" in kinds else {}
        )
        steps, step, so_far = [], _step("", with_flags), set[str]()
        for kind, name in names.items():
            so_far.add(kind)
            if kinds and kinds <= so_far:
                step = _step(name, with_plan)
            elif kind in kinds and self._budget.has_time_for_credit:
                self._keep_tested(None)
                part = os.path.join(self._scratch, name)
                draft_directory.copy(path, part, lambda key: key.kind in so_far)
                with contextlib.suppress(build_run.BuildError):
                    self._builds.build(part, f"with the plan up to its {name}, to credit them")
                    step = _step(name, self._builds.footprint())
            elif kind in kinds:
                share: float = sum(max(credit.get(each, 0), 0) for each in so_far)
                share /= sum(max(each, 0) for each in credit.values()) or 1
                text = with_flags.text - round(share * (with_flags.text - with_plan.text))
                step = results.Step(text, with_flags.data, None, 0, name, estimated=True)
            steps.append(msgspec.structs.replace(step, name=name))
        return steps

    def _explained(self, built: guarded_build.Built, output: str) -> views.Explanation:
        def explain(link: link_inputs.LinkInputs) -> views.Explanation:
            texts = link.map, [*link.script_texts.values()]
            return explanation.explain(
                link.link.file("binary"), lambda image: link_files.of_texts(image, *texts)
            )

        found = explain(built.links[output])
        explanation.subtract(found, explain(self._builds.shipped.links[output]))
        found.binary, found.baseline = os.path.basename(output), "the one that is shipped"
        return found

    def _complete(
        self, outcome: results.PlanResult, steps: list[results.Step], rows: list[results.FlagTrial]
    ) -> None:
        """A search's result is against the best flags. This one is against the shipped build."""
        request, after = self._request, linked.contents(self._builds.binaries)
        outcome.default_size, outcome.policy_size = steps[0].text, steps[-1].text
        outcome.predicted_size = outcome.predicted_size or steps[-1].text
        outcome.steps, outcome.flags = steps, rows
        outcome.choices = reaches.describe_choices(self._reach.choices)
        outcome.sections = linked.section_rows(self._plain, after)
        outcome.shipped_level = self._reach.level
        outcome.beyond_cmake = self._reach.beyond_cmake()
        outcome.settings.pop("corpus", None)
        outcome.settings |= {
            "compiler": self._builds.compiler.version,
            "binaries": list(request.binaries),
            "tested": self._builds.is_tested,
            "time_budget_seconds": request.seconds,
            "allow": list(self._builds.allowed),
            **request.guarding.describe(),
        }


def _step(name: str, size: results.Footprint) -> results.Step:
    return results.Step(size.text, size.data, size.stripped, size.padding, name)
