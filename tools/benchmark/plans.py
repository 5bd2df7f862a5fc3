"""What becomes of the plans of `tune` and `no_lto`: after edits, in other builds, and in caches."""

from __future__ import annotations

import concurrent.futures
import copy
import functools
import os
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

from compiler_opt import files
from tools.benchmark import bench, packages, projects, tuning

# One line of a widely included header, in a function or macro that is inlined all over.
_EDITS = {
    "googletest": (
        "googletest/include/gtest/gtest-assertion-result.h",
        "operator bool() const { return success_; }",
        "operator bool() const { return success_ || message_.get() == (void*)1; }",
    ),
    "leveldb": ("include/leveldb/slice.h", "{ return size_; }", "{ return size_ & 0x7fffffff; }"),
    "yaml-cpp": ("include/yaml-cpp/mark.h", "line(0), column(0) {}", "line(1), column(2) {}"),
    "tinyxml2": ("tinyxml2.h", "return ( p & 0x80 ) != 0;", "return ( p & 0xC0 ) == 0x80;"),
    "lua5.4": (
        "src/lobject.h",
        "(ttisfalse(o) || ttisnil(o))",
        "(ttisnil(o) || rawtt(o) == 1 || rawtt(o) == 99)",
    ),
}


def _saving(checkout: projects.Checkout, release: int = projects.RELEASE) -> float:
    """Of a build under the plan against one without."""
    sizes, build = [], checkout.root / "rebuilt"
    for variables in ({}, tuning.under(checkout, "plan")):
        checkout.configure(build, launcher=True, release=release)
        checkout.build(build, variables)
        sizes.append(checkout.linked_size(build))
    return bench.percent(*sizes)


def edits(on: bench.Bench) -> dict[str, Any]:
    """Each plan, as it is, after a one-line edit to a widely included header, and then with the
    source as it was and clang 19. Each saving is against a plain build of the same kind."""

    def measure(checkout: projects.Checkout) -> dict[str, float]:
        edited = copy.copy(checkout)
        edited.source = checkout.root / "edited"
        shutil.rmtree(edited.source, ignore_errors=True)
        shutil.copytree(checkout.source, edited.source, symlinks=True)
        path, old, new = _EDITS[checkout.name]
        text = (edited.source / path).read_text()
        if old not in text:
            raise SystemExit(f"{checkout.name}'s {path} no longer has {old}")
        (edited.source / path).write_text(text.replace(old, new, 1))
        tuned, after = on.figures("tune")[checkout.name]["linked %"], _saving(edited)
        return {
            "after the edit %": after,
            "share that remains": round(after / tuned, 3),
            "with clang 19 %": _saving(checkout, 19),
        }

    return tuning.for_each(on, measure)


def clang_19(on: bench.Bench) -> dict[str, Any]:
    """leveldbutil, built, extracted, tuned as in `tune` and rebuilt, all with Debian's clang 19."""
    (checkout,) = map(copy.copy, on.checkouts(packages.BENCHMARK[1:2]))
    checkout.baseline, checkout.corpus = checkout.root / "build-19", checkout.root / "corpus-19"
    checkout.prepare(release=19)
    tuning.run_tune(checkout, "plan-19", tuning.COMPILES)
    checkout.configure(build := checkout.root / "rebuilt", launcher=True, release=19)
    checkout.build(build, tuning.under(checkout, "plan-19"))
    sizes = checkout.linked_size(checkout.baseline), checkout.linked_size(build)
    same = checkout.behaviour(build) == checkout.behaviour(checkout.baseline)
    return {"linked %": bench.percent(*sizes), "behaves the same": same}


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
    if not (plan := checkout.root / "plan-timed").exists():
        raise SystemExit("Run the section no_lto first.")
    ways: dict[str, dict[str, Any]] = {"plain": {}, "launcher": {"launcher": True}}
    if checkout.name != "lua5.4":
        ways["plan.cmake"] = {"plan": plan}
    for way, through in ways.items():
        checkout.configure(checkout.root / way, **through)
    build = functools.partial(_cpu_seconds, checkout, env=tuning.under(checkout, plan.name))
    with concurrent.futures.ProcessPoolExecutor(len(ways)) as pool:
        return dict(zip(ways, pool.map(build, [checkout.root / w for w in ways]), strict=True))


def caches(on: bench.Bench) -> dict[str, Any]:
    """leveldb through ccache, with plan.cmake and with the launcher: the misses of a second build
    from clean, and whether, once a rule is edited, the program is that of a build with no cache."""
    (checkout,) = on.checkouts(packages.BENCHMARK[1:2])
    build, figures = checkout.root / "rebuilt", {}
    plan = checkout.root / "plan-edited"
    env = tuning.under(checkout, plan.name) | {"CCACHE_DIR": str(on.scratch("ccache"))}

    def built(way: str, **variables: str) -> str:
        through: dict[str, Any] = {"plan": plan} if way == "plan.cmake" else {"launcher": True}
        checkout.configure(build, cache=True, **through)
        projects.run(["ccache", "--zero-stats"], env=env)
        checkout.build(build, env | variables)
        return _digest(checkout, build)

    for way in ("plan.cmake", "launcher"):
        shutil.rmtree(plan, ignore_errors=True)
        shutil.copytree(checkout.root / "plan", plan)
        built(way)
        first = built(way)
        stats = dict(
            row.split("\t")
            for row in projects.run(["ccache", "--print-stats"], env=env).splitlines()
        )
        rules = plan / "rules/db/dumpfile.cc.csv"
        rules.write_text(rules.read_text().replace("=-100000", "=100000"))
        figures[way] = {
            "second build": {key: int(stats[key]) for key in ("direct_cache_hit", "cache_miss")},
            "an edited plan is not served stale": first
            != built(way)
            == built(way, CCACHE_DISABLE="1"),
        }
    return figures
