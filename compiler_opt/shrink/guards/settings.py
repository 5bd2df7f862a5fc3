"""Settings for the guards. docs/settings.md describes each."""

from __future__ import annotations

from compiler_opt.base import settings
from compiler_opt.shrink.screen import screen


@settings.group
class Guards:
    """What a plan may not do to a program."""

    enabled: bool = True
    frame_allowance_bytes: int = settings.within(screen.FRAME_ALLOWANCE_BYTES, 0)
    stack_allowance_bytes: int | None = settings.within(None, 0)
    stack_allowance_share: float = settings.within(0.05, 0)
    turn_allowance_bytes: int = settings.within(0, 0)
    long_turn_allowance_share: float = settings.within(0.25, 0)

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
