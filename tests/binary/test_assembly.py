"""Code that no compiler writes, against the processors' manuals."""

import pytest

from compiler_opt.shrink.explain import explanation
from tests import helpers
from tests.shrink.projects import linux_only

pytestmark = linux_only
X64, X86 = "x86_64-none-elf", "i386-none-elf"
M0, M4, M85 = "thumbv6m-none-eabi", "thumbv7em-none-eabihf", "arm-none-eabihf -mcpu=cortex-m85"
ARM, THUMB_A, A64 = (
    "armv7a-none-eabihf -mfpu=neon",
    "armv8a-none-eabi -mthumb",
    "aarch64-none-elf -march=armv9-a",
)
RV = "riscv32-none-elf -march=rv32imac_zba_zbs_zcmp_zcmt"
# `big` takes 400 bytes, with any return address.
BIG = {
    X64: "sub $392, %rsp; add $392, %rsp; ret",
    X86: "sub $396, %esp; add $396, %esp; ret",
    A64: "sub sp, sp, #400; add sp, sp, #400; ret",
    RV: "addi sp, sp, -400; addi sp, sp, 400; ret",
}
POINTER, VARIABLE = "calls through a pointer", "has a frame of variable size"
MOVES, NO_TABLE, UNDECODED = "moves the stack pointer", "no table was found", "not an instruction"
# The depth from `f`, or a part of the reason for which that is no bound.
CASES = [
    (X64, "push %rax; pushfq; call big; popfq; pop %rax; ret", 416),
    (X64, "mov %rdi, -72(%rsp); ret", 72),
    (X64, "lea -24(%rsp), %rsp; lea big(%rip), %rbx; call *%rbx; add $24, %rsp; ret", 424),
    (X64, "test %eax, %eax; je 1f; lock; 1: incl (%rdi); call big; ret", 400),
    (X64, "vpdpbusd 64(%rax,%rbx), %zmm1, %zmm2; kmovq %k1, %rax; call big; ret", 400),
    (X64, "enter $80, $0; call big; leave; ret", 488),
    (X64, "xchg %rax, %rsp; ret", MOVES),
    (X64, "pop %rsp; ret", MOVES),
    (X64, "add %rax, %rsp; ret", MOVES),
    (X64, "1: push %rax; dec %ecx; jne 1b; ud2", VARIABLE),
    (X64, "jmp 2f; 1: call big; ret; 2: mov %rsp, %rax; cmp %rax, %rsp; je 1b; ret", 400),
    (X64, "push %rdi; ret", POINTER),
    (X64, "call 1f; 2: pause; jmp 2b; 1: mov %r11, (%rsp); ret", POINTER),
    (X64, "lea big(%rip), %rax; mul %ecx; call *%rax; ret", POINTER),
    (X64, "lea big(%rip), %rax; cmove %rdi, %rax; jmp *%rax", POINTER),
    (X64, "push %rbx; jmp *%rax", NO_TABLE),
    (X64, ".byte 0x06; ret", UNDECODED),
    (X64, ".cfi_startproc; .cfi_def_cfa_offset 108; ret; .cfi_endproc", "compiler recorded 100"),
    (X86, "pushal; call 1f; 1: pop %ebx; call big; popal; ret", 432),
    (X86, "push $big; ret", 396),
    (M0, "push {r4, lr}; bl big; pop {r4}; pop {r1}; bx r1", 408),
    (M0, "ldr r0, =-1000; add sp, r0; bl big; b .", 1400),
    (M0, "ldr r0, =0x20001000; mov sp, r0; bl big; b .", 400),
    (M0, "push {r0}; pop {pc}", POINTER),
    (M0, "mov lr, r0; bx lr", POINTER),
    (M0, "add sp, r0; bx lr", MOVES),
    (M4, "msr msp, r0; bx lr", MOVES),
    (M4, "ldr sp, [r0]; bx lr", MOVES),
    (M4, "mrs r0, psp; ldmia r0!, {r4-r11, lr}; msr psp, r0; bx lr", 0),
    (M4, "strd r0, lr, [sp, #-24]!; vpush {d8-d9}; bl big; add sp, #20; ldr pc, [sp], #20", 440),
    (M4, "push {r4, lr}; cmp r0, #0; itt eq; popeq {r4, lr}; bxeq lr; bl big; pop {r4, pc}", 408),
    (M4, "push {r4, lr}; bl 1f; pop {r4, pc}; 1: push {r4, lr}; bl big; pop {r4, pc}", 416),
    (M4, "ldr r1, =big; cmp r0, #0; it eq; moveq r1, r2; bx r1", POINTER),
    (M4, "ldr pc, =big", 400),
    (M4, "ldm r0, {r1, pc}", POINTER),
    (M4, "push {r4, lr}; ldr r4, =big; 1: blx r4; ldr r4, [r5]; b 1b", POINTER),
    (M4, "nop; .word 0xdeadbeef; bx lr", "runs on into data"),
    (
        M85,
        "push {lr}; wls lr, r0, 2f; 1: vldrw.u32 q0, [r1], #16; le lr, 1b; pop {pc};"
        "2: bl big; pop {pc}",
        404,
    ),
    (
        M85,
        "pac ip, lr, sp; csel r0, r1, r2, eq; lsll r0, r1, #3; uqshl r0, #1;vaddv.s8 r0, q1; b big",
        400,
    ),
    (M85, "vstr fpcxtns, [sp, #-4]!; bl big; b .", 404),
    (M85, "vldrh.s32 q0, [r5], #8; vldrw.u32 q1, [sp, #16]; b big", 400),
    (THUMB_A, "push {r4, lr}; mrs r0, cpsr; cps #19; lda r0, [r1]; bl big; pop {r4, pc}", 408),
    (ARM, "sub lr, lr, #4; srsdb sp!, #19; push {r0-r3}; bl big; pop {r0-r3}; rfeia sp!", 424),
    (ARM, "stmfd sp!, {r0, lr}; bl big; ldmfd sp!, {r0, pc}^", 408),
    (ARM, "sub sp, sp, #4096; mov lr, pc; b big; add sp, sp, #4096; subs pc, lr, #4", 4496),
    (ARM, "push {lr}; add pc, pc, r0, lsl #2; nop; b 1f; pop {pc}; 1: bl big; pop {pc}", 404),
    (ARM, "mov lr, pc; ldr pc, [r0]; b .", POINTER),
    (ARM, "sub sp, sp, r0, lsl #3; b .", VARIABLE),
    (ARM, "str r0, [sp], -r1; b .", MOVES),
    (ARM, "vld1.8 {d0}, [sp]!; b .", MOVES),
    (ARM, "ldm r0, {r4, sp, lr}; bx lr", MOVES),
    (A64, "mov x9, #0x10000; movk x9, #16; sub sp, sp, x9; bl big; b .", 65952),
    (A64, "str q0, [sp, #-16]!; addvl sp, sp, #-2; bl big; b .", 928),
    (A64, "adrp x1, big; add x1, x1, :lo12:big; br x1", 400),
    (A64, "mov x12, #5040; sub sp, sp, x12; bl big; add sp, sp, x12; b .", 5440),
    (A64, "mov x30, x0; ret", POINTER),
    (A64, "ret x1", POINTER),
    (A64, "braaz x1", POINTER),
    (A64, "mov sp, x0; ret", MOVES),
    (A64, "sub sp, sp, #16; ret", "more on the stack"),
    (A64, ".inst 0xffffffff; ret", UNDECODED),
    (RV, "la sp, big - 900; addi sp, sp, -16; call big; j .", 416),
    (RV, "cm.push {ra, s0-s4}, -80; call big; cm.popret {ra, s0-s4}, 80", 480),
    (RV, "bseti a0, zero, 11; sub sp, sp, a0; li a0, -100; sh3add sp, a0, sp; call big; j .", 3248),
    (RV, "jalr t0, 0(a0); ret", POINTER),
    (RV, "jr t0", POINTER),
    (RV, "csrrw sp, mscratch, sp; mret", MOVES),
    (RV, "cm.jalt 40; ret", UNDECODED),
    (RV, ".insn r 0x0b, 0, 0, a0, a1, a2; ret", UNDECODED),
]


