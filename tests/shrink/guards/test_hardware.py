"""What hardware, a loader or assembly relies on, and no C program shows. Each case is real code."""

import re

import pytest

from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.guards.cases import BUSY, LTO, NOINLINE, TEXT
from tests.shrink.projects import linux_only

pytestmark = linux_only
FLASH = projects.script(f"{TEXT} .bss : {{ *(.bss*) }} > RAM")
FPU = "-O2 -mfloat-abi=softfp -mfpu=fpv4-sp-d16"
RISCV = "--target=riscv32-none-elf -march=rv32imc_zicsr -mno-relax -ffreestanding -O2"
both_compilers = pytest.mark.parametrize("gcc", [False, True], ids=["clang", "gcc"])


def code_of(project, name):
    return project.disassembly(f"--disassemble-symbols={name}", "--no-show-raw-insn")


def assert_seen_and_repaired(tmp_path, project, flags, is_harmed, detail, *, harms=True):
    """Where the flags do no harm, as some do only with clang, nothing may be refused."""
    trial = projects.Trial(project, tmp_path, flags)
    assert not is_harmed()
    violations = trial.build()
    if not harms:
        assert not violations and not is_harmed()
        return
    assert is_harmed(), "the flags do no harm, so this shows nothing"
    assert any(detail in violation.detail for violation in violations), violations
    trial.repair(violations)
    assert not is_harmed()


def early_copy(early):
    """The clocks are set up by a struct's assignment, before or after RAM's code is copied."""
    copy = "for (volatile char *to = start, *from = image; to < end;) *to++ = *from++;"
    steps = f"clocks(); {copy}" if early else f"{copy} main();"
    return {
        "boot.c": "extern char start[], end[], image[]; void clocks(void); int main(void);"
        f"void reset(void) {{ {steps} }}",
        "main.c": "void clocks(void); int main(void) { clocks(); return 0; }",
        "clocks.c": "struct all { unsigned w[12]; }; extern const struct all fast;"
        "void clocks(void) { *(struct all *)0x40000000 = fast; }",
        "fast.c": "const unsigned fast[12] = {1, 2};",
        "memory.S": ".globl __aeabi_memcpy\n.thumb_func\n__aeabi_memcpy: bx lr\n",
        "link.ld": projects.script(
            ".ram : { start = .; *memory.o(.text*) end = .; } > RAM AT> FLASH "
            f"image = LOADADDR(.ram); {TEXT}"
        ),
    }


@both_compilers
def test_start_up_code_gains_no_call_into_what_it_has_yet_to_copy(tmp_path, gcc):
    project = projects.Project(tmp_path / "src", early_copy(early=True), gcc=gcc)
    detail = "may run before .ram is copied"
    assert_seen_and_repaired(
        tmp_path,
        project,
        "Oz",
        lambda: "memcpy" in code_of(project, "clocks"),
        detail,
        harms=not gcc,
    )


def test_code_under_main_may_come_to_call_what_is_copied(tmp_path):
    project = projects.Project(tmp_path / "src", early_copy(early=False))
    assert not projects.Trial(project, tmp_path, "Oz").build()
    assert "memcpy" in code_of(project, "clocks")


@both_compilers
def test_a_function_that_could_be_copied_gains_no_call(tmp_path, gcc):
    twins = "".join(f"void step{n}(void) {{ PORT(9) = {n}; {BUSY} {BUSY} }}" for n in range(3))
    sources = {"main.c": f"{twins} void reset(void) {{ PORT(0) = (unsigned)step1; }}"}
    project = projects.Project(tmp_path / "src", sources | {"link.ld": FLASH}, "-Os", gcc=gcc)
    assert_seen_and_repaired(
        tmp_path,
        project,
        "Oz",
        lambda: "OUTLINED" in code_of(project, "step1"),
        "may be copied",
        harms=not gcc,
    )


@both_compilers
def test_no_function_gains_a_stack_protector(tmp_path, gcc):
    sources = {
        "main.c": "__attribute__((used)) unsigned __stack_chk_guard; void work(void);"
        "__attribute__((used)) void __stack_chk_fail(void) { for (;;); }"
        "void reset(void) { __stack_chk_guard = PORT(0); work(); }",
        "work.c": "void work(void) { char name[12]; PORT(1) = (unsigned)name; }",
        "link.ld": FLASH,
    }
    project = projects.Project(tmp_path / "src", sources, "-O2 -fstack-protector-strong", gcc=gcc)
    assert_seen_and_repaired(
        tmp_path, project, LTO, lambda: "chk_fail" in code_of(project, "reset"), "gain a stack"
    )


