"""`tune` on AArch64 and RV32, whose programs QEMU runs."""

from __future__ import annotations

from typing import Any

from tools.benchmark import bench, best_builds, firmware, packages, projects

# What Android's NDK gives every shared library, and Debian's compiler does not.
_ANDROID = "-fPIC -funwind-tables -fstack-protector-strong -D_FORTIFY_SOURCE=2"
_LIBRARY = packages.Project(
    "yaml-cpp",
    "-DYAML_CPP_BUILD_TESTS=OFF -DYAML_BUILD_SHARED_LIBS=ON -DCMAKE_SHARED_LINKER_FLAGS="
    f"'{projects.LINK_FLAGS} -Wl,-z,max-page-size=16384,-z,now,--no-undefined'",
    "yaml-cpp-parse",
    ["libyaml-cpp.so.0.7.0"],
    loader="util/parse",
)


def other_targets(on: bench.Bench) -> dict[str, Any]:
    """As `full_lto`, on Lua for AArch64, on yaml-cpp's shared library for AArch64 with the flags
    of Android's NDK, and on the firmware for RV32IMAC."""
    (lua,), flags = packages.named("lua5.4"), f"{projects.AARCH64} -flto"
    found = [
        projects.Checkout(lua, on.work).variant(flags),
        projects.Checkout(_LIBRARY, on.work).variant(f"{flags} {_ANDROID}"),
        firmware.Firmware(on.work, firmware.RV32).variant("-flto"),
    ]
    return best_builds.tuned([each.prepare() for each in on.chosen(found)], on.minutes or 2)