def roots_of(directory, target, functions, *flags):
    """`functions` has the code of each, and the first is the entry."""
    lines = [".syntax unified"] if "eabi" in target else []
    for name, code in functions.items():
        lines += [f".globl {name}", f".type {name}, %function", f"{name}: {code}"]
        lines += [".ltorg"] * ("eabi" in target) + [f".size {name}, . - {name}"]
    (directory / "a.s").write_text("\n".join([*lines, ""]))
    words = [helpers.need("clang-22"), *f"--target={target}".split(), "-c", "a.s"]
    helpers.run(words, cwd=directory)
    link = [helpers.need("ld.lld-22"), "-e", next(iter(functions)), *flags, "a.o", "-o", "app"]
    helpers.run(link, cwd=directory)
    return {root.symbol: root for root in explanation.of_file(str(directory / "app")).stack}


@pytest.mark.parametrize(("target", "code", "expected"), CASES)
def test_a_depth_is_right_or_has_a_reason(tmp_path, target, code, expected):
    big = BIG.get(target, "sub sp, #400; add sp, #400; bx lr")
    root = roots_of(tmp_path, target, {"f": code, "big": big})["f"]
    if isinstance(expected, int):
        assert (root.bytes, root.most, root.reasons) == (expected, expected, [])
        assert sum(size for _, size in root.path) == expected
    else:
        assert expected in root.reasons[0]
        assert (root.most is not None) == (expected == POINTER)


