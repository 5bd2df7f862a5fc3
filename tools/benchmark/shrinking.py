"""`shrink` on builds as they are configured. As a program, this is their test command."""

from __future__ import annotations

import functools
import json
import os
import pathlib
import shlex
import shutil
import sys
from typing import Any

from compiler_opt.binary.image import Image
from tools.benchmark import bench, best_builds, firmware, packages, projects
from tools.benchmark.sqlite import Sqlite

_MINUTES = 5
_SHRUNK = ("googletest", "leveldb", "yaml-cpp", "lua5.4", "firmware")
_RE2 = packages.Project("re2", "-DBUILD_SHARED_LIBS=ON", "re2", ["libre2.so.9.0.0"])
# Its other six take minutes.
_RE2_TESTS = """charclass compile filtered_re2 mimics_pcre parse possible_match re2 re2_arg regexp
    required_prefix search set simplify string_generator""".split()


def _plain(on: bench.Bench) -> list[projects.Checkout]:
    names = on.named(_SHRUNK, on_request=("tinyxml2", "sqlite3"))
    found = [*best_builds.programs(on, has_lto=True), Sqlite(on.work)]
    return [checkout for checkout in found if checkout.name in names]


def _advised(on: bench.Bench) -> list[projects.Checkout]:
    """The firmware has no other configuration than ours."""
    found = _plain(on)
    for checkout in found:
        checkout.is_advised = not isinstance(checkout, firmware.Firmware)
        checkout.root /= "advised"
        checkout.baseline = checkout.root / "build"
    return found


def logged(command: list[object], path: pathlib.Path) -> None:
    projects.run(["sh", "-c", '"$@" >"$0" 2>&1 || { cat "$0"; exit 1; }', path, *command])


def shrunk(
    on: bench.Bench, checkout: projects.Checkout, test_command: str, allows_lto: bool = True
) -> dict[str, Any]:
    build, minutes = checkout.baseline, on.minutes or _MINUTES
    shutil.rmtree(plan := checkout.root / "plan", ignore_errors=True)
    flags = [f"--build_command={checkout.build_command(build)}", f"--test_command={test_command}"]
    flags += [f"--binary={path}" for path in checkout.programs(build)]
    flags += ["--allow=lto"] if allows_lto else []
    command = projects.tool("shrink", *flags, f"--output_path={plan}", f"--time_budget={minutes}m")
    seconds = bench.timed(lambda: logged(command, checkout.root / f"summary{'-lto' * allows_lto}"))
    result = json.loads((plan / "result.json").read_text())
    sizes = {step["name"]: step["text"] + step["data"] for step in result["steps"]}
    shipped, free, *_, last = sizes.values()
    if checkout.linked_size(build) != result["policy_size"]:
        sys.exit(f"{checkout.name}: the tree does not hold the plan's binary.")
    repairs = [made for row in result["flags"] for made in row["repairs"]]
    return {
        "text and data": sizes,
        "linked %": bench.percent(free, last),
        "against shipped %": bench.percent(shipped, last),
        "flags": json.loads((plan / "plan.json").read_text()).get("flags", []),
        "repairs, and their bytes": [
            sum(len(made["changes"]) for made in repairs),
            sum(made["cost"] for made in repairs),
        ],
        "stack": result["stack"],
        "not tried": [row["flags"] for row in result["flags"] if row["outcome"] == "not tried"],
        "minutes": [minutes, round(seconds / 60, 1)],
    }


def start(checkout: projects.Checkout) -> None:
    checkout.fetch()
    checkout.configure(checkout.baseline)
    checkout.build(checkout.baseline)


