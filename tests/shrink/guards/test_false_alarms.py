"""What is safe is not refused, and a repair costs a function and not its file."""

import dataclasses

import pytest

from compiler_opt.shrink.flags import repairs
from compiler_opt.shrink.guards.repair import Fix, Repair
from tests import helpers
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
STEPS = {
    "main.c": "unsigned step(unsigned, int);"
    "void reset(void) { for (;;) PORT(0) = step(PORT(1), 0); }",
    "step.c": "unsigned step(unsigned x, int n) { while (n--) x = x * 7 / (n + 3); return x + 1; }",
}


def test_functions_that_a_script_leaves_to_the_linker_are_not_placed(tmp_path):
    sources = STEPS | {"link.ld": projects.script(".text : { *(.text) } > FLASH")}
    project = projects.Project(tmp_path / "src", sources, "-Os -ffunction-sections")
    assert not projects.Trial(project, tmp_path, f"Oz {cases.LTO}").build()
    assert project.address("step") is None


def test_a_variable_may_not_leave_what_start_up_code_copies(tmp_path):
    sources = {
        "main.c": "volatile int own = 5; extern volatile int a, b, c;"
        "void reset(void) { for (;;) own += a + b + c; }",
        "others.c": "volatile int a = 1, b = 2, c = 3;",
        "link.ld": projects.script(f"{cases.TEXT} .data : {{ *(.data) }} > RAM AT> FLASH"),
    }
    more = "others.o: CFLAGS += -fdata-sections"
    project = projects.Project(tmp_path / "src", sources, more=more)
    violations = projects.Trial(project, tmp_path, "sections").build()
    assert "own would move from .data to .data.*" in map(str, violations)


def test_a_wrapped_call_may_be_worked_out_at_build_time(tmp_path):
    sources = {
        "main.c": "unsigned ratio(unsigned, unsigned);void reset(void) { PORT(0) = ratio(96, 8); }",
        "ratio.c": "unsigned ratio(unsigned a, unsigned b) { return a / b; }",
        "divide.S": ".globl __wrap___aeabi_uidiv\n.thumb_func\n__wrap___aeabi_uidiv: bx lr\n",
        "link.ld": projects.script(cases.TEXT),
    }
    flags, link = "-Os --target=thumbv6m-none-eabi -mcpu=cortex-m0", "-Wl,--wrap=__aeabi_uidiv"
    project = projects.Project(tmp_path / "src", sources, flags, link)
    assert not projects.Trial(project, tmp_path, cases.LTO).build()
    assert "bl\t" not in project.disassembly("--disassemble-symbols=reset")


def test_a_wrapped_call_may_not_become_one_to_another_function(tmp_path):
    sources = {
        "main.c": 'int printf(const char *, ...); int main(void) { printf("hello\\n"); }',
        "wrap.c": "int __wrap_printf(const char *format, ...) { return 0; }",
    }
    project = projects.Project(tmp_path / "src", sources, "-O0", "-Wl,--wrap=printf")
    violations = projects.Trial(project, tmp_path, "Oz").build()
    assert project.output() == "hello\n"
    assert "__wrap_printf would no longer catch a call from main" in map(str, violations)


@pytest.mark.parametrize("flags", ["Oz", "Oz lld lto"])
def test_a_call_to_an_export_may_move_into_a_helper_of_another_file(tmp_path, flags):
    calls = " ".join(f"note(x + {n});" for n in range(4))
    sources = {
        "note.c": "volatile int last; void note(int x) { last = x; }",
        "users.c": f"void note(int); static void notes(int x) {{ {calls} }}"
        + "".join(f"int user{n}(int x) {{ notes(x); return x * {n}; }}" for n in range(2, 6)),
    }
    project = projects.Project(tmp_path / "src", sources, "-O2 -fPIC", "-shared")
    trial = projects.Trial(project, tmp_path, flags)
    assert "<notes>" not in project.disassembly()
    trial.repair(trial.build())
    assert "<notes>" in project.disassembly()
    assert {repair.kind for repair in trial.made} <= {Fix.INTERPOSABLE}


def test_a_call_that_was_made_direct_may_go_through_its_pointer_again(tmp_path):
    takers = "".join(f"void taker{n}(int x) {{ apply(deep, x * {n}); }}" for n in range(2, 6))
    sources = {
        "use.c": "void use(char *p) {} void (*volatile hook)(char *) = use;",
        "main.c": "extern void (*volatile hook)(char *); void use(char *);"
        "__attribute__((noinline)) void deep(int x) { char b[4000]; b[x] = 0; hook(b); }"
        "__attribute__((noinline)) void flat(int x) { use(0); }"
        "static void apply(void (*f)(int), int x) { use(0); hook(0); f(x); use(0); hook(0); }"
        f"{takers} void other(int x) {{ apply(flat, x); }}"
        "void shallow(void) { char b[2000]; hook(b); } int main(void) { shallow(); }",
    }
    project = projects.Project(tmp_path / "src", sources)
    trial = projects.Trial(project, tmp_path, "Oz")
    assert "<apply>" not in project.disassembly()
    violations = trial.build()
    assert "<apply>" in project.disassembly()
    assert {each.name for each in violations}.isdisjoint({"main", "shallow"})


