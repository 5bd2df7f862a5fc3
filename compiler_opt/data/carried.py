"""Files that a module needs besides its bitcode: profiles, plugins, and what assembly includes.

They are in a directory of the corpus that is named for its content, so modules share it. A
module's command names the place in it where the compiler must run.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from compiler_opt import errors

FLAG = "-working-directory="
DIRECTORY_PREFIX = "inputs-"
DIRECTORY = re.compile(DIRECTORY_PREFIX + "[0-9a-f]{32}")
_REFERENCE = re.compile(f"{FLAG}({DIRECTORY.pattern})((?:/_)*)")


def find(arguments: Sequence[str], command_path: str) -> tuple[str, str] | None:
    """The directory of a module's files and where in it to run, if the module has any."""
    reference = next(filter(None, map(_REFERENCE.fullmatch, arguments)), None)
    if reference is None:
        return None
    # A module's name may have directories, and nothing else says how many.
    above = os.path.abspath(command_path)
    while above != (above := os.path.dirname(above)):
        if os.path.isdir(directory := os.path.join(above, reference[1])):
            return directory, directory + reference[2]
    raise errors.CorpusError(
        f"{command_path} needs the corpus's directory {reference[1]}, which is missing. "
        "Copy the whole corpus, or extract it again."
    )


def contents(directory: str) -> dict[str, str]:
    """The path of each file, by its name within the directory."""
    paths = (
        os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names
    )
    return {os.path.relpath(path, directory): path for path in sorted(paths)}


def run_in(directory: str, command: Sequence[str]) -> list[str]:
    """The command, run in another directory. More arguments may be appended."""
    # Clang's own flag moves only the front end: not the assembler, profiles or plugins.
    return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', directory, *command]
