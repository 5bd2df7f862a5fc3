"""What a plan costs a build."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from compiler_opt.base import files
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.shrink.plan import index, plan, scope
from tools.benchmark import bench, collecting, packages, projects, rebuilding


def _cpu_seconds(checkout: projects.Checkout, build: pathlib.Path, env: dict[str, str]) -> float:
    before = os.times()
    checkout.build(build, env)
    return sum(os.times()[2:4]) - sum(before[2:4])


def _digest(checkout: projects.Checkout, build: pathlib.Path) -> str:
    return files.digest(*map(str, checkout.programs(build)))[:16]


def launcher(on: bench.Bench) -> dict[str, Any]:
    """Each project's build under its plan from `no_lto`, with plan.cmake (Lua has no CMake) and
    with the launcher, against a plain build, in CPU time. The builds run at once, so that a change
    in the machine's speed falls on all alike. A ratio is the median and range of three runs."""
    checkouts = on.checkouts(packages.BENCHMARK)
    runs = [{checkout.name: _side_by_side(checkout) for checkout in checkouts} for _ in range(3)]

    def ratio(way: str, names: Sequence[str]) -> list[float]:
        low, median, high = sorted(
            round(sum(run[n][way] for n in names) / sum(run[n]["plain"] for n in names), 3)
            for run in runs
        )
        return [median, low, high]

    figures: dict[str, Any] = {}
    for checkout in checkouts:
        digests = {way: _digest(checkout, checkout.root / way) for way in runs[0][checkout.name]}
        plain = digests.pop("plain")
        row: dict[str, Any] = {way: ratio(way, [checkout.name]) for way in digests}
        if "plan.cmake" in digests:
            row["same bytes"] = digests["plan.cmake"] == digests["launcher"] != plain
        figures[checkout.name] = row
    for way in ("plan.cmake", "launcher"):
        figures[f"{way}, in all"] = ratio(way, [n for n in runs[0] if way in runs[0][n]])
    return figures


def _side_by_side(checkout: projects.Checkout) -> dict[str, float]:
    """Each way's CPU seconds."""
    if not (tuned := checkout.root / "plan-timed").exists():
        raise SystemExit("Run the section no_lto first.")
    ways: dict[str, dict[str, Any]] = {"plain": {}, "launcher": {"launcher": True}}
    if checkout.name != "lua5.4":
        ways["plan.cmake"] = {"plan": tuned}
    for way, through in ways.items():
        checkout.configure(checkout.root / way, **through)
    build = functools.partial(_cpu_seconds, checkout, env=rebuilding.under(checkout, tuned.name))
    with concurrent.futures.ProcessPoolExecutor(len(ways)) as pool:
        return dict(zip(ways, pool.map(build, [checkout.root / w for w in ways]), strict=True))


def _many_sources(root: pathlib.Path, count: int) -> None:
    """Libraries of 100 sources each, and a plan with flags and a rule for every source."""
    names = [f"part{n // 100}/source{n}.c" for n in range(count)]
    for name in names:
        files.write_atomically(str(root / name), b"")
    lines = ["cmake_minimum_required(VERSION 3.19)", "project(many C)"]
    for part in (f"part{n}" for n in range(count // 100)):
        (root / part / "CMakeLists.txt").write_text(
            f"file(GLOB all *.c)\nadd_library({part} ${{all}})"
        )
        lines.append(f"add_subdirectory({part})")
    (root / "CMakeLists.txt").write_text("\n".join(lines))
    sources = [scope.Source(f"{name}.o", name, False, "", (), (), False) for name in names]
    head = index.Index("", [], flags=["Oz"], scope=scope.Scope(sources, [], {}, [], []), marks=True)
    parts = [plan.ModulePlan(index.Entry(f"{n}.o", n), {InliningRule("f"): 1}) for n in names]
    plan.write(str(root / "plan"), plan.Plan(head, parts))


def plan_cmake(on: bench.Bench) -> dict[str, Any]:
    """CPU seconds for CMake to configure and generate, without plan.cmake and with it, where each
    source has flags and a file of rules."""
    figures = {}
    for count in (500, 5000):
        _many_sources(root := on.scratch("sources"), count)
        start = ["cmake", "-GNinja", f"-DCMAKE_C_COMPILER={projects.CC}", "-S", root, "-B"]
        ways = (
            [root / "plain"],
            [root / "planned", f"-DCMAKE_PROJECT_INCLUDE={root}/plan/plan.cmake"],
        )
        runs = (functools.partial(projects.run, [*start, *way]) for way in ways)
        figures[str(count)] = [round(collecting.cpu_seconds(run), 2) for run in runs]
    return figures
