"""Notices an edit to what a build reads, after which its runs cannot be compared."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from compiler_opt import errors
from compiler_opt.base import files

_BUILD_FILES = ("*[Mm]akefile", "*.mk", "*.ninja", "CMakeLists.txt", "meson.build", "*.sh")


class SourceWatch:
    """Watches some files, and the build files in some directories.

    Those that changed after the file `started` was made are the build's own outputs. It may write
    them anew each time, with a date in them, so they are left out.
    """

    def __init__(self, paths: Iterable[str], directories: Iterable[str], started: str) -> None:
        patterns = (f"{glob.escape(each)}/{name}" for each in directories for name in _BUILD_FILES)
        paths = {*paths, *(path for pattern in patterns for path in glob.glob(pattern))}
        times, limit = ((path, _changed_at(path)) for path in sorted(paths)), _changed_at(started)
        self._known = {path: (at, files.digest(path)) for path, at in times if 0 < at < limit}

    def check(self) -> None:
        """Raises if any has other content now, or is gone."""
        for path, (time, digest) in self._known.items():
            if (now := _changed_at(path)) != time and not (now and files.digest(path) == digest):
                raise errors.Error(
                    f"{os.path.relpath(path)} changed during this run, so its builds cannot be "
                    "compared. Run it again, in a checkout that nobody is editing."
                )


def _changed_at(path: str) -> int:
    return os.stat(path).st_ctime_ns if os.path.isfile(path) and os.access(path, os.R_OK) else 0
