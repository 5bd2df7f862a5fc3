"""Settings for compiling. docs/settings.md describes each."""

from __future__ import annotations

from compiler_opt.base import settings
from compiler_opt.llvm import process


@settings.group
class Compile:
    """What one compile may use, and how many may fail."""

    deadline_seconds: float = settings.within(300.0, 0.01)
    memory_cap_mb: int = settings.within(8192, 1)
    max_failure_share: float = settings.within(0.25, 0, 1)
    inline: bool = False

    @property
    def limits(self) -> process.Limits:
        return process.Limits(self.deadline_seconds, self.memory_cap_mb << 20)
