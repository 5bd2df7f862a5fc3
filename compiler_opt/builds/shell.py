"""Runs a shell command of the user's: the build, its tests or its benchmark."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

from compiler_opt.llvm import process

_SHOWN_BYTES = 4000


class Outcome(NamedTuple):
    """How a command ended, and the last that it printed."""

    failure: str  # As in "exited with status 1". Empty if it succeeded.
    printed: str


def run(command: str, variables: Mapping[str, str], seconds: float | None) -> Outcome:
    """Adds `variables` to the command's environment, and ends it after `seconds`."""
    # Through a file, since a server that the build starts would hold a pipe open.
    with tempfile.NamedTemporaryFile(prefix="compiler-opt-") as log:
        shell = ["/bin/sh", "-c", 'exec /bin/sh -c "$0" >"$1" 2>&1', command, log.name]
        settings, failure = [f"{name}={value}" for name, value in variables.items()], ""
        try:
            process.run(["env", *settings, *shell], process.Limits(seconds, None))
        except process.ToolError as error:
            failure = error.reason.partition(" ")[2]
        log.seek(max(os.path.getsize(log.name) - _SHOWN_BYTES, 0))
        return Outcome(failure, log.read().decode(errors="replace").rstrip())
