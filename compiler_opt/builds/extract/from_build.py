"""Loads the modules of a build that has just run, by handing its compiles to `from_database`."""

from __future__ import annotations

import collections
import os

from compiler_opt import errors
from compiler_opt.builds import build_run
from compiler_opt.builds.build_run import Compile
from compiler_opt.builds.extract import compile_database, entry_job, from_database
from compiler_opt.builds.extract.inventory import Candidate, Inventory, Options


def load(run: build_run.BuildRun, options: Options, inventory: Inventory) -> None:
    if not run.compiles:
        raise errors.CorpusError(
            "--build_command succeeded, but clang compiled nothing. If the tree was up to "
            f"date or a cache had every file, {build_run.BUILD_AFRESH} A build with gcc, or "
            "one that clears the environment (Bazel, a container), needs --input. A corpus is "
            "always clang's, though `shrink` takes a build by gcc as it is."
        )
    for path in options.binaries:
        if not os.path.isfile(path):
            raise errors.CorpusError(f"--build_command did not make {path}. Correct --binary.")
    # A source that is compiled alike for several links, each in one command, is one module.
    groups = collections.defaultdict(list)
    for step in run.compiles:
        groups[step._replace(output="") if step.is_temporary else step].append(step)
    from_database.load([_entry(steps[0]) for steps in groups.values()], None, options, inventory)
    by_object = {(steps[0].source, steps[0].output): steps for steps in groups.values()}
    root = os.path.commonpath([step.directory for step in run.compiles])
    inventory.candidates = [
        _as_built(each, by_object.get((each.source or "", each.output or ""), []), root)
        for each in inventory.candidates
    ]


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
