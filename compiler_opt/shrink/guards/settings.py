"""Settings for the guards. docs/settings.md describes each."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from compiler_opt.base import settings
from compiler_opt.shrink.guards.stack_budget import StackBudget
from compiler_opt.shrink.screen import kept_names, screen


@settings.group
class Guards:
    """What a plan may not do to a program."""

    enabled: bool = True
    frame_allowance_bytes: int = settings.within(screen.FRAME_ALLOWANCE_BYTES, 0)
    stack_allowance_bytes: int | None = settings.within(None, 0)
    stack_allowance_share: float = settings.within(0.05, 0)
    turn_allowance_bytes: int = settings.within(0, 0)
    long_turn_allowance_share: float = settings.within(0.25, 0)
    max_stack: Sequence[str] = ()
    accept: Sequence[str] = ()

    def with_leeway(self, stored: Mapping[str, Any]) -> Guards:
        """With the `max_stack` and `accept` that a plan remembers, ahead of its own."""
        given: dict[str, Any] = {}
        for name in ("max_stack", "accept"):
            entries = [*stored.get(name, ()), *getattr(self, name)]
            given[name] = tuple(e for at, e in enumerate(entries) if e not in entries[at + 1 :])
        widened = dataclasses.replace(self, **given)
        kept_names.check_patterns(widened.accept, "--accept")
        StackBudget(widened.max_stack)
        return widened

    def changes(self) -> dict[str, object]:
        """Those that are not the defaults, for a plan."""
        return {name: value for name, value in vars(self).items() if value != vars(Guards())[name]}

    def describe(self) -> dict[str, object]:
        """For a result."""
        limits = {name: value for name, value in vars(self).items() if name != "enabled"}
        return {"guards": "on" if self.enabled else "off", **limits}

    def stack_allowance(self, depth: int, is_hosted: bool, *, by_rules: bool = False) -> float:
        """By how many bytes a root's stack may grow."""
        least = self.stack_allowance_bytes
        if least is None:
            # A rule saves some tens of bytes, which is not worth a kilobyte of a thread's stack.
            least = (256 if by_rules else 1024) if is_hosted else 64
        return max(least, self.stack_allowance_share * depth)