def shrink(on: bench.Bench) -> dict[str, Any]:
    """`shrink` for --minutes, 5 unless given, on each project configured as MinSizeRel, or with
    -Os, and the system's linker: once with default settings, and once with --allow lto. Its test
    is that the programs behave as they did. Sizes are as shipped, and then with the free flags, the
    options, the attributes and the rules. By hand is -Oz with section collection and safe folding,
    and -flto too beside --allow lto. The firmware's stack is also measured, by painting it."""

    def both(checkout: projects.Checkout) -> dict[str, Any]:
        rows = {"default": measure(checkout, False), "--allow lto": measure(checkout, True)}
        for label, flags in (("default", "-fno-lto"), ("--allow lto", "-flto")):
            (plain,) = _plain(bench.Bench(on.work, only=[checkout.name]))
            (by_hand := plain.variant(flags)).build_baseline()
            theirs = by_hand.flashed_size(by_hand.baseline)
            ours = [*rows[label]["text and data"].values()][-1]
            rows[label] |= {"by hand": theirs, "against by hand %": bench.percent(theirs, ours)}
        return rows | {"linked %": rows["--allow lto"]["linked %"]}

    def measure(checkout: projects.Checkout, allows_lto: bool) -> dict[str, Any]:
        shutil.rmtree(checkout.baseline, ignore_errors=True)
        start(checkout)
        (checkout.root / "expected").write_text(checkout.behaviour(checkout.baseline))
        test = [sys.executable, "-m", __name__, str(on.work), checkout.name]
        if not isinstance(checkout, firmware.Firmware):
            return shrunk(on, checkout, shlex.join(test), allows_lto)
        painted = checkout.painted_stack(checkout.baseline)
        row = shrunk(on, checkout, shlex.join(test), allows_lto)
        return row | {"painted stack": [painted, checkout.painted_stack(checkout.baseline)]}

    return best_builds.one_by_one(_advised(on), both)


def sqlite(on: bench.Bench) -> dict[str, Any]:
    """As `shrink`, for 10 minutes unless given, on SQLite's shell at -Os."""
    return dict(shrink(bench.Bench(on.work, on.minutes or 10, ["sqlite3"]))["sqlite3"])


def explain(on: bench.Bench) -> dict[str, Any]:
    """The seconds that `explain` takes to write its page for SQLite's shell, built with -Os -g, and
    that against llvm-objdump -d."""
    (checkout := Sqlite(on.work).variant("-Os -g")).build_baseline()
    (binary,), page = checkout.programs(checkout.baseline), checkout.root / "page.html"
    ours = projects.tool("explain", f"--binary={binary}", f"--output_path={page}")
    theirs = [f"llvm-objdump-{projects.RELEASE}", "-d", binary]
    seconds = [bench.timed(functools.partial(projects.run, each)) for each in (ours, theirs)]
    return {"seconds": round(seconds[0], 1), "ratio": round(seconds[0] / seconds[1], 1)}


def shared_library(on: bench.Bench) -> dict[str, Any]:
    """As `shrink`, for 3 minutes unless given, on re2's shared library. Its quick tests are built
    once, against the shipped library, and then load each new one."""
    checkout = projects.Checkout(_RE2, on.work)
    checkout.is_advised = True
    checkout.fetch()
    # Debian leaves these out, and makes them from its package unicode-data. That needs six.
    tables = [f"re2/{name}.cc" for name in ("perl_groups", "unicode_casefold", "unicode_groups")]
    search_path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    projects.run(["make", "REBUILD_TABLES=1", *tables], checkout.source, {"PATH": search_path})
    start(checkout)
    (library,), tests = checkout.programs(checkout.baseline), checkout.root / "tests"
    if not tests.exists():
        checkout.configure(tests)
        projects.run(["ninja", *(f"{name}_test" for name in _RE2_TESTS)], tests)
    for own in tests.glob("libre2.so*"):
        own.unlink()  # So that no test can load it.

    def exports() -> set[str]:
        return {n for n, s in Image(str(library)).exports.items() if s.binding == 1 and s.type}

    before, runs = exports(), (shlex.quote(f"{tests}/{name}_test") for name in _RE2_TESTS)
    path = f"export LD_LIBRARY_PATH={shlex.quote(str(library.parent))}"
    row = shrunk(bench.Bench(on.work, on.minutes or 3), checkout, " && ".join([path, *runs]))
    return row | {"strong exports": len(before), "lost": sorted(before - exports())}


if __name__ == "__main__":
    (chosen,) = _advised(bench.Bench(pathlib.Path(sys.argv[1]), only=sys.argv[2:]))
    sys.exit(chosen.behaviour(chosen.baseline) != (chosen.root / "expected").read_text())
