"""One of the flags in `plans/build_flags.py`, for the whole build."""

from __future__ import annotations

from compiler_opt.compiling import setting


class BuildFlag(setting.Setting):
    """Its name is the catalogue's."""

    kind = "flag"
