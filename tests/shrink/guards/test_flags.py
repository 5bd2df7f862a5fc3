"""Each kind of wrong program that a flag can make, with real clang: it is seen, and repaired."""

import dataclasses

import pytest

from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.settings import Guards
from tests import helpers
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only


def trial_of(tmp_path, case, **options):
    project = projects.Project(tmp_path / "src", case.sources, **case.build)
    return project, projects.Trial(project, tmp_path, case.flags, **options)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_flag_that_breaks_the_program_is_seen_and_repaired(tmp_path, name):
    case = cases.CASES[name]
    project, trial = trial_of(tmp_path, case)
    shipped = case.fact(project)
    violations = trial.build()
    assert case.fact(project) != shipped, "the flag does no harm, so this case shows nothing"
    assert [v for v in violations if v.guard == case.guard and case.detail in v.detail], violations
    assert case.repair in trial.repair(violations)
    assert case.fact(project) == shipped


def test_the_allowance_for_the_stack_is_a_setting(tmp_path):
    case = cases.CASES["two large buffers that are used in turn"]
    for number, (limits, is_refused) in enumerate(
        [
            (Guards(stack_allowance_bytes=19000), True),
            (Guards(stack_allowance_bytes=21000), False),
            (Guards(stack_allowance_share=1.1), False),
        ]
    ):
        assert bool(trial_of(tmp_path / str(number), case, limits=limits)[1].build()) == is_refused


@pytest.mark.parametrize(("size", "is_refused"), [(32, False), (104, True)])
def test_firmware_may_take_64_bytes_more(tmp_path, size, is_refused):
    sources = {
        "main.c": "void first(void), second(void); void reset(void) { for (;;) first(), second(); "
        "}",
        "both.c": f"{cases.NOINLINE} void use(char *b) {{ PORT(0) = (unsigned)b; }}"
        f"void first(void) {{ char b[{size}]; use(b); }}"
        f"{cases.NOINLINE} void second(void) {{ char b[200]; use(b); }}",
        "link.ld": projects.script(cases.TEXT),
    }
    violations = trial_of(tmp_path, cases.Case("lto", "", "", "", sources))[1].build()
    assert [violation.guard for violation in violations] == (["stack"] if is_refused else [])


def test_a_function_to_keep_stays_out_of_lto(tmp_path):
    sources = {
        "main.c": "int part(int); int main(int count) { return part(count); }",
        "part.c": "int part(int n) { return n - 1; }",
    }
    project, trial = trial_of(tmp_path, cases.Case(cases.LTO, "", "", "", sources), keep=["^part$"])
    assert trial.repair(trial.build()) == ["left part.c out of LTO"]
    assert project.address("part") and not project.address("spare")


def test_constructors_that_share_nothing_may_change_places(tmp_path):
    sources = {
        f"{name}.cc": f"#include <string.h>\nchar {name}[999]; "
        f"static void *filled = memset({name}, 1, 999);"
        for name in "ab"
    }
    sources["main.cc"] = "extern char a[], b[]; int main(int count) { return a[count] - b[count]; }"
    build = {"more": "b.o: CFLAGS += -fno-lto"}
    assert not trial_of(tmp_path, cases.Case("lld lto", "", "", "", sources, build=build))[
        1
    ].build()


@pytest.mark.parametrize(
    ("hardening", "detail"),
    [
        ("-fsanitize=cfi-icall -fvisibility=hidden -flto", "without the check that it had"),
        ("-fsanitize=signed-integer-overflow", "checked by ubsan"),
    ],
)
def test_checks_that_the_compiler_added_must_stay(tmp_path, hardening, detail):
    source = "int twice(int n) { return 2 * n; } int (*volatile hook)(int) = twice;"
    source += "int main(int count) { return hook(count) + 1; }"
    flags = f"-Oz {hardening} -fno-sanitize-ignorelist $(shell cat extra)"
    build = {"flags": flags, "link": "-fuse-ld=lld -fno-sanitize-link-runtime"}
    sources = {
        "main.c": source,
        "extra": "",
        "report.c": "".join(
            f"void __ubsan_handle_{n}_overflow() {{}}" for n in ("add", "sub", "mul")
        ),
    }
    project, trial = trial_of(tmp_path, cases.Case("Os", "", "", "", sources, build=build))
    assert not trial.build()
    (project.root / "extra").write_text("-fno-sanitize=all")
    assert [v for v in trial.build() if v.guard == "hardening" and detail in v.detail]


def test_relocated_data_must_stay_read_only(tmp_path):
    sources = {"main.c": "int main(void) {}", "extra": "-Wl,-z,relro"}
    case = cases.Case("Oz", "", "", "", sources, build={"link": "$(shell cat extra)"})
    project, trial = trial_of(tmp_path, case)
    assert not trial.build()
    (project.root / "extra").write_text("-Wl,-z,norelro")
    assert "relocated data would no longer be read-only" in map(str, trial.build())


def test_an_export_must_stay(tmp_path):
    build = {"flags": "-Os -fPIC $(shell cat extra)", "link": "-shared"}
    project, trial = trial_of(tmp_path, cases.Case("Oz", "", "", "", {"extra": ""}, build=build))
    (project.root / "extra").write_text("-fvisibility=hidden")
    assert "checksum would no longer be exported" in map(str, trial.build())


