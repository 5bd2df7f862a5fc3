"""Runs lld for ELF, and has it say what a link's options and inputs are."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from compiler_opt.llvm import cc1, process, toolchain

# An option and any separate value, in the one spelling that lld gives it. An input stands alone.
Option = tuple[str, ...]

_WRITES = re.compile(
    r"-o|--?(Map|cref|dependency-file|why-extract|why-live|reproduce|save-temps|time-trace[\w-]*"
    r"|print-[\w-]+|trace|trace-symbol|verbose|v|out-implib|opt-remarks-[\w-]+|lto-obj-path"
    r"|thinlto-(cache-\w+|emit-[\w-]+)|plugin-opt=(dwo_dir|stats-file)|error-handling-script)(=.*)?",
    re.S,
)
# Full LTO's own inliner never asks, so one of these follows it. Each saves less than the one
# before, and changes less. The last changes only the functions into which it inlines.
ASKING_PASSES = (
    "default<O2>",
    "inliner-ml-advisor-release,"
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg),globaldce",
    "inliner-ml-advisor-release,globaldce",
)
_LEVEL = re.compile(r"--?(?:lto-|plugin-opt=)O(\d)")
_STRIPS = re.compile(r"--?(strip-all|strip-debug|discard-all|retain-symbols-file)(=.*)?", re.S)


def command(linker: str) -> list[str]:
    """The words that start a linker."""
    name = os.path.basename(linker)
    if re.fullmatch(r"lld(-\d+)?", name):
        return [linker, "-flavor", "gnu"]
    return [linker, "ld.lld"] if re.fullmatch(r"zig|llvm(-\d+)?", name) else [linker]


def release(version: str) -> str:
    """The number in the line that names an lld."""
    return version.partition("LLD ")[2].partition(" ")[0].partition("-")[0]


def version(linker: str) -> str:
    """The line that names an lld, or nothing if this is none that runs."""

    def probe() -> dict[str, str]:
        try:
            banner = process.run([*command(linker), "--version"], process.Limits(30)).stdout
        except process.ToolError:
            return {}
        line = banner.decode(errors="replace").partition(" (compatible")[0].strip()
        return {"version": line} if "LLD" in line else {}

    path = toolchain.which(linker)
    return toolchain.remembered(path, "lld", probe).get("version", "") if path else ""


def own_passes(lto: str, arguments: Iterable[str]) -> str:
    """The pipeline that a "full" or "thin" link runs unless it is given another."""
    level = ["2", *(match[1] for match in map(_LEVEL.fullmatch, arguments) if match)][-1]
    return f"{'thinlto' if lto == 'thin' else 'lto'}<O{level}>"


def channel_flags(
    lto: str, arguments: Iterable[str], *, inlines: bool = True, asking: str = ASKING_PASSES[0]
) -> list[str]:
    """What a link needs, besides a problem's flags, to ask its questions on one channel."""
    if lto == "thin":
        return ["--thinlto-jobs=1"]
    if not inlines:
        return ["--lto-partitions=1"]
    return [f"--lto-newpm-passes={own_passes(lto, arguments)},{asking}"]


def packed_options(response: str) -> list[Option]:
    """Reads the response.txt from --reproduce, where a line is an option and nothing is escaped."""
    options: list[Option] = []
    for line in filter(None, response.split("\n")):
        if line.endswith('"') and " " in line:
            flag, _, value = line[:-1].partition('"')
            options.append((flag[:-1], value) if flag.endswith(" ") else (flag + value,))
        else:
            options.append(tuple(line.split(" ", 1)))
    return options


def without_outputs(options: Iterable[Option]) -> list[Option]:
    """Drops `-o`, what writes or prints anything else, and what strips symbols."""
    return [
        option
        for option in options
        if not (_WRITES.fullmatch(option[0]) or _STRIPS.fullmatch(option[0]))
        and not (option[0] in ("-mllvm", "--mllvm") and cc1.LLVM_WRITES.fullmatch(option[-1]))
        and not cc1.LLVM_WRITES.fullmatch(option[0].partition("-plugin-opt=")[2])
    ]
