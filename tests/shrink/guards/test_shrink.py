"""How `shrink` and `check` use the guards, and where a plan's flags go."""

import json

import pytest

from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.check.test_check import check
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
MAIN = cases.STDIO + (
    "unsigned checksum(const unsigned char *, int); int helper(int);"
    'int main(int count, char **words) { printf("%u", checksum(*words, count - 1) '
    "+ helper(count)); }"
)
HELPER = "static int twice(int n) { return 2 * n; } int helper(int n) { return twice(n) + 1; }"
SHORT = "14s"  # Enough for the flags.


@pytest.mark.slow
def test_choices_stay_and_probes_and_other_programs_get_no_flag(tmp_path):
    sources = {"main.c": MAIN, "helper.c": HELPER, "hot.c": "int hot(void) { return 1; }"}
    sources |= {"vendor/lib.c": "int lib(void) { return 2; }", "native.c": "int native;"}
    more = "hot.o: CFLAGS += -O3\nnative.o: CFLAGS += -fno-lto\nmain.o: config.h\n"
    more += "config.h: ; $(CC) -O2 probe.c -o probe 2>/dev/null; echo $$? >$@\n"
    more += "tool: tool.o helper.o ; $(CC) $^ -o $@"
    project = projects.Project(tmp_path, sources, link="-Wl,--no-gc-sections", more=more)
    (tmp_path / "probe.c").write_text("void missing(); void (*wanted)() = missing; int main() {}")
    (tmp_path / "tool.c").write_text("int helper(int); int main(void) { return helper(1) - 3; }")
    assert "matches no source" in project.shrink("--leave=nothing*", ok=False).stderr
    printed = project.shrink("--leave=vendor", time_budget=SHORT).stdout
    assert "hot.o: it is built with -O3" in printed
    assert "--no-gc-sections" in project.trials()["sections gc-sections"]["reason"]

    project.make(None, "app", "tool")
    shipped = {
        name: (tmp_path / name).read_bytes() for name in ("vendor/lib.o", "tool.o", "config.h")
    }
    project.make(project.plan, "app", "tool")
    assert {name: (tmp_path / name).read_bytes() for name in shipped} == shipped
    objects = [path for path in tmp_path.glob("*.o") if path.read_bytes().startswith(b"BC")]
    assert {path.name for path in objects} == {"main.o", "helper.o", "spare.o"}
    assert project.address("hot") and project.address("lib")
    helpers.run([tmp_path / "tool"])


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["Ninja", "Ninja Multi-Config"])
def test_a_plan_does_nothing_in_another_configuration_and_says_so_once(tmp_path, generator):
    version = '__attribute__((used)) static const char version[] = "@(#)4.2";'
    sources = {"main.c": MAIN + version, "helper.c": HELPER, "tool.c": MAIN, "all.h": cases.STDIO}
    project = projects.Project(tmp_path, sources)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(app C)\n"
        "add_library(parts STATIC helper.c spare.c)\n"
        "target_precompile_headers(parts PRIVATE all.h)\n"
        "add_executable(app main.c)\nadd_executable(tool tool.c)\n"
        "target_link_libraries(app parts)\ntarget_link_libraries(tool parts)"
    )

    def binary(name, kind):
        return tmp_path / name / (kind if "Multi" in generator else "") / "app"

    def build(name, kind, *defines, **env):
        defines = [f"-DCMAKE_{d}" for d in ("C_COMPILER=clang-22", f"BUILD_TYPE={kind}", *defines)]
        defines.append(f"-DCMAKE_C_FLAGS=-ffile-prefix-map={tmp_path}/{name}=.")
        cmake, options = helpers.need("cmake"), {"cwd": tmp_path, "env": env}
        said = helpers.run([cmake, "-G", generator, "-B", name, *defines], **options).stdout
        said += helpers.run([cmake, "--build", name, "--config", kind], **options).stdout
        return binary(name, kind).read_bytes(), said.count("does nothing in this one")

    debug = build("debug", "Debug")[0]
    build("release", "Release")
    command = "cmake --build release --config Release --clean-first --target app"
    project.shrink(build_command=command, binary=binary("release", "Release"), time_budget="30s")
    assert "lto" in index.read(str(project.plan)).flags
    tested = binary("release", "Release").read_bytes()
    assert b"@(#)4.2" in tested
    included = f"PROJECT_INCLUDE={project.plan}/plan.cmake"
    launched = [f"C_{tool}_LAUNCHER={helpers.LAUNCHER}" for tool in ("COMPILER", "LINKER")]
    assert build("a", "Release", included) == (tested, 0)
    assert build("b", "Release", *launched, COMPILER_OPT_PLAN=project.plan) == (tested, 0)
    assert build("c", "Debug", included) == (debug, generator == "Ninja")
    assert build("d", "Debug", *launched, COMPILER_OPT_PLAN=project.plan) == (debug, 1)

    flags = {"binary": binary("a", "Release"), "plan_path": "plan"}
    flags["build_command"] = "cmake --build a --config Release --clean-first"
    assert check(tmp_path, **flags)[1]["plan"]["broken_guards"] == []
    helpers.edit(tmp_path / "main.c", "version[]", "stamp[]")
    status, found = check(tmp_path, **flags)
    assert (status, found["plan"]["broken_guards"][0]["function"]) == (3, "stamp")


