"""A plan applies as it was measured, by every route, or says that it does not."""

import json
import os
import subprocess
import sys

import pytest

from compiler_opt.base import installing
from compiler_opt.llvm import objects, toolchain
from compiler_opt.shrink.flags import trial_builds
from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.check.test_check import check
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
HINT = "could not be read: check the path and its permissions, and then try again"
SOURCES = {
    "a.c": "extern const int verbose; int sink(int); void put(int);"
    "static const char help[900] = {1};"
    "static int wrap(int a, int b, int c, int d, int e, int f, int g, int h) {"
    "return sink(a + b + c + d) + sink(e + f + g + h) + sink(a * h); }"
    "int f(int x) { put(x); put(1); put(2); put(3); put(4); put(5);"
    "return verbose ? help[x] : wrap(1, 2, 3, 4, 5, 6, 7, x); }"
    "int g(int x) { put(x); put(6); put(7); put(8); put(9); return wrap(8, 7, 6, 5, 4, 3, 2, x); }",
    "main.c": "int f(int), g(int), (*volatile steps[])(int) = {f, g};"
    f'const char *volatile messages[] = {{"{HINT}", "file {HINT}"}};'
    "volatile int port; const int verbose = 0;"
    "void put(int a) { port = a; port = 1000; port = 2000; port = 3000; port = 4000; }"
    "__attribute__((noinline)) int sink(int x) { return port += x; }"
    "int main(int n, char **words) { return steps[n % 2](n) == *messages[n % 2]; }",
}
LAUNCHERS = [f"-DCMAKE_C_{tool}_LAUNCHER={helpers.LAUNCHER}" for tool in ("COMPILER", "LINKER")]


def shrink(command="make -sB", binary="app", **flags):
    flags = {"allow": "lto", "output_path": "plan", "gin": helpers.QUICK_SHRINK, **flags}
    helpers.invoke("shrink", build_command=command, binary=binary, **flags)
    return index.read("plan")


@pytest.fixture
def root(tmp_path, monkeypatch):
    (path := tmp_path / "a $x dir").mkdir()
    monkeypatch.chdir(path)
    return path


def cmake_project(root, lines, *defines):
    """Returns a function that builds in a directory, and gives all that CMake said."""
    projects.Project(root, SOURCES)
    (root / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(x C)\n{lines}"
    )

    def build(name, *more, **env):
        common = ["-DCMAKE_C_COMPILER=clang-22", "-DCMAKE_BUILD_TYPE=MinSizeRel", *defines]
        said = helpers.run([helpers.need("cmake"), "-B", name, *common, *more]).stderr
        return said + helpers.run(["cmake", "--build", name], env=env).stderr

    return build


