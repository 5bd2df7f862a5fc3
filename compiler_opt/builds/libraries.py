"""Finds the static libraries that a build makes, which its user may ship too."""

from __future__ import annotations

import os
import pathlib

from compiler_opt.builds.build_run import BuildRun
from compiler_opt.llvm.objects import archive


def archived(run: BuildRun) -> set[str]:
    """The keys of the compiles whose objects may be in one, whether or not a link took it."""
    directories = {step.directory for step in run.compiles}
    tops = {d for d in directories if not any(d.startswith(f"{other}/") for other in directories)}
    paths = {str(path) for top in tops for path in pathlib.Path(top).rglob("*.a")}
    # A link's record has a copy of each input that the build made, and so none of the system's.
    paths |= {copy for link in run.links for path, copy in link.inputs.items() if copy != path}
    found = filter(archive.is_archive, filter(os.path.isfile, paths))
    names = {os.path.basename(member.name) for path in found for member in archive.members(path)}
    return {step.key for step in run.compiles if os.path.basename(step.output) in names}
