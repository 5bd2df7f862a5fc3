"""Measures a build, finds its best flags, tunes on top of those, and publishes the tested plan."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt import errors, extract, identity, progress, records, results
from compiler_opt.builds import build_run, link_recorder, user_build
from compiler_opt.data import corpus as corpora
from compiler_opt.execution import executors
from compiler_opt.guards import (
    comparison,
    image,
    kept_names,
)
from compiler_opt.guards import settings as guard_settings
from compiler_opt.plans import build_flags, index, placement, plan
from compiler_opt.plans import scope as scopes
from compiler_opt.plans.setting import Setting
from compiler_opt.rl import workspace as workspaces
from compiler_opt.shrinking import build_unit, draft_directory, flag_search, terms, trial_builds
from compiler_opt.shrinking import reach as reaches
from compiler_opt.size import applied, linked
from compiler_opt.tuning import (
    plan_directory,
    program,
    search,
    settings,
    tuner,
    verification,
)

# In builds: extracting and compiling the corpus once, and measuring each step at the end.
_BUILDS_BEFORE_SEARCH, _BUILDS_AFTER_SEARCH = 3, 5
_SPARE_SECONDS = 5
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
    seed: int = 0
    num_workers: int = 1
    tuning: settings.Tune = settings.Tune()
    guarding: guard_settings.Guards = guard_settings.Guards()


class Tools(NamedTuple):
    """Made only once there is a corpus to search."""

    open_corpus: Callable[[str], workspaces.Workspace]
    executor: Callable[[], executors.Executor]


def shrink(request: Request, tools: Tools) -> results.PlanResult | None:
    """Leaves the tree built with the plan. Returns None if the earlier plan was the smaller."""
    kept_names.check_patterns(request.keep, "--keep")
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
        builds.wants_marks = request.tuning.marks
        try:
            return _Shrinker(request, tools, builds, scratch).run()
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
        self._started = time.monotonic()
        self._deadline = self._started + request.seconds
        self._depths: dict[str, list[results.StackDepth]] = {}  # By plan.

    def run(self) -> results.PlanResult | None:
        request, builds = self._request, self._builds
        builds.measure_shipped()
        self._check_project()
        self._plain = linked.contents(builds.binaries)
        earlier = index.read_or_empty(request.output_path).scope
        leave = list(dict.fromkeys([*(earlier.leave if earlier else ()), *request.leave]))
        self._reach = reach = reaches.Reach(builds, leave)
        unit = build_unit.BuildUnit(builds, reach, request.output_path, self._key(leave))
        steps = [_step("as shipped", shipped := builds.footprint())]
        self._shipped = shipped
        progress.say(f"  {shipped.flashed:,} bytes of text and data.")
        climb = build_unit.BuildClimb(unit, shipped, request.allow, bool(request.test_command))
        extras_end = self._started + request.tuning.share_for_extra_flags * request.seconds
        flags = flag_search.FlagSteps(climb, builds, reach, extras_end, self._deadline)
        climb.run([flags])
        best, with_flags = climb.best, climb.measurement.size
        scope = reach.scope(best.repairs, best.accepted)
        steps.append(_step("free flags", with_flags))
        draft = draft_directory.Draft(
            request.output_path, builds.head(best.flags, scope)._replace(keep=builds.keep)
        )
        if outcome := self._tune(draft, best):
            path = draft.path
            steps += self._credits(path, with_flags, builds.footprint())
        else:
            path, outcome = os.path.join(self._scratch, "flags"), results.PlanResult(0, 0)
            plan.Writer(path).write(draft.head, [])
            steps.append(_step("options", with_flags))
        if failure := self._failure(path, "with the plan"):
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
        outcome.stack = self._depths[path]
        self._complete(outcome, steps, flags.rows)
        applied.note_unseen(path, builds.binaries)
        draft_directory.copy(path, request.output_path)
        outcome.write(request.output_path)
        return outcome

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
            [builds.fingerprint(), leave, sorted(request.allow), list(builds.binaries)],
            sorted(
                " ".join(w for w in s.words if "compiler-opt-" not in w)
                for s in builds.shipped.run.compiles
            ),
            [request.build_command, request.test_command, builds.compiler.identity],
            records.plain(builds.footprint()),
        )

    def _seconds_for_search(self) -> float:
        builds = self._builds
        needed = (
            _BUILDS_AFTER_SEARCH * builds.full_seconds + 2 * builds.test_seconds + _SPARE_SECONDS
        )
        return self._deadline - time.monotonic() - needed

    def _tune(
        self, draft: draft_directory.Draft, best: build_unit.BuildSettings
    ) -> results.PlanResult | None:
        """Leaves the tree built with the draft, and tested. None if there could be no search."""
        request, builds = self._request, self._builds
        too_short = "there is no time left to search for rules. Give a longer --time_budget."
        if self._seconds_for_search() < _BUILDS_BEFORE_SEARCH * builds.full_seconds:
            progress.say(f"warning: {too_short}")
            return None
        with_flags = builds.plan_of(best.flags, draft.head.scope)
        built = builds.with_flags(best.flags, with_flags) if best.flags else builds.shipped
        try:
            builds.known(built)
        except image.CannotSeeError as error:
            progress.say(f"warning: no rules are tried, as the guards cannot see: {error}.")
            return None
        told = terms.of(*best)._replace(changes_code=True, without_rules=built)
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            builds.tree = "with a plan that is not finished"
            summary = extract.extract_build(
                request.build_command,
                directory,
                corpora.FlagEdits(),
                binaries=builds.binaries,
                num_workers=request.num_workers,
                environment=builds.environment(with_flags),
            )
            for warning in [
                *summary.warnings,
                *(f"skipped {s.what}: {s.reason}" for s in summary.skipped),
            ]:
                progress.say(f"warning: {warning}")
            workspace = self._tools.open_corpus(directory)
            if workspace.corpus.origin.get("lto") and len(summary.links) < len(builds.binaries):
                progress.say("warning: without its link, no rules can be stored for this build.")
                return None
            seconds = max(self._seconds_for_search(), 1)
            progress.say(f"Searching for rules and options, for up to {seconds:.0f} s.")
            wanted = tuner.Request(
                draft.path,
                search.Budget(None, seconds),
                builds.binaries,
                seed=request.seed,
                keep=request.keep,
                tuning=request.tuning,
                guarding=request.guarding,
                built=verification.Baseline(builds, told),
                left_sources=self._reach.left_sources(),
            )
            try:
                with self._tools.executor() as executor:
                    outcome = tuner.tune(workspace, executor, wanted)
            except program.OutOfTimeError:
                progress.say(f"warning: {too_short}")
                return None
        if outcome.interrupted:
            raise KeyboardInterrupt
        return outcome

    def _failure(self, path: str, what: str) -> str | None:
        """Builds everything with a plan, and says how that fails the guards or the tests."""
        builds, stored = self._builds, index.read(path)
        try:
            built = builds.build(path, what, _FOR_THE_TREE)
        except build_run.BuildError as error:
            return str(error)
        violations = builds.violations(built, terms.stored(stored, builds))
        self._depths[path] = builds.depths(built)
        built.discard()
        return f"{violations[0]}." if violations else builds.user.confirmed_failure(path)

    def _earlier_plan_wins(self, new: str) -> bool:
        """Leaves the tree built with the winner."""
        path, builds = self._request.output_path, self._builds
        if not any(part.settings for part in plan.parts(path)) or not self._may_stay(path):
            return False
        size = builds.footprint().cost(self._shipped)
        if failure := self._failure(path, "with the earlier plan"):
            progress.say(f"  It must go, since {failure}")
        elif builds.footprint().cost(self._shipped) < size:
            return True
        builds.build(new, "with the plan", _FOR_THE_TREE)
        return False

    def _may_stay(self, path: str) -> bool:
        """Whether an earlier plan does only what is allowed now."""
        request, stored = self._request, index.read(path)
        if terms.risk(stored.flags, request.allow, bool(request.test_command)):
            return False
        if stored.scope and (stored.scope.accepted and not request.allow):
            return False
        if not {*request.keep} <= {*stored.keep} or stored.flags and not stored.scope:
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
        self, path: str, with_flags: results.Footprint, with_plan: results.Footprint
    ) -> list[results.Step]:
        """The steps between the flags and the whole plan. Each may need a build."""
        keys = [key for part in plan.parts(path) for key in part.settings]
        wanted: dict[str, Callable[[Setting], object]] = {"options": lambda key: key.llvm_option}
        if any(key.changes for key in keys):
            wanted["attributes"] = lambda key: key.llvm_option or key.changes
        steps, size = [], with_flags
        for name, is_wanted in wanted.items():
            if keys and all(map(is_wanted, keys)):
                size = with_plan
            elif any(map(is_wanted, keys)):
                draft_directory.copy(path, part := os.path.join(self._scratch, name), is_wanted)
                with contextlib.suppress(build_run.BuildError):
                    self._builds.build(part, f"with the plan up to its {name}, to credit them")
                    size = self._builds.footprint()
            steps.append(_step(name, size))
        return steps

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
        outcome.beyond_cmake = self._reach.beyond_cmake()
        outcome.settings.pop("corpus", None)
        outcome.settings |= {
            "compiler": self._builds.compiler.version,
            "binaries": list(request.binaries),
            "tested": bool(request.test_command),
            "time_budget_seconds": request.seconds,
            "allow": list(request.allow),
            **request.guarding.describe(),
        }


def _step(name: str, size: results.Footprint) -> results.Step:
    return results.Step(size.text, size.data, size.stripped, size.padding, name)