def same_by_every_route(root, build, binary):
    tested = (root / "out" / binary).read_bytes()
    assert not build("a", f"-DCMAKE_PROJECT_INCLUDE={root}/plan/plan.cmake")
    assert not build("b", *LAUNCHERS, COMPILER_OPT_PLAN=root / "plan", COMPILER_OPT_STRICT=1)
    assert [(root / name / binary).read_bytes() for name in "ab"] == [tested] * 2
    assert check(root, binary=f"a/{binary}", plan_path="plan")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_a_unity_build_with_its_own_link_flags_and_crlf_in_its_plan(root, generator):
    lines = "add_executable(app a.c main.c spare.c)\n"
    lines += "set_source_files_properties(spare.c PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)\n"
    lines += "target_link_libraries(app -fuse-ld=lld -Wl,-O1 -Werror)"
    build = cmake_project(root, lines, "-G", generator, "-DCMAKE_UNITY_BUILD=ON")
    build("out")
    plan = shrink("cmake --build out --clean-first", "out/app")
    assert plan.has_rules and "merge-strings" in plan.flags
    for path in filter(os.path.isfile, (root / "plan").glob("[!.]*/**/*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for path in (root / "plan").glob("plan.*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    same_by_every_route(root, build, "app")
    included = f"-DCMAKE_PROJECT_INCLUDE={root}/plan/plan.cmake"
    assert "no target here builds" in build("c", included, "-DCMAKE_UNITY_BUILD=OFF")


@pytest.mark.slow
def test_a_library_keeps_its_plan_in_its_next_version(root):
    lines = "add_library(x SHARED a.c main.c)\nset_property(TARGET x PROPERTY VERSION ${RELEASE})"
    flags = (
        "-DCMAKE_C_FLAGS=-flto -fvisibility=protected",
        "-DCMAKE_SHARED_LINKER_FLAGS=-fuse-ld=lld",
    )
    build = cmake_project(root, lines, "-GNinja", "-DRELEASE=1.2.3", *flags)
    build("out")
    assert any(shrink("cmake --build out --clean-first", "out/libx.so").link("libx.so").effect)
    same_by_every_route(root, build, "libx.so")
    build("a", "-DRELEASE=1.2.4")
    build("b", "-DRELEASE=1.2.4", COMPILER_OPT_PLAN=root / "plan")
    assert [check(root, binary=f"{name}/libx.so.1.2.4", plan_path="plan")[0] for name in "ab"] == [
        0,
        0,
    ]


def test_rules_without_lto_are_left_out_of_a_build_with_it_and_another_project_is_named(root):
    build = cmake_project(root, "add_executable(app a.c main.c)")
    steps = (f"void step{n}(void) {{ {cases.BUSY * 3} PORT({n}) = 0; }}" for n in range(4))
    with (root / "a.c").open("a") as file:
        file.write("".join(steps) + "void all(void) { step0(), step1(), step2(), step3(); }")
    helpers.edit(root / "main.c", "return steps", "void all(void); all(); return steps")
    build("out")
    assert shrink("cmake --build out --clean-first", "out/app", allow="lld").has_rules
    included = f"-DCMAKE_PROJECT_INCLUDE={root}/plan/plan.cmake"
    lto = "-DCMAKE_C_FLAGS=-flto", "-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld"
    assert "rules are for a build without -flto" in " ".join(build("a", included, *lto).split())
    assert "without -flto" in build("b", *LAUNCHERS, *lto, COMPILER_OPT_PLAN=root / "plan")
    assert (root / "a/app").read_bytes() == (root / "b/app").read_bytes()
    helpers.edit(root / "CMakeLists.txt", "a.c main.c", "main.c out/CMakeFiles/app.dir/a.c.o")
    assert "no target here builds a.c" in build("c", included)


@pytest.mark.parametrize("linker", ["ld.lld-22", "lld-22 -flavor gnu"])
def test_a_direct_link_gets_its_flags_and_rules_and_says_when_they_are_damaged(root, linker):
    more = f"LD = {linker}\nown: a.o main.o ; $(LD) -e main $^ -o $@"
    project = projects.Project(root, SOURCES, "-Os -flto", more=more)
    plan = shrink("make -sB own", "own")
    tested, rules = (root / "own").read_bytes(), root / "plan" / plan.link("own").rules
    launched = "own", f"LD={helpers.LAUNCHER} {linker}".replace("$", "$$")
    assert not project.make(project.plan, *launched).stderr
    assert (root / "own").read_bytes() == tested
    project.make(project.plan, "own")
    status, found = check(root, binary="own", plan_path="plan")
    assert (status, "the rules for the link" in found["plan"]["not_applied"]) == (3, True)

    link = [helpers.LAUNCHER, "ld.lld-19", "-e", "main", "spare.o", "-o", "own"]
    helpers.run(["clang-22", "-c", "spare.c"]), helpers.need("ld.lld-19")
    assert "with lld 19" in helpers.run(link, env={"COMPILER_OPT_PLAN": project.plan}).stderr
    rules.write_text("<<<<<<< HEAD\n" + rules.read_text())
    assert "is not a rule" in helpers.run(link, env={"COMPILER_OPT_PLAN": project.plan}).stderr


def test_several_sources_in_one_command_get_flags_and_the_plan_is_fit_to_check_in(root):
    project = projects.Project(root, SOURCES, "-O2 -w", inputs="a.c main.c spare.c")
    flags = {"command": "make -sB TOKEN=hunter2", "test_command": f"'{root}/app' || PASS=hunter2"}
    assert shrink(**flags).flags
    tested, written = (
        project.binary.read_bytes(),
        list(filter(os.path.isfile, project.plan.rglob("*"))),
    )
    assert not project.make(project.plan).stderr
    assert project.binary.read_bytes() == tested
    for path in written:
        assert b"hunter2" not in path.read_bytes()
        assert ".search" in path.parts or os.fsencode(root.parent) not in path.read_bytes()
    git = [helpers.need("git"), "-c", "core.autocrlf=true"]
    helpers.run([*git, "init", "-q"]), helpers.run([*git, "add", "plan"])
    assert "result.json" not in helpers.run([*git, "ls-files"]).stdout
    shrink(**flags)
    assert not helpers.run([*git, "diff", "--stat"]).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag", ["-fsanitize=cfi -fno-sanitize-ignorelist", "-fwhole-program-vtables"]
)
def test_a_link_that_cannot_take_passes_is_shrunk(root, flag):
    shapes = "struct A { virtual int f() = 0; }; struct B : A { int f() override { return 1; } } b;"
    shapes += 'A *volatile a = &b; extern "C" __attribute__((used)) int call() { return a->f(); }'
    flags = f"-O2 -flto -fno-rtti -fvisibility=hidden {flag}"
    project = projects.Project(
        root, {**SOURCES, "shapes.cc": shapes}, flags, "-fuse-ld=lld -Werror"
    )
    project.make()
    before = project.size()
    shrink(test_command="./app")
    tested = project.binary.read_bytes()
    project.make(project.plan)
    assert (project.binary.read_bytes(), project.size() < before) == (tested, True)


@pytest.mark.slow
def test_a_build_that_hangs_loses_its_flag_and_its_programs_are_not_preloaded(
    root, monkeypatch, capsys
):
    monkeypatch.setattr(trial_builds, "_LEAST_SECONDS", 2)
    monkeypatch.setattr(trial_builds, "_PATIENCE", 4)
    source = (
        cases.STDIO
        + 'int main(void) {\n#ifdef __OPTIMIZE_SIZE__\nfor (;;) getenv("") && puts("");\n#endif\n'
    )
    source += 'return !!getenv("LD_PRELOAD"); }'
    projects.Project(root, {"main.c": source}, after="; ./app")
    assert {"Os", "Oz"}.isdisjoint(shrink(test_command="").flags)
    assert "-Os: dropped, since --build_command" in capsys.readouterr().out
    assert not helpers.processes_naming("./app")


def test_noload_is_not_counted_and_padding_hides_no_saving(root, capsys):
    sections = ".text : { *(.text*) . = ALIGN(4096); } > FLASH .stack (NOLOAD) : { . += 8K; } > RAM"
    sources = {
        "main.c": "void reset(void) { for (;;) PORT(0) = 1; }",
        "link.ld": projects.script(sections),
    }
    project = projects.Project(root, sources)
    shrink()
    assert project.address("spare") is None
    printed = capsys.readouterr().out
    assert "in all: 4,096 -> 4,096" in printed and "Less the padding" in printed
    assert [check(root, binary="app", max_size=size)[0] for size in (4095, 4096)] == [1, 0]


def test_an_empty_plan_is_not_offered(root, capsys):
    flags = "-Oz -fno-lto -fno-function-sections -Wl,--no-gc-sections"
    projects.Project(root, {"main.c": "int main(void) {}"}, flags)
    shrink(allow="relax")
    printed = capsys.readouterr().out
    assert "the plan is empty" in printed and "Apply" not in printed


def test_apples_numbers_are_not_llvms():
    apple, llvm = "Apple clang version 21.0.0 (clang-2100.0.1)", "Debian clang version 21.0.0 (1)"
    assert index.Index(apple, []).release != toolchain.release_name(llvm) == "21.0.0"


def test_the_marks_cost_no_stored_byte(root):
    project = projects.Project(root, SOURCES)
    shrink()
    marked = objects.sections(str(project.binary))
    record = helpers.read_json(project.plan / "plan.json") | {"marks": False}
    (project.plan / "plan.json").write_text(json.dumps(record))
    for script in project.plan.glob("marks/*"):
        script.write_text("/* */")
    project.make(project.plan)
    assert b"compiler_opt" not in project.binary.read_bytes()
    assert objects.sections(str(project.binary)) == marked


def test_without_the_training_stack_a_command_says_how_to_get_it(tmp_path):
    program = "import sys; sys.modules['tensorflow'] = None\n"
    program += "from compiler_opt.tools import main; main.main()"
    words = [sys.executable, "-c", program, "export", "--policy_path=builtin", "--output_path=out"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "-m pip install --no-deps tf-agents==" in done.stderr
    locked = (helpers.ROOT / "requirements.txt").read_text()
    pinned = [p for p in (*installing.PACKAGES, installing.WITHOUT_DEPENDENCIES) if "==" in p]
    assert [package for package in pinned if f"\n{package}" not in locked] == []
