import json

import pytest

from compiler_opt.llvm import lto_plugin
from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
GCC, NATIVE = (
    "gcc -nostdlib -static -Wl,--build-id=none",
    "-fno-pic -fno-asynchronous-unwind-tables",
)
SCRIPT = projects.script(
    ".fast : { *fast.o(.text*) } > RAM .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH"
)
SOURCES = {
    "main.c": """int decode(int, int); void fast(void);
      static long long mix(long long x) { return (x ^ 0x123456789abcdef) + 0x23456789abcdef1 >> 9; }
      void reset(void) { long long x = PORT(0); for (;;) { PORT(1) = decode(PORT(2), 1); fast();"""
    + "PORT(3) = x = mix(x + PORT(4));" * 9
    + '} } __attribute__((used, section(".vectors"))) void (*const vectors[])(void) = {reset};',
    "codec.c": "const char rare[3000] = {1, 2};"
    "int decode(int n, int is_plain) { return is_plain ? n : rare[n]; }",
    "fast.c": "void fast(void) { PORT(5) = 1; }",
}
MAKEFILE = """CC = clang-22
LD = {linker}
all: app boot
app: main.o fast.o libcodec.a ; $(FRONT) $(LD) -z noexecstack -T board.ld $^ -o $@
boot: boot.o ; $(FRONT) $(LD) -z noexecstack -T board.ld $^ -o $@
libcodec.a: codec.o ; rm -f $@; ar rcs $@ $^
%.o: %.c ; $(FRONT) $(CC) {target} -Os -w -c $< -o $@
"""


def make_project(root, linker):
    helpers.need("gcc"), helpers.need("arm-none-eabi-ld")
    boot = SOURCES["main.c"] + "int decode(int a, int b) { return a; } void fast(void) {}"
    project = projects.Project(root, SOURCES | {"board.ld": SCRIPT, "boot.c": boot})
    (root / "Makefile").write_text(
        MAKEFILE.format(linker=linker, target=NATIVE if linker == GCC else projects.CORTEX_M)
    )
    project.make()
    return project


@pytest.mark.slow
@pytest.mark.parametrize("linker", [GCC, "arm-none-eabi-ld"])
def test_each_image_gets_lto_and_rules_from_its_own_linker(tmp_path, linker):
    project = make_project(tmp_path / "a b", linker)
    size, place = project.size(), project.address("fast")
    printed = project.shrink("--binary=boot").stdout
    assert project.size() < size - 3000 and project.address("fast") == place
    assert b"LLD" not in (tested := project.binary.read_bytes())
    plan = index.read(str(project.plan))
    assert {entry.source for entry in plan.entries if entry.rules} == {"main.c", "boot.c"}
    assert f"app: {size:,} -> {project.size():,} bytes" in printed and "  boot: " in printed

    command = f"make -sB FRONT={helpers.LAUNCHER}"
    flags = {"binary": "app", "plan_path": "plan", "build_command": command, "cwd": project.root}
    env = {"COMPILER_OPT_PLAN": project.plan, "COMPILER_OPT_STRICT": 1}
    found = json.loads(helpers.tool("check", "--json", env=env, **flags).stdout)["plan"]
    assert found["used"] and found["rules"] and project.binary.read_bytes() == tested


@pytest.mark.slow
def test_plan_cmake_gives_the_bytes_that_were_tested(tmp_path):
    project = make_project(tmp_path, GCC)
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.19)
        set(CMAKE_SYSTEM_NAME Generic)
        set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
        project(app C)
        set(CMAKE_C_LINK_EXECUTABLE "{GCC} <LINK_FLAGS> <OBJECTS> -o <TARGET> <LINK_LIBRARIES>")
        add_library(codec codec.c)
        add_executable(app main.c fast.c)
        target_link_libraries(app codec)
        target_link_options(app PRIVATE -T${{CMAKE_SOURCE_DIR}}/board.ld)"""
    )
    words = [helpers.need("cmake"), "-GNinja", "-DCMAKE_C_COMPILER=clang-22"]
    words += [f"-DCMAKE_C_FLAGS={NATIVE} -Os -w"]
    helpers.run([*words, "-Bb"], cwd=tmp_path)
    flags = {"build_command": "cmake --build b --clean-first", "binary": "b/app"}
    assert "Or with: cmake" in project.shrink(gin=["Tune.share_for_extra_flags=0"], **flags).stdout
    assert "lto" in index.read(str(project.plan)).flags
    helpers.run([*words, "-Bc", f"-DCMAKE_PROJECT_INCLUDE={project.plan}/plan.cmake"], cwd=tmp_path)
    helpers.run(["cmake", "--build", "c"], cwd=tmp_path)
    assert (tmp_path / "c/app").read_bytes() == (tmp_path / "b/app").read_bytes()
    flags = {"build_command": "cmake --build c --clean-first", "binary": "c/app"}
    helpers.tool("check", plan_path="plan", cwd=tmp_path, **flags)


def test_a_missing_plugin_is_named_with_its_package(tmp_path):
    (tmp_path / "a.o").write_bytes(b"clang version 99.1.0" + lto_plugin.FAT_SECTION)
    with pytest.raises(Exception, match="Debian has it in llvm-99-linker-tools"):
        lto_plugin.for_inputs([str(tmp_path / "a.o")])
