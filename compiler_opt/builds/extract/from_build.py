"""Loads the modules of a build by running it, and hands its compiles to the database's loader."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.builds import build_run, interposer, link_recorder
from compiler_opt.builds.build_run import Compile
from compiler_opt.builds.extract import (
    compile_database,
    entry_job,
    from_database,
    loaders,
    lto_links,
)
from compiler_opt.builds.extract.inventory import Candidate, Inventory


@contextlib.contextmanager
def load(
    command: str,
    binaries: Sequence[str],
    clang_path: str | None,
    num_workers: int,
    environment: Mapping[str, str] | None,
    done: build_run.BuildRun | None,
) -> Iterator[Inventory]:
    """The inventory's links can be recorded during the `with` block.

    `done` is a run of the build that has just ended, and spares another.
    """
    inventory = loaders.new_inventory(clang_path)
    with build_run.scratch_directory() as scratch:
        run = done or _build(command, binaries, scratch, environment or {})
        if not run.compiles:
            raise errors.CorpusError(
                "--build_command succeeded, but clang compiled nothing. If the tree was up to "
                f"date or a cache had every file, {build_run.BUILD_AFRESH} A build with gcc, or "
                "one that clears the environment (Bazel, a container), needs --input."
            )
        for path in binaries:
            if not os.path.isfile(path):
                raise errors.CorpusError(f"--build_command did not make {path}. Correct --binary.")
        # A source that is compiled alike for several links, each in one command, is one module.
        groups = collections.defaultdict(list)
        for step in run.compiles:
            groups[step._replace(output="") if step.is_temporary else step].append(step)
        from_database.load(
            [_entry(steps[0]) for steps in groups.values()],
            scratch,
            clang_path,
            num_workers,
            inventory,
        )
        by_object = {(steps[0].source, steps[0].output): steps for steps in groups.values()}
        root = os.path.commonpath([step.directory for step in run.compiles])
        inventory.candidates = [
            _as_built(
                candidate, by_object.get((candidate.source or "", candidate.output or ""), []), root
            )
            for candidate in inventory.candidates
        ]
        if not clang_path:  # Another clang's objects are not what the link was given.
            inventory.record_links = functools.partial(lto_links.store, run, binaries)
        yield inventory


def _build(
    command: str, binaries: Sequence[str], scratch: str, environment: Mapping[str, str]
) -> build_run.BuildRun:
    progress.say(f"Building: {command}")
    if binaries:
        environment = {**interposer.environment(scratch), link_recorder.EXACT: "1", **environment}
    return build_run.run(command, binaries, scratch, environment, records_links=bool(binaries))


def _entry(step: Compile) -> compile_database.Entry:
    words = (*step.words, "-c", "-o", step.output)
    return compile_database.Entry(step.directory, words, step.source, None)


def _as_built(candidate: Candidate, steps: list[Compile], root: str) -> Candidate:
    candidate = candidate._replace(objects=tuple(step.output for step in steps))
    if not steps or not steps[0].is_temporary:
        return candidate
    # The object had a random name, so the module is named as if it had been kept.
    kept = os.path.join(steps[0].directory, entry_job.default_object(steps[0].source))
    return candidate._replace(name=os.path.relpath(kept, root), output=None)
