"""The reader of machine code, against each compiler's own account of its frames and calls."""

import itertools
import pathlib
import re

import pytest

from compiler_opt.binary.image import Image
from compiler_opt.binary.references import References
from tests import helpers
from tests.shrink.projects import linux_only

pytestmark = linux_only
SOURCE = pathlib.Path(__file__).with_name("frames.c")
TARGETS = {
    "x86-64": ("x86_64-linux-gnu", "x86_64-linux-gnu-gcc"),
    "i386": ("i386-linux-gnu", "x86_64-linux-gnu-gcc -m32"),
    "Thumb-1": ("thumbv6m-none-eabi", "arm-none-eabi-gcc -mcpu=cortex-m0"),
    "Thumb-2": ("thumbv7em-none-eabi", "arm-none-eabi-gcc -mcpu=cortex-m4"),
    "Arm": ("armv7a-none-eabi", "arm-none-eabi-gcc -mcpu=cortex-a7 -marm"),
    "AArch64": ("aarch64-linux-gnu", "aarch64-linux-gnu-gcc"),
    "RV32": ("riscv32-none-elf", "riscv64-linux-gnu-gcc -march=rv32imac -mabi=ilp32"),
    "RV64": ("riscv64-linux-gnu", "riscv64-linux-gnu-gcc"),
}
LEVELS = ("-O0", "-O1", "-O2", "-O3", "-Os", "-Oz")
OPTIONS = ("-fno-pic", "-fno-pic -g", "-fPIC", "-fno-pic -fstack-clash-protection")
UNUSUAL = [
    "clang-22 --target=thumbv6m-none-eabi -mexecute-only -Os",
    "clang-22 --target=thumbv8m.base-none-eabi -mexecute-only -Oz",
    "clang-22 --target=arm-none-eabihf -mcpu=cortex-m85 -mbranch-protection=standard -O2",
    "clang-22 --target=thumbv7a-none-eabi -mthumb -fropi -Oz",
    "clang-22 --target=thumbv7em-none-eabi -mlong-calls -O0",
    "clang-22 --target=armv4t-none-eabi -O2",
    "clang-22 --target=aarch64-none-elf -march=armv9-a -mbranch-protection=standard -Oz",
    "clang-22 --target=aarch64-none-elf -fsanitize=shadow-call-stack -ffixed-x18 -O2",
    "clang-22 --target=riscv32-none-elf -march=rv32imac_zba_zbb_zbs_zcb_zcmp -Oz",
    "clang-22 --target=riscv32-none-elf -march=rv32imac_xqccmp -Os",
    "clang-22 --target=riscv64-none-elf -march=rv64gcv_zba_zcb -mno-relax -O3",
    "clang-22 --target=x86_64-linux-gnu -march=znver4 -fcf-protection -fno-plt -fPIC -O3",
    "arm-none-eabi-gcc -mcpu=arm7tdmi -mthumb -Os",
    "arm-none-eabi-gcc -mcpu=arm7tdmi -mapcs-frame -O2",
    "arm-none-eabi-gcc -mcpu=cortex-m0 -mpure-code -O2",
]
_BRANCH = re.compile(
    r"^\s+(?:callq?|calll|tail|j\w*|b[\w.]*)\s+(?:t0, ?)?\*?(\w+)\b(?![.(]\w)", re.M
)


def compare(directory, command, source=SOURCE):
    """Returns each fault, and the names of the functions that were read and of those unknown."""
    compiler, *flags = command.split()
    flags += ["-ffreestanding", "-fstack-usage", "-save-temps", "-w", "-c", source, "-o", "a.o"]
    helpers.run([helpers.need(compiler), *flags], cwd=directory)
    link = ["-shared"] if "-fPIC" in flags else ["--unresolved-symbols=ignore-all", "-e", "again"]
    if compiler == "arm-none-eabi-gcc":  # Its switches call helpers.
        link.append(helpers.run([*command.split(), "-print-libgcc-file-name"]).stdout.strip())
    helpers.run([helpers.need("ld.lld-22"), *link, "a.o", "-o", "app"], cwd=directory)
    graph = References(Image(str(directory / "app"))).graph
    functions = {function.name: function for function in graph.functions}
    (listing,) = directory.glob("*.s")
    bodies = re.split(r"^(\w+):.*$", listing.read_text(), flags=re.M)
    listing.unlink()
    called = {name: {*_BRANCH.findall(body)} for name, body in itertools.pairwise(bodies)}
    pushed = 0 if "x86_64-linux-gnu-gcc" not in compiler else 4 if "-m32" in flags else 8
    faults, read, unknown = [], [], []
    for line in (directory / "a.su").read_text().splitlines():
        place, size, _ = line.split("\t")
        name = place.rpartition(":")[2]
        if not (function := functions.get(name)) or name.startswith(("OUTLINED", "__")):
            continue
        read.append(name)
        if function.unknown:
            unknown.append(f"{name}: {function.unknown}")
            continue
        seen = {each.name for each in (*function.calls, *function.own_callees())}
        slack = 4096 if name.startswith("variable") else 128 + 64
        checks = {
            "too small": function.frame + pushed >= int(size) or function.has_variable_frame,
            "too large": function.frame <= int(size) + slack or function.has_variable_frame,
            "lost a call": called.get(name, set()) & functions.keys() <= seen | {name},
            "pointer": (function.at_pointer is not None) == name.startswith("pointer"),
            "variable": function.has_variable_frame == name.startswith("variable"),
        }
        faults += [f"{command}: {name}: {what}" for what, holds in checks.items() if not holds]
    return faults, read, unknown


def check_all(directory, commands):
    results = [compare(directory, command) for command in commands]
    faults, read, unknown = (
        [x for each in part for x in each] for part in zip(*results, strict=True)
    )
    print(f"{len(read)} functions, {len(unknown)} unknown")
    assert not faults
    assert len(read) >= 30 * len(commands) and len(unknown) < 0.01 * len(read), unknown


def commands_for(target, settings):
    triple, gcc = TARGETS[target]
    commands = [
        f"{c} {' '.join(s)}" for c in (f"clang-22 --target={triple}", gcc) for s in settings
    ]
    return [each for each in commands if not re.search("cortex-m0.*clash", each)]  # gcc has none.


@pytest.mark.parametrize("target", TARGETS)
def test_frames_and_calls_are_the_compilers(tmp_path, target):
    check_all(tmp_path, commands_for(target, [("-Oz", OPTIONS[1]), ("-O2", OPTIONS[2])]))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_they_are_at_every_level_and_with_every_option(tmp_path, target):
    check_all(tmp_path, commands_for(target, [*itertools.product(LEVELS, OPTIONS)]))


@pytest.mark.slow
def test_they_are_with_less_usual_extensions(tmp_path):
    check_all(tmp_path, UNUSUAL)
