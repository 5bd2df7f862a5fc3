"""Runs `tune`: a search in a corpus, whose plan is verified if there is a build to do that with."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.base import files, progress, results
from compiler_opt.builds import build_run, user_build
from compiler_opt.compiling import marks
from compiler_opt.compiling.workers.executors import Executor
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.data import corpus
from compiler_opt.llvm import cc1
from compiler_opt.shrink import publishing
from compiler_opt.shrink.guards.guarded_build import GuardedBuild
from compiler_opt.shrink.plan import index, plan, probe
from compiler_opt.shrink.screen import kept_names
from compiler_opt.shrink.search import plan_parts
from compiler_opt.shrink.search.migration import Version1Plan
from compiler_opt.shrink.search.rule_search import RuleSearch
from compiler_opt.shrink.search.search import Request
from compiler_opt.shrink.verification import Verifier

_NOT_ELF = re.compile("apple|windows|wasm|aix")


def tune(
    workspace: Workspace,
    executor: Executor,
    request: Request,
    path: str,
    keep: Sequence[str],
    user: user_build.UserBuild | None,
) -> results.PlanResult | None:
    """Writes a plan to `path`, and returns its result. None if the earlier plan was the smaller."""
    probe.require_rules(workspace.compiler)
    kept_names.check_patterns(keep, "--keep")
    if request.snapshot_path:
        workspace.support.require_default()
    found = workspace.corpus
    if not found.links and (found.origin.get("lto") or found.modules[0].has_thinlto):
        progress.say(
            "warning: this build inlines at the link (-flto), which the corpus does not have. "
            "For a plan that applies, extract with --build_command and --binary."
        )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(publishing.claim(path))
            earlier, old = _earlier_plan(path, found)
        except errors.PlanError as error:
            raise errors.PlanError(
                f"cannot tune into {path}: {str(error).removesuffix('.')}.\n"
                "Nothing was changed. Repair that, or choose another --output_path."
            ) from None
        output = publishing.Output(path, earlier)
        keep = list(dict.fromkeys([*earlier.head.keep, *keep]))
        guarding = request.guarding.with_leeway(earlier.head.guards)
        request = dataclasses.replace(request, guarding=guarding)
        has_marks = request.tuning.marks and _takes_marks(found)
        if user:
            stack.enter_context(user.claim_tree())
            scratch = stack.enter_context(build_run.scratch_directory())
            stack.enter_context(output.reassuring())
            build = _build_plainly(GuardedBuild(user, scratch, request.guarding, keep))
            has_marks &= build.takes_marks
        head = earlier.head._replace(keep=keep, marks=has_marks, guards=request.guarding.changes())
        search = RuleSearch(
            workspace, request, output.start(head), path, old.answers if old else {}
        )
        old_files = old.copy_aside() if old else []
        if user:
            data = user.data_size()  # It is flashed too, so text that moves there is no saving.
            verifier = Verifier(
                build, output, scratch, lambda: user.size() + max(user.data_size(), data)
            )
            verifier.search(search, executor, build.shipped)
            if not (chosen := verifier.choose(head, request.tuning)):
                return None
            output.publish(chosen, result := verifier.result())
        else:  # With no build to wait for, each round's plan is published.
            for _ in search.run(executor, None):
                if (count := search.left_out) and not output.is_changed:
                    output.set_aside(f"has {count:,} settings that no longer pay, or are barred.")
                output.publish(search.plan, result := search.result())
        for name in old_files:
            files.remove(path, name)
        return result


def _earlier_plan(path: str, found: corpus.Corpus) -> tuple[plan.Plan, Version1Plan | None]:
    """Raises PlanError unless a search in this corpus can go on from it."""
    try:
        earlier = plan.read(path)
    except index.Version1Error:
        plan_parts.check_kind(found, True, {})
        return plan.Plan(index.Index("", [])), Version1Plan(path, plan_parts.paths(found))
    if earlier.head.flags:
        raise errors.PlanError("it has build flags, which only `shrink` builds with")
    plan_parts.place(earlier, found)
    return earlier, None


def _takes_marks(found: corpus.Corpus) -> bool:
    """Only in ELF is their section not loaded."""
    path = found.modules[0].file_paths[1]
    words = corpus.read_command(path) if os.path.isfile(path) else []
    return marks.OPTION not in words and not _NOT_ELF.search(cc1.value_of(words, "-triple") or "")


def _build_plainly(build: GuardedBuild) -> GuardedBuild:
    """Builds and tests without a plan. A failure here is not ours to mend."""
    try:
        build.start()
    except build_run.BuildError as error:
        raise errors.Error(f"without any plan, {error}") from None
    if failure := build.user.test(None):
        raise errors.Error(f"without any plan, {failure}")
    build.read_shipped()
    return build
