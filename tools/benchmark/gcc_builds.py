"""`shrink` on builds by gcc. As a program, this is the test command of the native ones."""

from __future__ import annotations

import dataclasses
import pathlib
import shlex
import sys
from typing import Any

from tools.benchmark import bench, firmware, packages, projects, shrinking

_FLAGS, _LINK_FLAGS = "-Os -ffunction-sections -fdata-sections -w -DNDEBUG", "-Wl,--gc-sections"
_BUILDS = ("firmware", "firmware-lto", "lua5.4", "leveldb")


def _checkout(work: pathlib.Path, name: str) -> projects.Checkout:
    settings = {"CMAKE_EXE_LINKER_FLAGS": _LINK_FLAGS}
    if name.startswith("firmware"):
        checkout: projects.Checkout = firmware.Firmware(work)
        settings |= {"NEWLIB": "ON", "CMAKE_C_COMPILER": "arm-none-eabi-gcc"}
        settings["CMAKE_C_FLAGS"] = f"{_FLAGS} -flto" if name.endswith("-lto") else _FLAGS
    else:
        project = next(each for each in packages.BENCHMARK if each.package == name)
        checkout = projects.Checkout(project, work)
        settings |= {"CMAKE_C_COMPILER": "gcc", "CMAKE_CXX_COMPILER": "g++"}
        settings |= {"CMAKE_C_FLAGS": _FLAGS, "CMAKE_CXX_FLAGS": _FLAGS}
    defines = shlex.join(f"-D{key}={value}" for key, value in settings.items())
    options = f"{checkout.project.options} {defines}"
    checkout.project = dataclasses.replace(checkout.project, options=options)
    checkout.root /= f"{name}-by-gcc"
    checkout.baseline = checkout.root / "build"
    return checkout


def _start(checkout: projects.Checkout) -> None:
    checkout.fetch()
    checkout.configure(checkout.baseline)
    if (arguments := checkout.baseline / "make-arguments").exists():
        own = f"CC=gcc -std=gnu99\nCFLAGS={_FLAGS} -DLUA_COMPAT_5_3 -DLUA_USE_LINUX"
        arguments.write_text(f"{arguments.read_text()}\n{own}\nMYLDFLAGS={_LINK_FLAGS}")
    checkout.build(checkout.baseline)


def _measure(on: bench.Bench, name: str) -> dict[str, Any]:
    _start(checkout := _checkout(on.work, name))
    build, is_counted = checkout.baseline, name != "leveldb"
    (checkout.root / "expected").write_text(checkout.behaviour(build))
    instructions = checkout.instructions(build) if is_counted else None
    test = shlex.join([sys.executable, "-m", __name__, str(on.work), name])
    row = shrinking.shrunk(bench.Bench(on.work, on.minutes or 3), checkout, test, allows_lto=False)
    return row | (
        {"instructions": [instructions, checkout.instructions(build)]} if is_counted else {}
    )


def gcc(on: bench.Bench) -> dict[str, Any]:
    """`shrink` with default settings for --minutes, 3 unless given, on builds by gcc at -Os with
    section collection: the firmware by arm-none-eabi-gcc with newlib-nano, without and with -flto,
    and Lua and leveldb by the system's. The test is that each behaves as it did, which for the
    firmware includes its own checks. Instructions are as shipped and with the plan."""
    return {name: _measure(on, name) for name in on.named(_BUILDS)}


if __name__ == "__main__":
    tested = _checkout(pathlib.Path(sys.argv[1]), sys.argv[2])
    sys.exit(tested.behaviour(tested.baseline) != (tested.root / "expected").read_text())