@pytest.mark.slow
def test_neither_a_stored_trial_nor_an_earlier_plan_escapes_the_guards(tmp_path):
    sections = ".text : { KEEP(*(.vectors)) *(.text*) } > FLASH"
    sources = {
        "main.c": f"void part(int n) {{ {cases.BUSY} PORT(n) = PORT(9) / n; {cases.BUSY} }}"
        "void reset(void) { for (;;) part(3); }"
        '__attribute__((used, section(".vectors"))) void *const v[] = {(void *)0x20001000, reset};',
        "link.ld": projects.script(sections),
    }
    project = projects.Project(tmp_path, sources, "-Oz -fno-lto")
    project.shrink()
    assert index.read(str(project.plan)).has_rules
    helpers.edit(tmp_path / "link.ld", "KEEP(*(.vectors))", "*(.vectors)")
    launched = f"make -sB 'CC={helpers.LAUNCHER} clang-22'"
    flags = {"binary": "app", "plan_path": "plan", "build_command": launched}
    status, found = check(tmp_path, {"COMPILER_OPT_PLAN": project.plan}, **flags)
    assert (status, "roots" in json.dumps(found["plan"]["broken_guards"])) == (3, True)

    assert "It will be replaced" in project.shrink(time_budget="0.1s").stderr
    printed = project.shrink().stdout
    project.make(project.plan)
    assert cases.image(project)[:4] == (0x20001000).to_bytes(4, "little")
    assert project.address("spare") is None
    assert "bytes:\n  kept v (" in printed


@pytest.mark.slow
def test_rules_that_each_add_little_do_not_add_up_to_much_stack(tmp_path):
    layers = "".join(
        f"void note{n}(void) {{ char b[48]; fill(b, {n}); touch(b); fill(b, 99); touch(b); }}"
        f"{cases.NOINLINE} void layer{n}(void) {{ note{n}(); layer{n + 1}(); sink++; }}"
        for n in reversed(range(30))
    )
    sources = {
        "gauge.c": cases.GAUGE + "void fill(char *b, int n) { *b = n; }",
        "main.c": f"{cases.USES_GAUGE} void fill(char *, int); void layer30(void) {{ touch(0); }} "
        f"{layers}"
        "int main(void) { layer0(); report(1); }",
    }
    project = projects.Project(
        tmp_path, sources, "-Oz -fno-lto -ffunction-sections", "-Wl,--gc-sections"
    )
    project.make()
    before = int(project.output())
    assert "The stack guard refused" in project.shrink().stdout
    assert int(project.output()) <= before + 256


def test_a_rule_leaves_placed_code_canaries_and_secrets_alone(tmp_path):
    body = "{ char b[16]; use(b); PORT(__COUNTER__) = 1;" + cases.BUSY + "use(b); }"
    sources = {
        "main.c": "void use(char *);"
        + "".join(
            f"void {name}(void) {body}"
            for name in ("placed", "guarded", "wipe_key", "free_one", "lent")
        )
        + "".join(
            f"{cases.NOINLINE} void call_{name}(void) {{ char b[8]; use(b); {name}(); }}"
            for name in ("placed", "wipe_key", "free_one")
        )
        + f"{cases.NOINLINE} __attribute__((no_stack_protector)) void bare(void) {{ guarded(); "
        "PORT(9) = 2; }"
        f"{cases.NOINLINE} void plain(void) {{ lent(); PORT(9) = 3; }}"
        "void reset(void) { for (;;) call_placed(), call_wipe_key(), call_free_one(), bare(), "
        "plain(); }",
        "use.c": "unsigned __stack_chk_guard; void __stack_chk_fail(void) { for (;;); }"
        "void use(char *b) { PORT(0) = (unsigned)b; }",
        "link.ld": projects.script(
            f".ram : {{ *(.text.placed) }} > RAM AT> FLASH {cases.TEXT} .bss : {{ *(.bss*) }} > RAM"
        ),
    }
    flags = "-Oz -fno-lto -ffunction-sections -fstack-protector-strong -mno-outline"
    project = projects.Project(tmp_path, sources, flags, "-Wl,--gc-sections")
    done = project.shrink()
    assert "Taking out the rules" not in done.stderr, "the search itself should have seen them"
    assert project.address("free_one") is None
    assert all(map(project.address, ("placed", "guarded", "wipe_key", "lent")))


def test_a_plan_drops_its_passes_from_a_link_that_has_gained_cfi(tmp_path):
    source = "int right(int n) { return n; } long wrong(long n, long m) { return 0; }"
    source += "int (*volatile hook)(int) = right;"
    source += "int main(void) { hook = (void *)wrong; return hook(0); }"
    flags = "-Oz -flto=thin -fvisibility=hidden -fuse-ld=lld"
    more = "%.o: CFLAGS += $(HARDEN)"
    project = projects.Project(tmp_path, {"main.c": source}, flags, more=more)
    link = {"binary": "app", "lto": "thin", "passes": "forceattrs,thinlto<O2>", "rules": "app.csv"}
    project.plan.mkdir()
    (project.plan / "app.csv").write_text("right,function-inline-cost=100000\n")
    record = {"format_version": 3, "compiler": "", "keep": [], "dropped": [], "modules": []}
    (project.plan / "plan.json").write_text(json.dumps(record | {"links": [link]}))
    said = project.make(project.plan, "HARDEN=-fsanitize=cfi-icall -fno-sanitize-ignorelist").stderr
    assert project.output() == "status -4"
    assert "would drop its CFI checks" in said
