"""Tries a compiler on a tiny module, since vendors number their versions their own way."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from compiler_opt.llvm import channel, process

# Every heuristic inlines a static function's only call.
_MODULE = """
define internal i32 @callee(i32 %x) {
  %y = add i32 %x, 1
  ret i32 %y
}
define i32 @caller(i32 %x) {
  %y = call i32 @callee(i32 %x)
  ret i32 %y
}
"""
_LIMITS = process.Limits(seconds=30)


def probe(driver: Sequence[str]) -> dict[str, Any]:
    """Returns the fields of toolchain.Compiler, all but its path."""
    found: dict[str, Any] = {
        "version": "",
        "release": [],
        "has_channel": False,
        "has_heuristic": False,
        "features": [],
    }
    try:
        banner = process.run([*driver, "--version"], _LIMITS).stdout.decode(errors="replace")
        found["version"] = banner.partition("\n")[0].strip()
        if match := re.search(r"clang version (\d+(?:\.\d+)*)", banner):
            found["release"] = [int(part) for part in match[1].split(".")]
            episode = _compile_module(driver)
            found["has_channel"] = bool(episode.decisions)
            found["has_heuristic"] = any(episode.decisions)
            found["features"] = [spec.to_json() for spec in episode.header.features]
    except process.ToolError:
        pass
    return found


def _compile_module(driver: Sequence[str]) -> channel.Episode:
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        source, base = os.path.join(directory, "probe.ll"), os.path.join(directory, "channel")
        with open(source, "w") as file:
            file.write(_MODULE)
        command = [*driver, "-Oz", "-S", "-emit-llvm", source, "-o", base + ".ll"]
        command += channel.inliner_flags(base)
        return channel.run(command, base, channel.Heuristic(), _LIMITS)
