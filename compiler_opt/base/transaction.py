"""Replaces several files of a directory in one step, even on a full disk or if we are killed.

Each is first written beside its place, under a hidden name. A journal that lists them is the point
of no return. Only renames follow it, and whoever reads the directory next does any that are left.
"""

from __future__ import annotations

import contextlib
import os

from compiler_opt.base import files

TYPE_CHECKING = False  # The launcher imports this module.
if TYPE_CHECKING:
    from collections.abc import Mapping

_JOURNAL = ".publishing"  # A random token and then the names, a line each. plan.cmake reads it too.


def commit(directory: str, contents: Mapping[str, bytes]) -> None:
    """Writes files by name. One that has its content already keeps its time."""
    finish(directory)
    token, journal, staged = os.urandom(8).hex(), os.path.join(directory, _JOURNAL), {}
    try:
        for name, content in contents.items():
            if files.is_stream(path := os.path.join(directory, name)):
                files.write_atomically(path, content)
            elif not os.path.exists(path) or files.read_bytes(path) != content:
                staged[name] = _staged(os.path.realpath(path), token)
                files.write_atomically(staged[name], content, durable=True)
        files.write_atomically(journal, os.fsencode("\n".join([token, *staged])), durable=True)
    finally:
        finish(directory)
        for path in filter(os.path.exists, [*staged.values(), journal]):
            os.unlink(path)


def finish(directory: str) -> None:
    """Puts in place the files of a commit that was cut short. Several readers may do so at once."""
    try:
        token, *names = os.fsdecode(files.read_bytes(f"{directory}/{_JOURNAL}")).splitlines()
    except (OSError, ValueError):
        return
    for name in filter(files.is_inside, names) if token.isalnum() else ():
        path = os.path.realpath(os.path.join(directory, name))
        with contextlib.suppress(FileNotFoundError):
            os.replace(_staged(path, token), path)


def _staged(path: str, token: str) -> str:
    return os.path.join(os.path.dirname(path), f".tmp-{token}-{os.path.basename(path)}")
