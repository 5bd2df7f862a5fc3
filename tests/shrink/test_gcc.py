"""`shrink` on builds by gcc, from the search to each way of applying the plan."""

import json
import re
import shutil
import time

import pytest

from compiler_opt import errors
from compiler_opt.builds import gcc_commands
from compiler_opt.shrink.gcc_search import choices, units
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.plan import index, scope
from tests import helpers
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
WITH_OPTIONS = ["Tune.share_for_extra_flags=0"]
# At -Os gcc copies the ends of `classify`, and gives each variable an address of its own.
WORK = """int low, high, count, total, last; int pick(int); void note(int);
void track(int v) { if (v < low) low = v; if (v > high) high = v; count++; total += v; last = v; }
int spread(void) { return (high - low) * count + total - last; }
int classify(int a, int b) { int kind = 0;
  if (a > 3) kind = pick(a); else if (b > 4) kind = 2; else note(a);
  if (kind == 2) note(b); note(a + b); note(a - b);
  if (a > 3) note(kind); return pick(kind + b); }
int scan(const char *text, int n) { int sum = 0;
  for (int i = 0; i < n; i++) { if (text[i] == 'a') sum += pick(1000 + n); else note(70000); }
  return sum; }
"""
HOOKS = """volatile int seen; __attribute__((noipa)) int pick(int n) { return n + seen; }
__attribute__((noipa)) void note(int n) { seen ^= n; }"""
USES = "void track(int); int spread(void), classify(int, int), scan(const char *, int);"
RUN = 'for (int i = 0; i < 9; i++) track(classify(i, 9 - i) + scan("banana", i % 6));'
NATIVE = {
    "main.c": f'#include <stdio.h>\n{USES} int main(void) {{ {RUN} printf("%d", spread()); }}',
    "work.c": WORK,
    "hooks.c": HOOKS,
}


def options_of(project):
    return index.read(str(project.plan)).scope.gcc_options


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """With the binary that was tested. Its work is in a static library."""
    more = "libwork.a: work.o ; rm -f $@; ar rcs $@ $^"
    root, inputs = tmp_path_factory.mktemp("gcc") / "a b", "main.o hooks.o spare.o libwork.a"
    twin = WORK[WORK.index("int scan") :].replace("scan", "twin")
    sources = NATIVE | {"hooks.c": f"{HOOKS} {twin}"}
    sources["main.c"] = f"int twin();\n{NATIVE['main.c']}".replace(
        "spread())", 'spread() + twin("a", 1))'
    )
    project = projects.Project(root, sources, "-O2 -g -Werror", inputs=inputs, more=more, gcc=True)
    project.make()
    project.shipped, test = project.size(), f'[ "$(./app)" = {project.output()} ]'
    flags = {
        "allow": None,
        "leave": "main.c",
        "keep": "^twin$",
        "gin": WITH_OPTIONS,
        "test_command": test,
    }
    project.printed = project.shrink(**flags).stdout
    project.tested = project.binary.read_bytes()
    return project


def checked(project, **flags):
    flags |= {"binary": "app", "plan_path": "plan", "cwd": project.root}
    return json.loads(helpers.tool("check", "--json", **flags).stdout)["plan"]


@pytest.mark.slow
def test_options_save_bytes_on_top_of_the_flags(native):
    result = helpers.read_json(native.plan / "result.json")
    shipped, free, *_, last = (step["text"] + step["data"] for step in result["steps"])
    assert native.shipped == shipped > free > last
    assert {row["module"] for row in result["options"]} == {"work.c"}
    assert "scan" in " ".join(options_of(native)), "so its twin is spared only by --keep"
    assert "LLVM" not in native.printed


@pytest.mark.slow
def test_the_launcher_gives_the_tested_bytes_in_silence_and_check_sees_that(native):
    assert not native.make(native.plan).stderr
    assert native.binary.read_bytes() == native.tested
    env = {"COMPILER_OPT_PLAN": native.plan}
    found = checked(native, build_command=f"make -sB CC='{helpers.LAUNCHER} gcc'", env=env)
    assert found["used"] and found["broken_guards"] == []
    native.make(None, "work.o")
    helpers.run(["make", "-s", f"CC={helpers.LAUNCHER} gcc"], cwd=native.root, env=env)
    assert checked(native, ok=False)["not_applied"] == ["the flags for work.c"]


