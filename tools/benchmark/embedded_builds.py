"""Firmware as vendors build it: linked by gcc, or as several images from one Makefile."""

from __future__ import annotations

import dataclasses
import json
import pathlib
import re
import shlex
import shutil
import subprocess
import tempfile
from typing import Any

from compiler_opt.binary import linked
from tools.benchmark import bench, firmware, projects, shrinking

_IMAGES = ("bl1", "bl2", "bl31")
_MAKE = f"make -j{projects.WORKERS} PLAT=qemu CC={projects.CC} CROSS_COMPILE=aarch64-none-elf- E=0"
_BOOT = """timeout 4 qemu-system-aarch64 -machine virt,secure=on -cpu cortex-a57 -m 1057 -nodefaults
    -display none -serial stdio -semihosting-config enable=on,target=native -bios bl1.bin""".split()


def _firmware(on: bench.Bench, name: str, *defines: str) -> firmware.Firmware:
    checkout = firmware.Firmware(on.work)
    options = f"{checkout.project.options} {shlex.join(f'-D{each}' for each in defines)}"
    checkout.project = dataclasses.replace(checkout.project, options=options)
    checkout.root /= name
    checkout.baseline = checkout.root / "build"
    shrinking.start(checkout)
    return checkout


def gcc_link(on: bench.Bench) -> dict[str, Any]:
    """As `shrink`, on the firmware, for 2 minutes unless given. Clang compiles it, and either lld
    links it, or arm-none-eabi-gcc does, with newlib-nano. gcc also builds all of it, with -Os
    -flto. Each passes its own checks under QEMU."""
    on, gnu = bench.Bench(on.work, on.minutes or 2), "CMAKE_EXE_LINKER_FLAGS=-Wl,--gc-sections"
    rows: dict[str, Any] = {}
    for name, defines in (("lld", []), ("gcc", ["NEWLIB=ON", gnu])):
        checkout = _firmware(on, f"linked-by-{name}", *defines)
        expected = checkout.behaviour(checkout.baseline)
        rows[name] = shrinking.shrunk(on, checkout, checkout.test_command(checkout.baseline))
        rows[name]["behaves the same"] = checkout.behaviour(checkout.baseline) == expected
    flags = "CMAKE_C_FLAGS=-Os -flto -ffunction-sections -fdata-sections -w -DNDEBUG"
    own = _firmware(on, "by-gcc", "NEWLIB=ON", gnu, flags, "CMAKE_C_COMPILER=arm-none-eabi-gcc")
    share = rows["gcc"]["against shipped %"] / rows["lld"]["against shipped %"]
    rows["gcc -Os -flto"] = [
        own.flashed_size(own.baseline),
        own.behaviour(own.baseline) == expected,
    ]
    return rows | {"share of lld's saving": round(share, 2)}


def _boot(release: pathlib.Path) -> list[str]:
    """What the three images print, up to the jump to a normal world that only spins."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in _IMAGES:
            shutil.copy(release / f"{name}.bin", scratch)
        pathlib.Path(scratch, "bl33.bin").write_bytes(b"\0\0\0\x14")
        done = subprocess.run(_BOOT, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True)
    return re.sub(r"Built : .*", "", done.stdout.decode()).split()


def trusted_firmware(on: bench.Bench) -> dict[str, Any]:
    """`shrink --allow lto` with no tests, for --minutes, 4 unless given, on Trusted Firmware-A's
    three images for QEMU, by its own Makefile. Content is text and data, less the padding that
    fills a page. QEMU then boots the images, before and after."""
    source = projects.fetch("arm-trusted-firmware", on.work)
    release, plan = source / "build/qemu/release", source.parent / "plan"
    command = f"cd {shlex.quote(str(source))} && rm -rf build && {_MAKE} {' '.join(_IMAGES)}"
    projects.run(["sh", "-c", command])
    paths = {name: release / name / f"{name}.elf" for name in _IMAGES}

    def contents() -> list[int]:
        sizes = (linked.footprint([str(path)]) for path in paths.values())
        return [size.flashed - size.padding for size in sizes]

    before, printed = contents(), _boot(release)
    shutil.rmtree(plan, ignore_errors=True)
    flags = [f"--build_command={command}", *(f"--binary={path}" for path in paths.values())]
    flags += ["--allow=lto", f"--output_path={plan}", f"--time_budget={on.minutes or 4}m"]
    shrinking.logged(projects.tool("shrink", *flags), source.parent / "summary")
    rows: dict[str, Any] = {
        name: [old, new, bench.percent(old, new)]
        for name, old, new in zip(_IMAGES, before, contents(), strict=True)
    }
    stored = json.loads((plan / "plan.json").read_text())
    rows |= {"flags": stored.get("flags"), "guards overruled": stored["scope"]["accepted"]}
    return rows | {"boots as before": "BL31:" in printed and _boot(release) == printed}