def test_the_entry_must_stay(tmp_path):
    sources = {
        "main.c": "void other(void) { for (;;) PORT(1) = 1; } void reset(void) { for (;;) "
        "other(); }",
        "link.ld": projects.script(cases.TEXT),
    }
    project, trial = trial_of(tmp_path, cases.Case("Oz", "", "", "", sources))
    user = trial.builds.user
    command = f"{user.command} 'CC={project.compiler} -Qunused-arguments -Wl,-e,other'"
    trial.builds.user = dataclasses.replace(user, command=command)
    assert "reset would no longer be the entry" in map(str, trial.build())


def test_code_whose_frames_cannot_be_read_may_only_be_linked_differently(tmp_path):
    sources = {
        "main.c": "void __start(void) { PORT(0) = 1; } int work(int n) { return PORT(n) / 3; }"
    }
    build = {"flags": "--target=mips-linux-gnu -O2 -static", "link": "-nostdlib -fuse-ld=lld"}
    for flags, guards in (("Oz", [guarded_build.CANNOT_SEE]), ("sections gc-sections", [])):
        case = cases.Case(flags, "", "", "", sources, build=build)
        violations = trial_of(tmp_path / flags[:2], case)[1].build()
        assert [violation.guard for violation in violations] == guards
        assert all("frames can be read only for" in violation.detail for violation in violations)


@pytest.mark.parametrize("link", ["-s", "-Wl,-Map=own.map", "-Wl,--print-map", "-fuse-ld=gold"])
def test_another_binary_is_guarded_however_it_is_linked(tmp_path, link):
    case = cases.CASES["a constructor that LTO would run early"]
    more = f"other: clock.o serial.o main.o ; $(CC) $^ {link} -o $@\n"
    more += ".DEFAULT_GOAL = all\nall: app other"
    sources = {**case.sources, "app.c": "int main(void) {}"}
    build = {"inputs": "app.o clock.o serial.o", "more": more}
    project, trial = trial_of(tmp_path, case._replace(sources=sources, build=build))
    violations = trial.build()
    assert str(project.root / "other") in {violation.binary for violation in violations}
    trial.repair(violations)
    assert helpers.run([project.root / "other"]).stdout == "500"
    assert (project.root / "own.map").exists() == ("Map" in link)


@pytest.mark.parametrize(("body", "stays"), [("PORT(0) = 1;", False), ("reset();", True)])
def test_an_images_first_function_stays_if_it_could_start_the_program(tmp_path, body, stays):
    sources = {
        "first.c": f"void reset(void); void first(void) {{ {body} }}",
        "main.c": "void reset(void) { for (;;) PORT(1) = 1; }",
        "link.ld": projects.script(cases.TEXT),
    }
    assert bool(trial_of(tmp_path, cases.Case(cases.GC, "", "", "", sources))[1].build()) == stays


def test_the_allowance_for_a_turn_is_a_setting(tmp_path):
    limits = Guards(turn_allowance_bytes=64)
    assert not trial_of(tmp_path, cases.CASES["a recursion"], limits=limits)[1].build()


@pytest.mark.parametrize(
    ("turn", "was", "grown"),
    [
        ("push {r4, lr}; sub sp, #24 + MORE; bl walk; add sp, #24 + MORE; pop {r4, pc}", 32, 40),
        (".if MORE; push {r4, lr}; bl walk; pop {r4, pc}; .else; b.w next; .endif", 0, 8),
    ],
    ids=["a small turn", "a loop of tail calls"],
)
def test_a_turn_may_not_grow_by_a_few_bytes(tmp_path, turn, was, grown):
    code = f".thumb_func\nwalk: cbz r0, 1f; {turn}; 1: bx lr\n.thumb_func\nnext: b.w walk\n"
    sources = {
        "main.c": "void walk(int); void reset(void) { for (;;) walk(PORT(1)); }",
        "walk.S": f".syntax unified\n.global walk\n{code}",
        "more": "0",
        "link.ld": projects.script(cases.TEXT),
    }
    build = {"flags": "-O2 -DMORE=$(shell cat more)"}
    project, trial = trial_of(tmp_path, cases.Case("Oz", "", "", "", sources, build=build))
    assert not trial.build()
    (project.root / "more").write_text("8")
    details = [violation.detail for violation in trial.build()]
    assert f"would take {grown} bytes of stack for each turn of a recursion, not {was}" in details


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_function_whose_stack_is_unknown_is_held_as_shipped(tmp_path, is_compiled):
    sources = {
        "main.c": "void on(int); int count(int n) { return PORT(n) / 3; }"
        "void reset(void) { on(PORT(9)); }",
        "link.ld": projects.script(cases.TEXT),
    }
    if is_compiled:
        sources["on.c"] = (
            'int count(int); void on(int top) { __asm__ volatile("mov sp, %0" : : "r"(top));'
            "for (int n = 0; n < 8; n++) PORT(n) = count(n); }"
        )
    else:
        sources["on.S"] = ".syntax unified\n.global on\n.thumb_func\non: mov sp, r0; bl count; b ."
    project, trial = trial_of(tmp_path, cases.Case("Oz", "", "", "", sources))

    def instructions():
        return project.disassembly("--disassemble-symbols=on").count("\n")

    shipped, violations = instructions(), trial.build()
    assert any("cannot be followed: `mov sp, r0`" in v.detail for v in violations) == is_compiled
    assert bool(trial.repair(violations)) == is_compiled and instructions() == shipped