def test_the_linkers_language_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("LANGUAGE", "fr")
    sources = {
        "main.c": "int part(void); int main(void) { return part(); }",
        "part.c": "int part(void) { return 0; }",
    }
    more = "libpart.a: part.o ; ar rcs $@ $^"
    project = projects.Project(
        tmp_path / "src", sources, link="-Wl,-Map=map", inputs="main.o libpart.a", more=more
    )
    trial = projects.Trial(project, tmp_path, "sections gc-sections")
    if "Linker script and memory map" in (project.root / "map").read_text():
        pytest.skip("this ld has no translations")
    assert not trial.build()
    loaded = trial.reach.links[str(project.binary)].loaded
    assert any(each.name.endswith("libpart.a(part.o)") for each in loaded)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a recursion", Fix.WALL),
        ("a recursion whose helper a lower level no longer inlines", Fix.HOLD),
    ],
)
def test_holding_the_function_at_fault_mends_it_and_spares_its_file(tmp_path, name, kind):
    case = cases.CASES[name]
    project = projects.Project(tmp_path / "src", case.sources)
    trial = projects.Trial(project, tmp_path, case.flags)
    shipped = project.output()
    trial.repair(trial.build(), repairs.Pace.FIRM)
    assert {repair.kind for repair in trial.made} == {kind}
    assert project.output() == shipped
    binary = project.binary.read_bytes()
    project.make(trial.plan)
    assert (
        helpers.run([project.binary]).stdout == shipped
        and len(binary) == project.binary.stat().st_size
    )


def test_a_destructor_is_the_same_function_under_either_of_its_names(tmp_path):
    sources = {
        "node.cc": "struct Node { Node *next; ~Node(); }; extern volatile int sink;"
        "Node::~Node() { sink = 1; if (next) next->~Node(); sink = 2; }",
        "main.cc": "struct Node { Node *next; ~Node(); }; volatile int sink; Node *volatile first;"
        "int main() { if (first) first->~Node(); }",
    }
    project = projects.Project(tmp_path / "src", sources, "-Os -fno-exceptions")
    trial = projects.Trial(project, tmp_path, "lld lto")
    assert not trial.build()
    assert (project.address("_ZN4NodeD1Ev") is None) != (project.address("_ZN4NodeD2Ev") is None)


def test_a_file_that_is_left_as_shipped_loses_the_guesses_made_for_it(tmp_path):
    project = projects.Project(tmp_path / "src", cases.CASES["a recursion"].sources)
    trial = projects.Trial(project, tmp_path, "Oz lld lto")
    unit = min(trial.reach.compiles)
    guess = Repair(Fix.NOINLINE, unit, "main")
    left = [Repair(Fix.WITHOUT, unit, group) for group in ("lto", "level")]
    assert guess in repairs.buildable({guess, left[0]}, trial.flags, trial.reach)
    assert repairs.buildable({guess, *left}, trial.flags, trial.reach) == {*left}


def test_a_wall_around_a_function_that_is_always_inlined_still_links(tmp_path):
    source = "__attribute__((always_inline)) int f(int x) { return x * 3; }"
    source += "int (*volatile hook)(int) = f; int main(int n, char **w) { return hook(n) - f(n); }"
    project = projects.Project(tmp_path / "src", {"main.c": source})
    trial = projects.Trial(project, tmp_path, "lld lto")
    trial.made.add(Repair(Fix.WALL, "app", "f"))
    assert not trial.build()
    assert project.output() == ""


def test_no_pointer_closes_a_recursion_through_a_constructor(tmp_path):
    sources = {
        "main.c": "void fill(char *), (*volatile hook)(void); int main(void) {}"
        "__attribute__((constructor)) static void start(void) {\n"
        "#ifdef LARGER\nchar more[64]; fill(more);\n#endif\n if (hook) hook(); fill(0); }",
        "fill.c": "void fill(char *bytes) {}",
    }
    project = projects.Project(tmp_path / "src", sources)
    trial = projects.Trial(project, tmp_path, "Oz")
    user = trial.builds.user
    command = f"{user.command} 'CC={project.compiler} -DLARGER'"
    trial.builds.user = dataclasses.replace(user, command=command)
    assert not trial.build()


def test_a_destructor_is_held_under_the_name_that_its_code_has(tmp_path):
    sources = {
        "node.cc": "struct Node { Node *next; ~Node(); }; void fill(char *);\n"
        "Node::~Node() {\n#ifdef LARGER\nchar more[64]; fill(more);\n#endif\n"
        "if (next) next->~Node(); fill(0); }",
        "main.cc": "struct Node { Node *next; ~Node(); }; Node *volatile first;"
        "void fill(char *) {} int main() { if (first) first->~Node(); }",
    }
    project = projects.Project(tmp_path / "src", sources, "-Os -fno-exceptions")
    trial = projects.Trial(project, tmp_path, "Oz")
    user = trial.builds.user
    command = f"{user.command} 'CC={project.compiler} -DLARGER'"
    trial.builds.user = dataclasses.replace(user, command=command)
    remedies = (remedy for violation in trial.build() for remedy in violation.remedies)
    held = {repair.what for remedy in remedies for repair in remedy if repair.kind is Fix.HOLD}
    assert held == {"_ZN4NodeD1Ev", "_ZN4NodeD2Ev"}
