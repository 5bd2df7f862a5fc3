"""Runs `tune`: a search in a corpus, whose plan is verified if there is a build to do that with."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

from compiler_opt import errors
from compiler_opt.base import files, progress, results
from compiler_opt.binary import linked
from compiler_opt.builds import build_run, user_build
from compiler_opt.compiling import marks
from compiler_opt.compiling.workers.executors import Executor
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.data import corpus
from compiler_opt.llvm import cc1
from compiler_opt.shrink import publishing, verification
from compiler_opt.shrink.guards.guarded_build import GuardedBuild
from compiler_opt.shrink.plan import index, plan, probe
from compiler_opt.shrink.screen import kept_names
from compiler_opt.shrink.search import migration, plan_parts, rule_search

_NOT_ELF = re.compile("apple|windows|wasm|aix")


def tune(
    workspace: Workspace,
    executor: Executor,
    request: rule_search.Request,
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
        with _naming_the_output(path):
            stack.enter_context(publishing.claim(path))
            output, old = _open(path, found)
            plan_parts.place(output.earlier, found)
        keep = list(dict.fromkeys([*output.earlier.head.keep, *keep]))
        guarding = request.guarding.with_leeway(output.earlier.head.guards)
        request = dataclasses.replace(request, guarding=guarding)
        has_marks = request.tuning.marks and _takes_marks(found)
        if user:
            stack.enter_context(user.claim_tree())
            scratch = stack.enter_context(build_run.scratch_directory())
            stack.enter_context(output.reassuring())
            build = _build_plainly(GuardedBuild(user, scratch, request.guarding, keep))
            has_marks &= build.takes_marks
        about = {"keep": keep, "marks": has_marks, "guards": request.guarding.changes()}
        start = output.start(output.earlier.head._replace(**about))
        search = rule_search.RuleSearch(workspace, request, start, path, old.answers if old else {})
        old_files = old.copy_aside() if old else []
        if user:
            result = _verified(search, executor, output, build, request, scratch)
        else:
            result = _unverified(search, executor, output)
        for name in old_files:
            files.remove(path, name)
        return result


@contextlib.contextmanager
def _naming_the_output(path: str) -> Iterator[None]:
    try:
        yield
    except errors.PlanError as error:
        raise errors.PlanError(
            f"cannot tune into {path}: {str(error).removesuffix('.')}.\n"
            "Nothing was changed. Repair that, or choose another --output_path."
        ) from None


def _open(
    path: str, found: corpus.Corpus
) -> tuple[publishing.Output, migration.Version1Plan | None]:
    try:
        earlier, old = plan.read(path), None
    except index.Version1Error:
        earlier = plan.Plan(index.Index("", []))
        old = migration.Version1Plan(path, plan_parts.paths(found))
        plan_parts.check_kind(found, True, {})
    if earlier.head.flags:
        raise errors.PlanError("it has build flags, which only `shrink` builds with")
    return publishing.Output(path, earlier), old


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


def _unverified(
    search: rule_search.RuleSearch, executor: Executor, output: publishing.Output
) -> results.PlanResult:
    """With no build to wait for, each round's plan is published."""
    for _ in search.run(executor, None):
        if not output.is_changed and search.left_out:
            output.set_aside(
                f"has {search.left_out:,} settings that no longer pay, or are no longer allowed."
            )
        output.publish(search.plan, result := search.result())
    return result


def _verified(
    search: rule_search.RuleSearch,
    executor: Executor,
    output: publishing.Output,
    build: GuardedBuild,
    request: rule_search.Request,
    scratch: str,
) -> results.PlanResult | None:
    user = build.user
    before, plain_data = linked.contents(user.binaries), user.data_size()
    # Only an ELF link can be read. Any other is guarded as it would be with no build.
    for _ in search.run(executor, build.known(None) if build.named else None):
        output.store_draft(search.plan)
    if search.result().interrupted:
        raise KeyboardInterrupt
    # Data is flashed too, so text that only moved there is no saving.
    verifier = verification.Verifier(
        build, output, scratch, lambda: user.size() + max(user.data_size(), plain_data)
    )
    objection = verification.objection_to(output.earlier, search.plan, request.tuning)
    if not (chosen := verifier.choose(search.plan, search, build.shipped, objection)):
        return None
    result = search.result()
    result.measured, result.policy_size, result.exports = True, user.size(), verifier.exports
    result.sections = linked.section_rows(before, linked.contents(user.binaries))
    output.publish(chosen, result)
    return result