def test_outlined_code_may_build_its_callers_frame(tmp_path):
    functions = {"f": "jal t0, OUTLINED_FUNCTION_0; call big; j .", "big": BIG[RV]}
    functions["OUTLINED_FUNCTION_0"] = "addi sp, sp, -64; jr t0"
    assert roots_of(tmp_path, RV, functions)["f"].most == 464


def test_code_runs_on_into_the_next_symbol(tmp_path):
    functions = {"f": "push {r4, lr}; bl first; b .", "first": "movs r0, #1"}
    roots = roots_of(tmp_path, M4, functions | {"second": "sub sp, #200; add sp, #200; bx lr"})
    assert roots["f"].path == [("f", 8), ("first", 0), ("second", 200)]


def test_a_recursion_that_a_pointer_may_close_has_no_bound(tmp_path):
    calls_pointer = "push {r4, lr}; ldr r0, [r0]; blx r0; pop {r4, pc}"
    functions = {"f": "ldr r1, =visit; str r1, [r0]; b walk", "walk": calls_pointer}
    closed = roots_of(tmp_path, M4, functions | {"visit": "b walk"})["f"]
    assert closed.most is None and "may close a recursion through visit" in closed.reasons[-1]
    assert (
        roots_of(tmp_path, M4, functions | {"visit": "push {r4, lr}; pop {r4, pc}"})["f"].most == 16
    )


def test_a_loop_of_tail_calls_has_a_bound(tmp_path):
    roots = roots_of(tmp_path, M4, {"f": "push {r4, lr}; bl g; b .", "g": "b h", "h": "b g"})
    assert roots["f"].most == 8


def test_a_handler_in_the_table_of_vectors_is_no_pointers_target(tmp_path):
    table = '.pushsection .vectors, "a"; .word 0x20001000, f, handler; .popsection'
    functions = {"f": f"b .; {table}", "handler": "push {r4, lr}; blx r0; pop {r4, pc}"}
    assert roots_of(tmp_path, M4, functions)["handler"].most == 8


@pytest.mark.parametrize("target", [M0, M4, ARM, A64])
def test_a_call_goes_through_a_veneer(tmp_path, target):
    (tmp_path / "a.ld").write_text(
        "SECTIONS { .text 0x1000 : { *(.text) } .ram 0x20000000 : { *(.ram) } }"
    )
    big = BIG.get(target, "sub sp, #400; add sp, #400; bx lr")
    far = f'.pushsection .ram, "ax"; .type far.1, %function; far.1: {big}; .popsection'
    roots = roots_of(tmp_path, target, {"f": f"bl far.1; b .; {far}"}, "-Ta.ld")
    assert list(roots) == ["f"] and roots["f"].path == [("f", 0), ("far", 400)]


def test_a_call_into_rom_has_no_bound(tmp_path):
    root = roots_of(tmp_path, M4, {"f": "bl in_rom; b ."}, "--defsym=in_rom=0x101")["f"]
    assert (root.most, root.reasons) == (None, ["f calls code outside the binary"])


def test_each_chain_adds_up_in_a_large_recursion(tmp_path):
    def code(n):
        calls = f"call f{(n + 1) % 300}; call f{(7 * n + 3) % 300}; lea f{n}(%rip), %rax"
        return f"sub ${8 * (n % 61)}, %rsp; {calls}; add ${8 * (n % 61)}, %rsp; ret"

    roots = roots_of(tmp_path, X64, {f"f{n}": code(n) for n in range(300)})
    assert len(roots) == 300
    assert all(sum(size for _, size in root.path) == root.bytes >= 480 for root in roots.values())


@pytest.mark.parametrize("packing", ["none", "android", "relr"])
def test_a_table_is_read_however_its_relocations_are_packed(tmp_path, packing):
    table = ".pushsection .data; .balign 8; .quad 1b, 1b, 1b, big; .popsection"
    functions = {"f": f"push %rax; call *%rax; pop %rax; 1: ret; {table}", "big": BIG[X64]}
    roots = roots_of(tmp_path, X64, functions, "-pie", f"--pack-dyn-relocs={packing}")
    assert roots["f"].most == 408
