"""Measures a build, finds its best flags, tunes on top of those, and publishes the tested plan."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt import errors, files, identity, progress, results
from compiler_opt.data import corpus as corpora
from compiler_opt.data import extract
from compiler_opt.data.extract import build_run, program_image
from compiler_opt.execution import executors
from compiler_opt.llvm import options
from compiler_opt.plans import build_flags, index, placement, plan
from compiler_opt.rl import workspace as workspaces
from compiler_opt.shrinking import builds as user_builds
from compiler_opt.shrinking import flag_search, register_trial, workshop
from compiler_opt.size import linked, witnesses
from compiler_opt.tuning import (
    guards,
    plan_directory,
    program,
    result,
    search,
    settings,
    tuner,
    user_build,
)

# In builds: extracting and compiling the corpus once, and measuring each step at the end.
_BUILDS_BEFORE_SEARCH, _BUILDS_AFTER_SEARCH = 3, 3.5 + register_trial.BUILDS
_SPARE_SECONDS = 5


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
    seed: int = 0
    num_workers: int = 1
    tuning: settings.Tune = settings.Tune()
    guarding: settings.Guards = settings.Guards()


class Tools(NamedTuple):
    """Made only once there is a corpus to search."""

    open_corpus: Callable[[str], workspaces.Workspace]
    executor: Callable[[], executors.Executor]


def shrink(request: Request, tools: Tools) -> results.PlanResult | None:
    """Leaves the tree built with the plan. Returns None if the earlier plan was the smaller."""
    guards.check_patterns(request.keep, "--keep")
    if unknown := set(request.allow) - build_flags.CATALOGUE.keys():
        names = ", ".join(build_flags.CATALOGUE)
        raise errors.Error(f"--allow {min(unknown)} names no flag. Choose from: {names}.")
    binaries = list(dict.fromkeys(map(os.path.abspath, request.binaries)))
    user = user_build.UserBuild(
        request.build_command, request.test_command, binaries, request.tuning.build_deadline_seconds
    )
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, plan_directory.claim(request.output_path))
        if plan_directory.index_of(request.output_path).version == 1:
            raise errors.PlanError(
                f"{request.output_path} holds a version 1 plan. Carry it forward with `tune` "
                "first, or choose another --output_path."
            )
        workshop.parts(request.output_path)  # A damaged plan is refused before any build.
        scratch = stack.enter_context(build_run.scratch_directory())
        builds = user_builds.Builds(user, scratch)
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
        self, request: Request, tools: Tools, builds: user_builds.Builds, scratch: str
    ) -> None:
        self._request, self._tools, self._builds, self._scratch = request, tools, builds, scratch
        self._started = time.monotonic()
        self._deadline = self._started + request.seconds
        self._plain: list[linked.Contents] = []  # Of builds that lack some of the plan.

    def run(self) -> results.PlanResult | None:
        request, builds = self._request, self._builds
        builds.start()
        self._check_project()
        self._plain.append(linked.contents(builds.binaries))
        memory = workshop.Trials(request.output_path, self._key())
        flags = flag_search.FlagSearch(builds, memory, request.allow, self._started, self._deadline)
        steps = [_step("as shipped", flags.footprint)]
        progress.say(f"  {linked.flashed(flags.footprint):,} bytes of text and data.")
        flags.run()
        draft = workshop.Draft(request.output_path, flags.best, request.keep)
        if outcome := self._tune(draft, flags.best):
            path = draft.path
        else:
            path, outcome = os.path.join(self._scratch, "flags"), result.without_search()
            version = builds.compiler.version
            plan.Writer(path).write(version, [], draft.keep, draft.dropped, flags.best)
            self._build_and_test(path, "with the plan")
        if path != draft.path or not draft.has_earlier_rules:
            if self._earlier_plan_wins(path):
                return None
        tested, tree = builds.footprint(), builds.tree
        steps += [_step("free flags", flags.footprint)]
        steps += [_step("options", self._with_options(path, flags.footprint, tested))]
        steps += [_step("rules", tested)]
        outcome["registers"] = self._try_registers(path, tested)
        if builds.tree != tree:
            builds.with_plan(path, "with the plan")
        if linked.flashed(steps[-1]) > linked.flashed(steps[0]):
            raise errors.Error(
                "the last build is larger than the first, though each step measured smaller. Make "
                "--build_command give the same binary each time."
            )
        self._complete(outcome, steps, flags.rows)
        workshop.copy(path, request.output_path)
        files.write_json(os.path.join(request.output_path, results.PLAN_RESULT), outcome)
        return outcome

    def _check_project(self) -> None:
        path = self._request.output_path
        paths = {
            s.output: placement.Paths(s.source, s.output) for s in self._builds.shipped.compiles
        }
        try:
            placement.place(paths, [part for part in workshop.parts(path) if not part.entry.lto])
        except errors.PlanError as error:
            raise errors.PlanError(
                f"{path} is taken: {error}. Choose another --output_path."
            ) from None

    def _key(self) -> str:
        builds, request = self._builds, self._request
        return identity.fingerprint(
            [program_image.read(path).digest for path in builds.binaries],
            sorted(
                " ".join(w for w in s.words if "compiler-opt-" not in w)
                for s in builds.shipped.compiles
            ),
            [request.build_command, request.test_command, builds.compiler.identity],
            builds.footprint(),
        )

    def _seconds_for_search(self) -> float:
        builds = self._builds
        needed = (
            _BUILDS_AFTER_SEARCH * builds.build_seconds + 2 * builds.test_seconds + _SPARE_SECONDS
        )
        return self._deadline - time.monotonic() - needed

    def _tune(self, draft: workshop.Draft, flags: Sequence[str]) -> results.PlanResult | None:
        """Leaves the tree built with the draft, and tested. None if there could be no search."""
        request, builds = self._request, self._builds
        too_short = "there is no time left to search for rules. Give a longer --time_budget."
        if self._seconds_for_search() < _BUILDS_BEFORE_SEARCH * builds.build_seconds:
            progress.say(f"warning: {too_short}")
            return None
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            builds.tree = "with a plan that is not finished"
            summary = extract.extract_build(
                request.build_command,
                directory,
                corpora.FlagEdits(),
                binaries=builds.binaries,
                num_workers=request.num_workers,
                environment=builds.environment(builds.plan_of(flags)),
            )
            for warning in [
                *summary.warnings,
                *(f"skipped {s.what}: {s.reason}" for s in summary.skipped),
            ]:
                progress.say(f"warning: {warning}")
            self._plain.append(linked.contents(builds.binaries))
            workspace = self._tools.open_corpus(directory)
            if workspace.corpus.origin.get("lto") and len(summary.links) < len(builds.binaries):
                progress.say("warning: without its link, no rules can be found for this build.")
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
                built=builds.user,
            )
            try:
                with self._tools.executor() as executor:
                    outcome = tuner.tune(workspace, executor, wanted)
            except program.OutOfTimeError:
                progress.say(f"warning: {too_short}")
                return None
        if outcome["interrupted"]:
            raise KeyboardInterrupt
        return outcome

    def _build_and_test(self, path: str, what: str) -> None:
        self._builds.with_plan(path, what)
        if failure := self._builds.user.confirmed_failure(path):
            raise user_builds.BuildError(f"{what}, {failure}")

    def _earlier_plan_wins(self, new: str) -> bool:
        """Leaves the tree built with the winner."""
        path, builds = self._request.output_path, self._builds
        risky = {n for n in plan_directory.index_of(path).flags if build_flags.CATALOGUE[n].risk}
        if not any(part.rules for part in workshop.parts(path)) or risky - {*self._request.allow}:
            return False
        if not set(self._request.keep) <= set(index.read(path).keep):
            return False
        size = linked.flashed(builds.footprint())
        with contextlib.suppress(user_builds.BuildError):
            self._build_and_test(path, "with the earlier plan")
            if linked.flashed(builds.footprint()) < size:
                return True
        builds.with_plan(new, "with the plan")
        return False

    def _with_options(
        self, path: str, with_flags: results.Footprint, with_plan: results.Footprint
    ) -> results.Footprint:
        """Under a plan's options alone, which may need a build."""
        keys = {key for part in workshop.parts(path) for key in part.rules}
        if not any(map(options.is_option, keys)):
            return with_flags
        if all(map(options.is_option, keys)):
            return with_plan
        workshop.copy(path, part := os.path.join(self._scratch, "options"), options.is_option)
        try:
            self._builds.with_plan(part, "with the options alone, to credit them")
        except user_builds.BuildError:
            return with_flags
        return self._builds.footprint()

    def _try_registers(self, path: str, with_plan: results.Footprint) -> results.PolicyTrial:
        seconds = register_trial.BUILDS * self._builds.build_seconds
        if time.monotonic() + seconds > self._deadline:
            return register_trial.failed("there was no time left to try it")
        return register_trial.run(self._builds, path, linked.flashed(with_plan))

    def _complete(
        self, outcome: results.PlanResult, steps: list[results.Step], rows: list[results.FlagTrial]
    ) -> None:
        """A search's result is against the best flags. This one is against the shipped build."""
        request, after = self._request, linked.contents(self._builds.binaries)
        outcome["default_size"], outcome["policy_size"] = steps[0]["text"], steps[-1]["text"]
        outcome["predicted_size"] = outcome["predicted_size"] or steps[-1]["text"]
        outcome["steps"], outcome["flags"] = steps, rows
        outcome["sections"] = linked.section_rows(self._plain[0], after)
        outcome["witnesses"] = witnesses.choose(
            after.symbols, *(plain.symbols for plain in self._plain)
        ) or witnesses.choose(after.symbols, self._plain[0].symbols)
        outcome["settings"].pop("corpus", None)
        outcome["settings"] |= {
            "compiler": self._builds.compiler.version,
            "binaries": list(request.binaries),
            "build_command": request.build_command,
            "test_command": request.test_command,
            "time_budget_seconds": request.seconds,
            "allow": list(request.allow),
        }


def _step(name: str, footprint: results.Footprint) -> results.Step:
    text, data, stripped = footprint["text"], footprint["data"], footprint["stripped"]
    return {"name": name, "text": text, "data": data, "stripped": stripped}
