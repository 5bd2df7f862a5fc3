"""What `tune` saves in a set time on top of the builds that people ship."""

from __future__ import annotations

import dataclasses
import json
import shutil
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from tools.benchmark import bench, firmware, packages, projects, rebuilding


def programs(on: bench.Bench, *, has_lto: bool) -> list[projects.Checkout]:
    """The benchmark's programs and the firmware, or those of them that --only names."""
    googletest, *others = packages.BENCHMARK
    if has_lto:  # Each sample's link would optimise the whole library again.
        googletest = dataclasses.replace(
            googletest, programs=googletest.programs[:1], targets="sample1_unittest"
        )
    found = [projects.Checkout(project, on.work) for project in (googletest, *others)]
    return on.chosen([*found, firmware.Firmware(on.work)])


def _prepared(on: bench.Bench, flags: str) -> list[projects.Checkout]:
    found = programs(on, has_lto=bool(flags))
    return [(checkout.variant(flags) if flags else checkout).prepare() for checkout in found]


def one_by_one(
    chosen: Sequence[projects.Checkout], measure: Callable[[projects.Checkout], dict[str, Any]]
) -> dict[str, Any]:
    """Each project has the machine to itself."""
    rows = {}
    for checkout in chosen:
        rows[checkout.name] = row = measure(checkout)
        print(f"  ({checkout.name}: {row['linked %']}%)", flush=True)
    cpp = [1 - rows[c.name]["linked %"] / 100 for c in chosen if c.project.language == "C++"]
    return rows | {"C++ geometric mean": bench.percent(1, statistics.geometric_mean(cpp or [1]))}


def tuned(chosen: Sequence[projects.Checkout], minutes: float) -> dict[str, Any]:
    def measure(checkout: projects.Checkout) -> dict[str, Any]:
        shutil.rmtree(plan := checkout.root / "plan-timed", ignore_errors=True)
        paths = (f"--data_path={checkout.corpus}", f"--output_path={plan}")
        projects.run(projects.tool("tune", *paths, f"--time_budget={minutes}m"))
        result = json.loads((plan / "result.json").read_text())
        build, plain = rebuilding.rebuild(checkout, plan.name), checkout.baseline
        row = {
            "bytes": checkout.flashed_size(plain),
            "linked %": bench.percent(checkout.flashed_size(plain), checkout.flashed_size(build)),
            "predicted %": bench.percent(result["default_size"], result["policy_size"]),
            "minutes": minutes,
            "trials": result["compiles"],
            "behaves the same": checkout.behaviour(build) == checkout.behaviour(plain),
            "curve": [
                [point["seconds"], round(100 * point["saved"] / result["default_size"], 2)]
                for point in result["curve"]
            ],
        }
        figures = [checkout.instructions] * (checkout.name == "lua5.4" and not checkout.emulator)
        if isinstance(checkout, firmware.Firmware):
            figures = [checkout.instructions, checkout.largest_frame]
        row |= {figure.__name__: [figure(plain), figure(build)] for figure in figures}
        return row

    return one_by_one(chosen, measure)


def full_lto(on: bench.Bench) -> dict[str, Any]:
    """`tune` with its defaults for --minutes, 2 unless given, on each project built with -Oz
    -flto; then the project's own build through the launcher. Savings are of text and data."""
    return tuned(_prepared(on, "-flto"), on.minutes or 2)


def blind_lto(on: bench.Bench) -> dict[str, Any]:
    """As `full_lto`, on programs that had no part in any choice."""
    found = on.chosen([projects.Checkout(project, on.work) for project in packages.BLIND])
    rows = tuned([checkout.variant("-flto").prepare() for checkout in found], on.minutes or 2)
    return rows | {"median": statistics.median(rows[each.name]["linked %"] for each in found)}


def no_lto(on: bench.Bench) -> dict[str, Any]:
    """As `full_lto`, against -Oz, for half a minute unless given. `launcher` uses its plans."""
    return tuned(_prepared(on, ""), on.minutes or 0.5)
