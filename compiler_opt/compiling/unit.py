"""A unit is what one trial runs: a module, a link or the whole build."""

from __future__ import annotations

from typing import Protocol, TypeVar

from compiler_opt.compiling.setting import Settings

# What a trial gave: a `CompiledModule` for a module or a link, and a footprint for a build.
Measurement = TypeVar("Measurement", covariant=True)


class Unit(Protocol[Measurement]):
    """Something to compile many times. The same settings give the same measurement."""

    def measure(self, settings: Settings, seconds: float | None = None) -> Measurement:
        """Runs one trial. Raises if it fails, or takes longer than `seconds`."""
