"""Settings for tuning. docs/settings.md describes each."""

from __future__ import annotations

from compiler_opt.base import settings


@settings.group
class Tune:
    """How the search spends its compiles."""

    flips_per_compile: int = settings.within(1000, 1)
    compiles_per_round: int = settings.within(10, 3)
    ranked: bool = True
    attributes: bool = True
    llvm_options: bool = True
    share_for_extra_flags: float = settings.within(0.35, 0, 1)
    marks: bool = True
    default_policy: str = "builtin"
    build_deadline_seconds: float = settings.within(4 * 3600.0, 1)
