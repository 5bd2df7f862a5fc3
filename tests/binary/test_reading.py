"""What the guards read from a binary and from names, against the compiler's own account."""

import json
import math
import re

import pytest

from compiler_opt import errors
from compiler_opt.builds import linker_script, user_build
from compiler_opt.compiling import compiled
from compiler_opt.llvm import remarks
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.screen import kept_names, screen
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

SOURCE = """void use(void *); int other(int); void (*volatile hook)(void);
#define F __attribute__((noinline))
F int leaf(int n) { return n + 1; }
F int small(int n) { char b[40]; use(b); return other(n) + n; }
F int large(int n) { char b[70000]; use(b); return small(n) + n; }
F int late(int n) { if (!n) return 0; char b[600]; use(b); return leaf(n) * n; }
F int tail(int n) { use(0); return late(n + 1); }
F int cases(int n) { switch (n) {
  case 0: return other(9); case 1: return other(3) + 1; case 2: return 7;
  case 3: return small(5) + 2; case 4: return other(1) * n; case 5: use(0); } return 4; }
F int pointer(int n) { hook(); return n; }
F double floats(double a, double b) { use(0); return a * b; }
"""


@linux_only
@pytest.mark.parametrize(
    "flags",
    [
        "x86_64-none-elf -O2 -mno-red-zone -fstack-clash-protection",
        "aarch64-none-elf -Os",
        "thumbv6m-none-eabi -Os",
        "thumbv7em-none-eabihf -O2",
        "armv7a-none-eabi -Os",
        "riscv32-none-elf -Os -march=rv32imac_zcmp -fomit-frame-pointer",
        "riscv64-none-elf -O2",
    ],
)
def test_frames_and_calls_are_read_from_the_code_as_the_compiler_made_them(tmp_path, flags):
    (tmp_path / "a.c").write_text(SOURCE)
    clang, lld = helpers.need("clang-22"), helpers.need("ld.lld-22")
    command = f"cd '{tmp_path}' && {clang} --target={flags} -fstack-size-section -c a.c"
    command += f" && {lld} --unresolved-symbols=ignore-all --noinhibit-exec a.o -o app"
    user = user_build.UserBuild(command, None, [str(tmp_path / "app")], math.inf)
    built = guarded_build.GuardedBuild(user, str(tmp_path), Guards(), ()).start()
    graph = built.side(str(tmp_path / "app")).graph
    words = ["llvm-readobj-22", "--stack-sizes", "--elf-output-style=JSON", tmp_path / "app"]
    rows = json.loads(helpers.run(words).stdout)[0]["StackSizes"]
    frames = {row["Entry"]["Functions"][0]: row["Entry"]["Size"] for row in rows}
    functions = {function.name: function for function in graph.functions}
    assert {name: functions[name].frame for name in frames} == frames
    assert [name for name in frames if functions[name].at_pointer is not None] == ["pointer"]
    pushed = 8 if "x86" in flags else 0
    assert graph.depths[functions["large"]].direct == frames["large"] + pushed + frames["small"]
    if "v6m" not in flags:  # It has no tail calls.
        assert functions["tail"].calls == {functions["late"]: 0}


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *(
            (name, True)
            for name in "mbedtls_platform_zeroize OPENSSL_cleanse explicit_bzero".split()
        ),
        *((name, True) for name in "SecureZeroMemory sodium_memzero mbedtls_ct_memcmp".split()),
        *((name, True) for name in "crypto_verify_16 _ZN3Key4wipeEv constant_time_eq".split()),
        *((name, False) for name in "on_swipe burner_on select_all _Z5printP4wipe act".split()),
    ],
)
def test_a_name_says_whether_a_function_handles_a_secret(name, is_secret):
    assert kept_names.is_secret(name) == is_secret


def test_a_script_picks_sections_by_name_file_and_archive():
    script = linker_script.Script(
        [
            """SECTIONS { /* *(.text.commented) */
              .a : AT(LOADADDR(.b)) { KEEP(*(SORT_BY_NAME(.text.first*))) *boot.o(.text .text.*)
                     *libhal.a:uart.o(.text*) *libusb.a:(.rodata*) early.o }
              .b : { *(EXCLUDE_FILE(*x.o) .text*) *(.text.unlikely.* .rodata.str1.1 COMMON) } }"""
        ]
    )
    picked = [("a.o", ".text.first_one"), ("out/boot.o", ".text"), ("early.o", ".data")]
    picked += [("/l/libhal.a(uart.o)", ".text.send"), ("libusb.a(any.o)", ".rodata")]
    others = [("a.o", ".text.commented"), ("boot.o", ".data"), ("libhal.a(spi.o)", ".text")]
    assert [pair for pair in (*picked, *others) if script.picks(*pair)] == picked


def test_a_compiler_that_reports_no_frames_is_refused_and_clang_23s_name_is_known():
    module = compiled.CompiledModule({"f": []}, {"f": Piece(4, "strong", ())})
    with pytest.raises(errors.Error, match="reported no stack frames"):
        screen.Screen(module, set())
    assert all(re.match(remarks.PASSES, name) for name in ("prologepilog", "prolog-epilog"))


def test_an_entry_at_an_odd_address_is_found(tmp_path):
    source = ".text\n.globl pad, start\n.type pad,@function\n.type start,@function\n"
    source += "pad: ret\n.size pad,1\nstart: call pad\nret\n.size start,6\n"
    build = {
        "flags": "--target=x86_64-linux-gnu -O2",
        "link": "-nostdlib -static -fuse-ld=lld -e start",
    }
    project = projects.Project(tmp_path, {"start.S": source}, **build)
    (tmp_path / "scratch").mkdir()
    shipped = projects.Trial(project, tmp_path / "scratch", "").builds.shipped
    assert project.address("start") % 2
    assert shipped.side(str(project.binary)).image.entry.name == "start"
