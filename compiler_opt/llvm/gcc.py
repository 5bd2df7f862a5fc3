"""Recognises gcc, and the objects that it makes for LTO. The launcher imports this."""

from __future__ import annotations

import os
import re

from compiler_opt.llvm import toolchain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OLDEST = 12
LTO_SECTION = b"\0.gnu.lto_.symtab"  # Among the names of an object that is for LTO.
LTO_PLUGIN, LTO_OUTPUT = "liblto_plugin.so", ".ltrans.o"
_NAME = re.compile(r"(.*-)?(gcc|g\+\+|cc|c\+\+)(-[\d.]+)?")


def has_its_name(path: str) -> bool:
    """Clang may be installed under such a name too."""
    return bool(_NAME.fullmatch(os.path.basename(path)))


def release(name: str) -> str:
    """Such as "12.2.0". Empty for any other program."""
    path = toolchain.which(name)
    if not path or toolchain.inspect(path).release:
        return ""
    return str(toolchain.remembered(path, "gcc", lambda: _release(path)).get("release", ""))


def _release(path: str) -> dict[str, Any]:
    from compiler_opt.llvm import process  # The launcher seldom gets here.

    try:
        printed = process.run([path, "-dumpfullversion"], process.Limits(30)).stdout
    except process.ToolError:
        return {}
    number = re.fullmatch(rb"(\d+(?:\.\d+)+)\s*", printed)
    return {"release": number[1].decode() if number else ""}
