"""Makes a corpus of a run of the user's build that has just ended, which spares another run."""

from __future__ import annotations

import os

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.builds import extract
from compiler_opt.builds.extract import entry_job, findings
from compiler_opt.data import corpus
from compiler_opt.llvm import process
from compiler_opt.shrink import stand_ins
from compiler_opt.shrink.guards.guarded_build import Built, GuardedBuild

_AS_EXPECTED = findings.ADVICE_ON_LEVEL, entry_job.ASSEMBLY  # Of what `extract` warns about.


class NoCorpusError(errors.Error):
    """The run's links cannot be run again, so rules can be neither found nor checked."""


def write(build: GuardedBuild, built: Built, scratch: str, num_workers: int) -> str:
    """The tree must be as `built` left it. Returns the corpus's path."""
    try:
        run, binaries = stand_ins.for_corpus(built, build.named, scratch)
    except (errors.ToolchainError, process.ToolError) as error:
        raise NoCorpusError(str(error).splitlines()[0].rstrip(".")) from None
    path = os.path.join(scratch, "corpus")
    options = extract.Options(path, binaries=binaries, num_workers=num_workers)
    summary = extract.extract_run(run, options)
    skipped = (f"skipped {each.what}: {each.reason}" for each in summary.skipped)
    for warning in (*summary.warnings, *skipped):
        if not warning.endswith(_AS_EXPECTED):
            progress.say(f"warning: {warning}")
    if corpus.load(path).origin.get("lto") and not summary.links:
        raise NoCorpusError("the build's LTO link could not be recorded")
    return path