@pytest.mark.parametrize("own_use", ["", "PORT(7) = PORT(8) * 1.5f;"])
@both_compilers
def test_the_floating_point_unit_is_not_used_before_it_is_on(tmp_path, gcc, own_use):
    sources = {
        "main.c": "void filter(void); void reset(void) { PORT(0) |= 0xf00000;"
        f'__asm__ volatile("isb" ::: "memory"); {own_use} filter(); }}',
        "filter.c": "int sense(void); void filter(void) { float level = 0;"
        "for (int n = PORT(2); n--;) level += sense() * 0.25f; PORT(1) = level; }",
        "sense.S": ".globl sense\n.thumb_func\nsense: bx lr\n",
        "link.ld": FLASH,
    }
    project = projects.Project(tmp_path / "src", sources, FPU, gcc=gcc)
    assert_seen_and_repaired(
        tmp_path, project, LTO, lambda: "vpush" in code_of(project, "reset"), "floating-point"
    )


@pytest.mark.parametrize("how", ["flag", "pragma"])
@both_compilers
def test_no_function_comes_to_call_a_copy_for_another_processor(tmp_path, gcc, how):
    shared = "inline float bend(float x) { x = x > 1 ? 1 : x < -1 ? -1 : x;"
    shared += "return x * (1.5f - x * x * (0.5f - x * (x + 7) / 3)) / (x + 9) + 0.01f; }\n"
    user = 'extern "C" float NAME(float x) { return bend(x) + bend(x + 1) - bend(x * 3); }\n'
    wide = shared + user.replace("NAME", "wide")
    if how == "pragma" and gcc:
        wide = f'#pragma GCC target("avx2")\n{wide}'
    elif how == "pragma":
        push = '#pragma clang attribute push(__attribute__((target("avx2"))), apply_to=function)'
        wide = f"{push}\n{wide}#pragma clang attribute pop\n"
    sources = {"wide.cc": wide, "plain.cc": shared + user.replace("NAME", "plain")}
    sources["main.c"] = "float plain(float); int main(int n) { return plain(n); }"
    more = "wide.o: CFLAGS += -mavx2" * (how == "flag")
    project = projects.Project(
        tmp_path / "src", sources, "-O2 --target=x86_64-linux", more=more, gcc=gcc
    )

    def is_harmed():
        return "bend" in code_of(project, "plain") and "vmul" in code_of(project, "_Z4bendf")

    assert_seen_and_repaired(tmp_path, project, "Oz", is_harmed, "for another processor")


def test_a_handler_changes_no_register_that_it_has_not_saved(tmp_path):
    handlers = "".join(
        f"__attribute__((interrupt)) void on{n}(void) {{ PORT(9) = {n}; {BUSY} }}" for n in range(4)
    )
    sources = {"main.c": f"{handlers} void _start(void) {{ for (;;); }}"}
    project = projects.Project(tmp_path / "src", sources, RISCV, "-nostdlib -fuse-ld=lld")
    assert_seen_and_repaired(
        tmp_path, project, "Oz", lambda: "OUTLINED" in code_of(project, "on1"), "unsaved"
    )


@both_compilers
def test_a_vtable_stays_exported(tmp_path, gcc):
    sources = {
        "make.cc": "struct Base { virtual int id(); }; struct Leaf final : Base {};"
        "int Base::id() { return 1; } Base *make(void *at) { static Leaf leaf; return &leaf; }"
    }
    project = projects.Project(tmp_path / "src", sources, "-O2 -fPIC -fno-rtti", "-shared", gcc=gcc)

    def is_harmed():
        exports = helpers.run([helpers.need("llvm-nm-22"), "-D", project.binary]).stdout
        return "_ZTV4Leaf" not in exports

    assert_seen_and_repaired(tmp_path, project, LTO, is_harmed, "no longer be exported")


@both_compilers
def test_a_wipe_is_known_by_what_it_does(tmp_path, gcc):
    sources = {
        "main.c": "void *memset(void *, int, unsigned long); long read(int, void *, long);"
        "static void tidy(void *at, unsigned long size) { memset(at, 0, size); }"
        "int main(void) { char pin[99]; int size = read(0, pin, 99); tidy(pin, 99); return size; }"
    }
    project = projects.Project(tmp_path / "src", sources, "-O0", gcc=gcc)
    trial = projects.Trial(project, tmp_path, "Oz")
    violations = trial.build()
    assert not project.address("tidy")
    assert "tidy may wipe a secret, and would be inlined into main" in map(str, violations)
    trial.repair(violations)
    assert "<tidy>" in code_of(project, "main")


