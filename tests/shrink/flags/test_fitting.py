"""A firmware that no longer fits, and one whose script takes up a saving."""

import pytest

from compiler_opt.binary import stored_sections
from compiler_opt.builds import overflow
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
MAIN = {"main.c": "void reset(void) { for (;;) PORT(0) = PORT(1); }"}
SECTIONS = """ENTRY(reset) SECTIONS { .text : { *(.text*) *(.rodata*) } > FLASH
    /DISCARD/ : { *(.ARM.exidx*) } }"""


def board(root, length, link=""):
    memory = f"MEMORY {{ /* FLASH : o = 0, l = 1M */ FLASH (rx) : org = 0, len = {length}\n }}"
    sources = MAIN | {"link.ld": f"INCLUDE memory.ld\n{SECTIONS}", "board/memory.ld": memory}
    return projects.Project(root, sources, "-O2 -Lboard", link)


@pytest.mark.slow
@pytest.mark.parametrize("linker", ["ld.lld-22", "arm-none-eabi-ld"])
def test_a_plan_makes_it_fit_and_only_then_is_it_run(tmp_path, linker):
    project = board(tmp_path, 64, f"--ld-path={helpers.need(linker)}")
    test = "test $(llvm-size-22 app | awk 'NR == 2 {print $1}') -le 64 || touch ran_too_large"
    printed = project.shrink(test_command=f"{test}; touch ran", allow=None).stdout
    assert "too large for FLASH. With the plan it fits." in printed
    assert (tmp_path / "ran").exists() and not (tmp_path / "ran_too_large").exists()
    project.make(project.plan)
    command = f"make -sB 'CC={helpers.LAUNCHER} clang-22'"
    flags = {"binary": "app", "plan_path": "plan", "build_command": command}
    helpers.tool("check", cwd=tmp_path, env={"COMPILER_OPT_PLAN": project.plan}, **flags)


def test_it_says_what_is_still_missing_and_leaves_nothing_to_flash(tmp_path):
    project = board(tmp_path, 4)
    said = project.shrink(ok=False, allow=None, time_budget="10s").stderr
    assert "error: with the plan in plan, app is " in said and "bytes too large for FLASH" in said
    assert not project.binary.exists()


def test_each_linkers_words_are_understood():
    assert overflow.reported(
        "ld.lld: error: section '.a' will not fit in region 'ROM': overflowed by 278 bytes\n"
        "ld.lld: error: section '.b' will not fit in region 'ROM': overflowed by 1284 bytes\n"
        "arm-none-eabi-ld: region `RAM' overflowed by 1 byte\n"
    ) == {"ROM": 1284, "RAM": 1}


@pytest.mark.slow
def test_alignment_that_takes_up_the_saving_is_named(tmp_path):
    script = ".text : { *(.text*) } > FLASH .late : ALIGN(0x1000) { KEEP(*(.late)) } > FLASH"
    sources = MAIN | {"late.c": '__attribute__((used, section(".late"))) const int late = 1;'}
    project = projects.Project(tmp_path, sources | {"link.ld": projects.script(script)})
    printed = project.shrink(allow=None).stdout
    stored = stored_sections.of(str(project.binary))
    assert (stored.span, stored.aligned) == (0x1004, ".late")
    assert "4,100 -> 4,100 bytes" in printed
    assert f"aligns .late, so about {stored.content - 4:,} more bytes must go" in printed