@pytest.mark.slow
def test_plain_flags_give_the_tested_size(native):
    plan = index.read(str(native.plan))
    own = (
        f"{s.object}: CFLAGS += {' '.join(scope.for_compile(plan.flags, [s]))}"
        for s in plan.scope.sources
    )
    (native.root / "plain.mk").write_text("\n".join(["include Makefile", *own]))
    native.make(None, "-f", "plain.mk", "CC=gcc -Wl,--gc-sections")
    last = helpers.read_json(native.plan / "result.json")["steps"][-1]
    assert native.size() == last["text"] + last["data"]


@pytest.mark.slow
def test_another_release_gets_the_flags_without_the_options(native, tmp_path):
    shutil.copytree(native.plan, plan := tmp_path / "plan")
    text = (plan / "plan.json").read_text()
    (plan / "plan.json").write_text(re.sub(r'"gcc": "[\d.]+"', '"gcc": "12.0.1"', text))
    assert native.make(plan).stderr.count("from gcc 12.0.1") == 1
    free = helpers.read_json(native.plan / "result.json")["steps"][1]
    assert native.size() == free["text"] + free["data"]


@pytest.mark.slow
@pytest.mark.parametrize("word", ["-fplugin=evil.so", "-fdisable-rtl-reload=f", "-fshort-enums"])
def test_a_plan_holds_no_option_but_ours(native, tmp_path, word):
    record = helpers.read_json(native.plan / "plan.json")
    record["scope"]["sources"][0]["options"] = [word]
    (tmp_path / "plan.json").write_text(json.dumps(record))
    with pytest.raises(errors.PlanError, match="not an option of gcc's"):
        index.read(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("lto", ["", "-flto"])
def test_plan_cmake_gives_a_firmware_the_tested_bytes(tmp_path, lto):
    helpers.need("arm-none-eabi-gcc"), helpers.need("ninja")
    sections = f"{cases.TEXT} .bss : {{ *(.bss*) }} > RAM"
    stays = WORK.replace("\nint ", "\n__attribute__((noinline)) int ") if lto else WORK
    (tmp_path / "work.c").write_text(f"{stays} void reset(void) {{ {RUN} note(spread()); }}")
    (tmp_path / "hooks.S").write_text(
        ".globl pick, note\n.thumb_func\npick:\n.thumb_func\nnote: bx lr\n"
    )
    (tmp_path / "link.ld").write_text(projects.script(sections))
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.19)
        set(CMAKE_SYSTEM_NAME Generic)
        set(CMAKE_C_COMPILER arm-none-eabi-gcc)
        set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
        project(app C ASM)
        set(flags -mcpu=cortex-m3 -Os -ffunction-sections -fdata-sections {lto})
        add_executable(app work.c hooks.S)
        target_compile_options(app PRIVATE ${{flags}})
        target_link_options(app PRIVATE ${{flags}} -nostdlib -T ${{CMAKE_SOURCE_DIR}}/link.ld)"""
    )
    helpers.run(["cmake", "-GNinja", "-Bbuild"], cwd=tmp_path)
    flags = {"binary": "build/app", "output_path": "plan", "time_budget": "1m", "gin": WITH_OPTIONS}
    helpers.tool("shrink", build_command="cmake --build build --clean-first", cwd=tmp_path, **flags)
    steps = helpers.read_json(tmp_path / "plan/result.json")["steps"]
    assert steps[-1]["text"] < steps[1]["text"]

    include = f"-DCMAKE_PROJECT_INCLUDE={tmp_path}/plan/plan.cmake"
    assert not helpers.run(["cmake", "-GNinja", "-Bout", include], cwd=tmp_path).stderr
    assert "note" not in helpers.run(["ninja", "-Cout"], cwd=tmp_path).stdout
    assert (tmp_path / "out/app").read_bytes() == (tmp_path / "build/app").read_bytes()
    command = "cmake --build out --clean-first"
    helpers.tool("check", binary="out/app", plan_path="plan", build_command=command, cwd=tmp_path)
    assert not list(tmp_path.rglob("*lto_wrapper_args"))


@pytest.mark.slow
def test_what_fails_the_tests_is_dropped_and_the_rest_stays(native, tmp_path):
    """It goes on from the plan, whose most useful setting the tests now object to."""
    rows = helpers.read_json(native.plan / "result.json")["options"]
    worst = max(rows, key=lambda row: row["saved"])["option"]
    shutil.copytree(native.root, root := tmp_path / "copy")
    test = f'./app && ! grep -qse {worst} "$COMPILER_OPT_PLAN/plan.json"'
    flags = {"build_command": "make -sB", "binary": "app", "output_path": "plan"}
    helpers.tool("shrink", test_command=test, time_budget="1m", gin=WITH_OPTIONS, cwd=root, **flags)
    assert worst not in (root / "plan/plan.json").read_text()
    assert index.read(str(root / "plan")).scope.gcc_options
    refusals = helpers.read_json(root / "plan/result.json")["refusals"]
    assert {(row["guard"], row["callee"]) for row in refusals} == {("tests", worst)}


def test_a_hot_function_keeps_its_file_as_it_is_built(tmp_path):
    project = projects.Project(tmp_path, NATIVE, gcc=True)
    project.shrink(hot="^scan$", allow=None)
    sources = index.read(str(project.plan)).scope.sources
    assert [(s.source, s.hot) for s in sources if "level" in s.without] == [("work.c", ("scan",))]


@pytest.mark.slow
def test_each_compiler_of_a_mixed_build_gets_its_own_flags(tmp_path):
    more = f"work.o: override CC = $(FRONT) {helpers.need('gcc')}"
    project = projects.Project(tmp_path, NATIVE, more=more)
    project.make()
    expected = project.output()
    project.shrink(test_command=f'[ "$(./app)" = {expected} ]')
    plan, tested = index.read(str(project.plan)), project.binary.read_bytes()
    by_gcc = [source for source in plan.scope.sources if source.gcc]
    assert [(each.source, each.without) for each in by_gcc] == [("work.c", ("lto",))]
    assert {"Oz", "lto"} <= {*plan.flags}
    project.make(project.plan, f"FRONT={helpers.LAUNCHER}")
    assert project.binary.read_bytes() == tested


def test_one_command_may_compile_and_link(tmp_path):
    inputs = "main.c work.c hooks.c spare.c"
    project = projects.Project(tmp_path / "src", NATIVE, inputs=inputs, gcc=True)
    trial = projects.Trial(project, tmp_path, "Os sections gc-sections lto")
    size, expected = project.size(), project.output()
    assert len(trial.reach.compiles) == 4
    trial.repair(trial.build())
    assert project.size() < size and project.output() == expected and not project.address("spare")


@pytest.mark.parametrize(
    "name",
    [
        "code that a script puts in RAM by its archive",
        "a header that a later step patches",
        "a version string that is marked used",
        "a constructor that LTO would run early",
        "a buffer whose caller opts out of canaries",
        "a key that is wiped before it is freed",
        "a recursion whose helper a lower level no longer inlines",
    ],
)
def test_a_flag_that_breaks_the_program_is_seen_and_repaired(tmp_path, name):
    case = cases.CASES[name]
    project = projects.Project(tmp_path / "src", case.sources, gcc=True, **case.build)
    trial = projects.Trial(project, tmp_path, case.flags)
    shipped, violations = case.fact(project), trial.build()
    assert case.fact(project) != shipped, "the flag does no harm, so this case shows nothing"
    assert case.guard in {violation.guard for violation in violations}
    assert not [violation for violation in violations if "version" in violation.detail]
    trial.repair(violations)
    assert case.fact(project) == shipped


@pytest.mark.parametrize(("pattern", "is_refused"), [("*(.bss)", False), ("*main.o(.bss)", True)])
def test_variables_may_join_those_that_a_script_gathers(tmp_path, pattern, is_refused):
    """The script names no section of a single variable, so the linker had placed those."""
    sources = {
        "main.c": "int a, b; void reset(void) { a = PORT(0) + b++; }",
        "link.ld": projects.script(f"{cases.TEXT} .bss : {{ {pattern} }} > RAM"),
    }
    project = projects.Project(tmp_path / "src", sources, "-Os -fdata-sections", gcc=True)
    trial = projects.Trial(project, tmp_path, "")
    options = {str(project.root / "main.o"): ("-fno-data-sections",)}
    plan = trial.builds.plan_of((), trial.reach.scope(set(), (), options))
    violations = trial.builds.violations(
        trial.builds.with_flags((), plan), guarded_build.PlanFacts()
    )
    assert {violation.name for violation in violations} == ({"a", "b"} if is_refused else set())


def test_rules_give_a_function_its_frame_back_and_the_option_stays(tmp_path):
    grows = "int first, second; int held(int x) { first = 1; note(0); second = 2; return x; }"
    sources = {
        "work.c": f"{WORK} {grows}",
        "main.c": f"{USES} {HOOKS} int held(int); void reset(void) {{ {RUN} held(spread()); }}",
        "link.ld": projects.script(f"{cases.TEXT} .bss : {{ *(.bss*) }} > RAM"),
    }
    project = projects.Project(tmp_path / "src", sources, "-Os -fdata-sections", gcc=True)
    trial = projects.Trial(project, tmp_path, "")
    steps = [step for step in trial.reach.compiles.values() if step.source.endswith("work.c")]
    (unit,) = units.of(steps, trial.builds.shipped, trial.reach.named, str(tmp_path), 1)
    chosen = choices.Choices(unit, choices.Care(set(), set(), (), True, 64, 0), choices.State())
    chosen.start(60)
    assert chosen.try_options(["-fno-data-sections"], 60) > 0

    def frame(words):
        return unit.weigh(words, 60).shapes["held"].frame

    assert frame(chosen.words) > frame([])
    assert chosen.mend({"held"}, time.monotonic() + 60)
    assert frame(chosen.words) == frame([]) and "-fno-data-sections" in chosen.words
    assert chosen.saved > 0


def test_a_call_within_a_file_takes_no_address(tmp_path):
    source = f"{cases.NOINLINE} static int twice(volatile int n) {{ return 2 * n; }}"
    sources = {"main.c": f"{source} int main(int n) {{ return twice(n) + twice(1); }}"}
    project = projects.Project(tmp_path / "src", sources, "-Os -ffunction-sections", gcc=True)
    graph = projects.Trial(project, tmp_path, "").builds.shipped.side(str(project.binary)).graph
    assert [function.is_taken for function in graph.named["twice"]] == [False]


def test_extract_says_that_it_needs_clang(tmp_path):
    project = projects.Project(tmp_path, NATIVE, gcc=True)
    flags = {"build_command": "make -sB", "binary": "app", "output_dir": "corpus"}
    assert "always clang's" in helpers.error_of("extract", cwd=project.root, **flags)


def test_a_command_is_cut_into_its_sources():
    words = "g++ -MF a.c -I b.c -include c.c d.c -x c e.txt -xnone f.S g.o -oapp -l h.c".split()
    command = gcc_commands.parse("/src", words)
    assert [(source, own[1]) for source, _, own in command.sources()] == [
        ("/src/d.c", "-xc++"),
        ("/src/e.txt", "-xc"),
    ]
    assert command.output == "/src/app" and "a.c" in command.flags and "g.o" not in command.flags


def test_an_option_that_the_build_sets_or_that_would_do_nothing_is_not_tried(tmp_path):
    flags = "-Os -fthread-jumps -fno-tree-sink --param uninlined-function-insns=3"
    project = projects.Project(tmp_path / "src", NATIVE, flags, gcc=True)
    found = choices.available([*projects.Trial(project, tmp_path, "").reach.compiles.values()][0])
    assert {"-fno-caller-saves", "--param=case-values-threshold=8", "tree-fre3"} <= found
    unwanted = {"-fno-thread-jumps", "--param=uninlined-function-insns=8", "-fno-section-anchors"}
    assert found.isdisjoint({*unwanted, "-fno-data-sections", "tree-sink1"})