@both_compilers
def test_a_symbol_keeps_its_version(tmp_path, gcc):
    library = "int depth1(void) { return 1; } int depth2(void) { return 2; }"
    library += '__asm__(".symver depth1, depth@V1\\n.symver depth2, depth@@V2");'
    sources = {
        "main.c": "int depth(void), old(void); int main(void) { return 10 * old() + depth(); }",
        "old.c": '__asm__(".symver depth, depth@" VERSION); int depth(void);'
        "int old(void) { return depth(); }",
        "depth.c": library,
        "versions": "V1 { global: depth; local: *; }; V2 { global: depth; } V1;",
        "version": "V1",
    }
    more = "libdepth.so: depth.c ; $(CC) -fPIC -shared $< -Wl,--version-script=versions -o $@"
    build = {"inputs": "main.o old.o spare.o libdepth.so", "link": "-Wl,-rpath,'$$ORIGIN'"}
    flags = """-O2 '-DVERSION="$(shell cat version)"'"""
    project = projects.Project(tmp_path / "src", sources, flags, more=more, **build, gcc=gcc)
    trial = projects.Trial(project, tmp_path, LTO)
    assert not trial.build() and project.output() == "status 12"
    (project.root / "version").write_text("V2")
    assert "depth would have the version @V2, not @V1, @V2" in map(str, trial.build())


@pytest.mark.parametrize(
    ("flags", "source", "reason"),
    [
        ("-fropi", "", "LTO would forget its -fropi"),
        ("-frwpi", "", "LTO would forget its -frwpi"),
        ("-fPIC", "", "LTO would forget its position independence"),
        ("-mcpu=cortex-m7", "", "it is built for another processor than most"),
        ("", 'void trap(void) { __asm__("movs r0, #4\\n\\tbl\\tspare"); }', "names spare"),
        ("", '__asm__(".set other, reset");', "names reset"),
        ("", 'void wfi(void) { __asm__("wfi; mov %[reset], r0" :: [reset] "r"(0)); }', None),
        ("", '__asm__(".globl spare");', None),
    ],
)
@both_compilers
def test_what_lto_would_not_see_keeps_its_file_out(tmp_path, gcc, flags, source, reason):
    if gcc and flags in ("-fropi", "-frwpi"):
        flags, reason = "-fcall-used-r9", "LTO would forget its -fcall-used-r9"
    sources = {"main.c": f"{source} void reset(void) {{}}", "other.c": "", "link.ld": FLASH}
    project = projects.Project(
        tmp_path / "src", sources, more=f"main.o: CFLAGS += {flags}", gcc=gcc
    )
    choices = projects.Trial(project, tmp_path, LTO).reach.choices
    said = [why for repair, why in choices.items() if repair.what == "lto"]
    assert [reason in why for why in said] == [True] if reason else not said


@both_compilers
def test_a_static_function_that_assembly_calls_keeps_its_files_level(tmp_path, gcc):
    source = f"{NOINLINE} static void note(int n) {{ PORT(0) = n; }}"
    source += 'void reset(void) { note(PORT(1)); __asm__("bl note"); }'
    project = projects.Project(tmp_path / "src", {"main.c": source, "link.ld": FLASH}, gcc=gcc)
    reach = projects.Trial(project, tmp_path, "Oz").reach
    assert [step.source.rpartition("/")[2] for step in reach.open_to("level")] == ["spare.c"]


@pytest.mark.slow
def test_a_trustzone_image_keeps_its_gateways(tmp_path):
    entries = "".join(
        f"__attribute__((cmse_nonsecure_entry)) int service{n}(void) {{ return PORT(1); }}"
        for n in range(3)
    )
    sources = {"main.c": f"{entries} void reset(void) {{ for (;;); }}"}
    sources["link.ld"] = projects.script(
        f"{TEXT} .gnu.sgstubs 0xf000 : {{ *(.gnu.sgstubs*) }} > FLASH"
    )
    flags = "--target=thumbv8m.main-none-eabi -mcpu=cortex-m33 -mcmse -O2"
    project = projects.Project(tmp_path, sources, flags, "-Wl,--cmse-implib")
    assert "Searching for rules" in project.shrink().stderr
    assert "gc-sections" in index.read(str(project.plan)).flags
    assert len(re.findall(r"\tsg\b", project.disassembly())) == 3
