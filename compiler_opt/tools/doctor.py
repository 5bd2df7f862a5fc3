"""Shows which compilers and tools were found, and what each can do.

$ compiler-opt doctor
* /usr/bin/clang-22: Debian clang version 22.1.8
    everything works (39 features)
"""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any

from compiler_opt import errors
from compiler_opt.llvm import toolchain
from compiler_opt.problems import catalogue, support
from compiler_opt.rl import size_check
from compiler_opt.shrink.plan import probe
from compiler_opt.tools import cli, config

COMMAND = cli.Command("doctor", __doc__)
COMMAND.gin()


def _abilities(compiler: toolchain.Compiler) -> str:
    supported = support.of(compiler)
    if supported.has_default:
        return f"everything works ({len(supported.features)} features)"
    abilities = ["extract"]
    with contextlib.suppress(errors.ToolchainError):
        probe.require_rules(compiler)
        abilities += ["tune", "apply plans"]
    if supported.has_channel:
        abilities.append(
            "run policies that do not need its own decisions, which it does not report"
        )
    return f"can {', '.join(abilities)}; it cannot collect the heuristic's traces"


def main(flags: Any) -> None:
    chosen = support.find_compiler(config.macro("clang_path"))
    paths = [chosen.path, *toolchain.installed("clang"), toolchain.bundled_clang()]
    for compiler in map(toolchain.inspect, dict.fromkeys(filter(None, paths))):
        mark = "*" if compiler.path == chosen.path else " "
        print(f"{mark} {compiler.path}: {compiler.version or 'does not run'}")
        print(f"    {_abilities(compiler)}")
        asked = [p.name for p in catalogue.problems() if support.of(compiler, p).has_channel]
        print(f"    policies can decide: {', '.join(asked) or 'nothing'}")
    print("* is used unless a corpus was extracted with another.")
    named = config.macro("llvm_size_path")
    checker = size_check.find_tool(chosen.path)
    check = f"checked by {checker}" if checker else "unchecked, since * has no llvm-size"
    print(
        "sizes:",
        toolchain.locate(named, "llvm_size_path") if named else f"read in process, {check}",
    )
    has_dask = importlib.util.find_spec("distributed") is not None
    print(
        "Dask:", "installed" if has_dask else 'not installed; for clusters: pip install ".[dask]"'
    )
    support.of(chosen).require_channel()


if __name__ == "__main__":
    COMMAND.run(main)
