"""A unit is what one trial runs: a module, a link or the whole build."""

from __future__ import annotations

from typing import Protocol, TypeVar

from compiler_opt.compiling.setting import Settings

# What a trial gave: a `CompiledModule` for a module or a link, and a footprint for a build.
Measurement = TypeVar("Measurement", covariant=True)


class Unit(Protocol[Measurement]):
    """Can be run again and again. The same settings give the same measurement."""

    def measure(self, settings: Settings, seconds: float | None = None) -> Measurement:
        """Raises if the trial fails, or takes longer than `seconds`."""
