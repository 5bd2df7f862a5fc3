"""The flags by which `shrink`, `tune` and `check` are told what the guards may let pass."""

from __future__ import annotations

import dataclasses
from typing import Any

from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.tools import cli


def define(command: cli.Command) -> None:
    """Adds --max_stack and --accept."""
    command.text(
        "max_stack",
        "The stack that each root really has, as BYTES, or that some have, as REGEX=BYTES.",
        repeat=True,
    )
    command.text(
        "accept", "Accept the guards' objections to the functions that match.", repeat=True
    )


def added_to(guards: Guards, flags: Any) -> Guards:
    """Raises for a flag that cannot be read."""
    given = dataclasses.replace(guards, max_stack=flags.max_stack, accept=flags.accept)
    return given.with_leeway(vars(guards))
