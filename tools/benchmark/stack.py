"""How the time to read a stack grows with a recursion's size."""

from __future__ import annotations

import functools
from typing import Any

from tools.benchmark import bench, projects

_FUNCTIONS, _RUNS = 5000, 3


def _assembly(*, has_cycle: bool) -> str:
    lines = [".text", ".globl f0"]
    for at in range(_FUNCTIONS):
        callees = (at + 1, 7 * at + 3) if has_cycle else (at + 1, at + 1 + (7 * at + 3) % 50)
        last = _FUNCTIONS - 1
        names = (f"f{n % _FUNCTIONS if has_cycle else min(n, last)}" for n in callees)
        calls = [f"call {name}" for name in names if has_cycle or at < last]
        lines += [f".type f{at},@function", f"f{at}: push %rbx", *calls, "pop %rbx", "ret"]
        lines.append(f".size f{at},.-f{at}")
    return "\n".join([*lines, ""])


def cluster(on: bench.Bench) -> dict[str, Any]:
    """The seconds that `explain` takes for 5,000 functions of two calls each, if they all lead to
    each other and if there is no cycle. Each is the least of three runs."""
    (directory := on.scratch("cluster")).mkdir()
    seconds = {}
    for name in ("cycle", "none"):
        (directory / f"{name}.s").write_text(_assembly(has_cycle=name == "cycle"))
        link = ["--target=x86_64-linux-gnu", "-nostdlib", "-static", "-fuse-ld=lld", "-Wl,-e,f0"]
        projects.run([f"clang-{projects.RELEASE}", *link, f"{name}.s", "-o", name], directory)
        explain = projects.tool("explain", f"--binary={directory / name}")
        run = functools.partial(projects.run, explain)
        seconds[name] = min(bench.timed(run) for _ in range(_RUNS))
    return {
        "seconds with one cluster": round(seconds["cycle"], 2),
        "seconds with no cycle": round(seconds["none"], 2),
        "ratio": round(seconds["cycle"] / seconds["none"], 2),
    }
