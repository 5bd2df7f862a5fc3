"""Random firmware, run on a painted stack, never uses more than the bound that it was given."""

import random
import subprocess

import pytest

from compiler_opt.shrink.explain import explanation
from tests import helpers
from tests.shrink.projects import linux_only

pytestmark = linux_only
_ARM = "qemu-system-arm -machine mps2-an386 -kernel"
_RISCV = "qemu-system-riscv{} -machine virt -bios none -kernel"
# The emulator, the address of the code, and the compilers.
BOARDS = {
    "Thumb-1": (_ARM, 0, "--target=thumbv6m-none-eabi", "arm-none-eabi-gcc -mcpu=cortex-m0"),
    "Thumb-2": (_ARM, 0, "--target=thumbv7em-none-eabi", "arm-none-eabi-gcc -mcpu=cortex-m4"),
    "RV32": (
        _RISCV.format(32),
        0x80000000,
        "--target=riscv32-none-elf -march=rv32imac",
        "riscv64-linux-gnu-gcc -march=rv32imac -mabi=ilp32",
    ),
    "AArch64": (
        "qemu-system-aarch64 -machine virt -cpu cortex-a53 -nic none -kernel",
        0x40100000,
        "--target=aarch64-none-elf -mgeneral-regs-only -mstrict-align",
        "aarch64-linux-gnu-gcc -mgeneral-regs-only -mstrict-align",
    ),
}
_START = """
#ifdef __arm__
  .syntax unified
  .section .start, "a"
  .word stack_top, start
  .text
  .globl start, host
  .thumb_func
start: bl run
  b .
  .thumb_func
host: bkpt 0xab
  bx lr
#else
  .section .start, "ax"
  .globl start, host
#ifdef __riscv
start: la sp, stack_top
  call run
  j .
  .option norvc
  .balign 16
host: slli zero, zero, 31; ebreak; srai zero, zero, 7
#else
start: ldr x0, =stack_top; mov sp, x0
  bl run
  b .
host: hlt 0xf000
#endif
  ret
#endif
"""
_MAIN = """
extern volatile unsigned stack_bottom[], stack_top[];
void host(long, void *);
volatile unsigned seed = 1, port;
int work(int);
void run(void) {
  volatile unsigned *at = stack_bottom;
  static char text[9];
  static long ending[2] = {0x20026, 0};
  while (at < stack_top - 32) *at++ = 0xC5C5C5C5;
  for (int n = 0; n < 300; n++) work(n);
  for (at = stack_bottom; *at == 0xC5C5C5C5;) at++;
  for (int n = 0; n < 8; n++) text[n] = '0' + ((stack_top - at) * 4 >> 3 * (7 - n) & 7);
  host(4, text);
  host(0x18, sizeof(long) == 8 ? ending : (void *)0x20026);
}
"""


def random_program(generator):
    """Each function calls only later ones, and only the last few are called through pointers."""
    count, pointed = 14, 4
    lines = ["#include <stdarg.h>", "extern volatile unsigned seed, port;"]
    lines.append("#define DICE (seed = seed * 1664525 + 1013904223, seed >> 20)")
    lines += [f"static int f{n}(int);" for n in range(count)]
    targets = ", ".join(f"f{n}" for n in range(count - pointed, count))
    lines.append(f"static int (*const table[])(int) = {{{targets}}}; int (*volatile hook)(int);")
    lines.append(
        "static int sum(int n, ...) { va_list l; va_start(l, n); int s = 0;"
        " while (n--) s += va_arg(l, int); va_end(l); return s; }"
    )
    for n in range(count):

        def call(n=n):
            choices = [f"f{later}(x + {later})" for later in range(n + 1, min(n + 5, count))]
            if n < count - pointed:
                choices += ["table[DICE & 3](x)", "hook(x + 1)"]
            return generator.choice([*choices, "sum(9, x, 2, 3, 4, 5, 6, 7, 8, 9)"])

        size, alignment = (
            generator.choice([4, 24, 130, 600, 2100, 5000]),
            generator.choice([4, 4, 64]),
        )
        fill = f"_Alignas({alignment}) volatile char b[{size}]; b[0] = b[{size - 1}] = x;"
        cases = " ".join(f"case {at}: x += {call()}; {'break;' * (at % 3 > 0)}" for at in range(6))
        repeated = call()
        pieces = [
            f"if (DICE & 1) return {call()};",
            f"if (DICE & 3) {{ {fill} x += {call()}; x += b[0]; }}",
            f"{{ {fill} }}",
            f"switch (DICE & 7) {{ {cases} }}",
            f"if (!(DICE & 7)) {{ port = {repeated}; port = {repeated}; port = {repeated}; }}",
        ]
        body = " ".join(generator.sample(pieces, 3))
        apart = "__attribute__((noinline))" * (generator.random() < 0.7)
        lines.append(f"{apart} static int f{n}(int x) {{ {body} return {call()}; }}")
    lines.append(f"int work(int x) {{ hook = x & 1 ? f{count - 1} : f{count - 2}; return f0(x); }}")
    return "\n".join(lines)


def measured_and_bound(directory, board, seed):
    generator = random.Random(f"{board} {seed}")
    emulator, address, target, gcc = BOARDS[board]
    compiler, *flags = (gcc if seed % 2 else f"clang-22 {target}").split()
    flags += [
        generator.choice(["-O0", "-O1", "-O2", "-Os", "-Oz"]),
        generator.choice(["-g", "-g0"]),
    ]
    sources = {"start.S": _START, "main.c": _MAIN, "work.c": random_program(generator)}
    for name, text in sources.items():
        (directory / name).write_text(text)
    (directory / "a.ld").write_text(
        f"ENTRY(start) SECTIONS {{ .text {address} : {{ *(.start) *(.text*) *(.*rodata*) }}"
        " /DISCARD/ : { *(.ARM.exidx*) *(.eh_frame) }"
        f" .data {address + 0x100000} : {{ *(.data* .sdata* .bss* .sbss*) }}"
        f" stack_bottom = {address + 0x200000}; stack_top = stack_bottom + 256K; }}"
    )
    words = [helpers.need(compiler), *flags, "-ffreestanding", "-fno-pic", "-w"]
    helpers.run([*words, "-c", *sources], cwd=directory)
    link = [helpers.need("ld.lld-22"), "-Ta.ld", "start.o", "main.o", "work.o", "-o", "app"]
    if board == "Thumb-1":  # Its switches call helpers.
        link.append(helpers.run([*gcc.split(), "-print-libgcc-file-name"]).stdout.strip())
    helpers.run(link, cwd=directory)
    qemu, *options = emulator.split()
    done = subprocess.run(
        [helpers.need(qemu), "-display", "none", "-nodefaults", "-semihosting", *options, "app"],
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
    )
    (root,) = (r for r in explanation.of_file(str(directory / "app")).stack if r.symbol == "start")
    return int(done.stderr.split()[-1], 8), root


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("board", BOARDS)
def test_firmware_never_uses_more_stack_than_its_bound(tmp_path, board, seed):
    measured, root = measured_and_bound(tmp_path, board, seed)
    assert root.most is not None, root.reasons
    assert 128 < measured <= root.most
