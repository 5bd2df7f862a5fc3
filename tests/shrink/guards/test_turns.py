"""Which cycles count as recursions: by a pointer's type, and not through a singleton or a hook."""

import dataclasses

import pytest

from compiler_opt.llvm import ir_bodies
from compiler_opt.shrink.flags import repairs
from compiler_opt.shrink.guards.repair import Fix
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
ROOM = "\n#ifdef LARGER\nchar more[64]; fill(more);\n#endif\n"
HEAD = "void fill(char *); struct a; struct b; extern volatile int sink;"


def grown_turns(tmp_path, sources, flags="-Os", as_given=None):
    """The functions at whose turns the guard objects, once each ROOM takes 64 bytes more."""
    sources = {name: HEAD + text for name, text in sources.items()}
    sources["fill" + max(sources)[max(sources).index(".") :]] = (
        "volatile int sink; void fill(char *bytes) {}"
    )
    project = projects.Project(tmp_path / "src", sources | (as_given or {}), flags)
    trial = projects.Trial(project, tmp_path, "Oz")
    command = f"{trial.builds.user.command} 'CC={project.compiler} -DLARGER'"
    trial.builds.user = dataclasses.replace(trial.builds.user, command=command)
    return {violation.name for violation in trial.build() if violation.guard == "recursion"}


@pytest.mark.parametrize(
    ("own_type", "registration", "is_recursive"),
    [
        ("struct a *x, int n", "hook = visit", True),
        ("struct b *x, int n", "other = visit", False),
        ("struct b *x, int n", "hook = (void (*)(struct a *, int))visit", True),
        ("struct b *x, int n", "hook = (void *)&visit", True),
        ("struct b *x", "hook = (void (*)(struct a *, int))(visit)", True),
        ("long x", "void *volatile any = visit; hook = any", True),
    ],
)
def test_a_pointer_leads_to_functions_of_its_type_and_to_those_that_are_cast(
    tmp_path, own_type, registration, is_recursive
):
    hooks = "extern void (*volatile hook)(struct a *, int), (*volatile other)(struct b *, int);"
    sources = {
        "visit.c": f"{hooks} void visit({own_type}) {{ {ROOM} if (sink) hook(0, 1); sink++; }}",
        "main.c": f"{hooks.removeprefix('extern')} void visit({own_type});"
        f"int main(void) {{ {registration}; other(0, 2); return sink; }}",
    }
    assert grown_turns(tmp_path, sources) == ({"visit"} if is_recursive else set())


def test_a_virtual_call_closes_a_recursion(tmp_path):
    node = "struct Node { Node *next; virtual int depth(); };"
    sources = {
        "node.cc": f"{node} int Node::depth() {{ {ROOM} return next ? sink + next->depth() : 0; }}",
        "main.cc": f"{node} Node one, *volatile first = &one; int main() {{ first->depth(); }}",
    }
    assert grown_turns(tmp_path, sources, "-Os -fno-rtti") == {"_ZN4Node5depthEv"}


@pytest.mark.parametrize("storage", ["static", ""])
def test_the_way_back_into_a_singleton_is_no_recursion(tmp_path, storage):
    sources = {
        "one.cc": f"int make(); int one() {{ {storage} int own = make(); return own + sink; }}",
        "main.cc": f"int one(); __attribute__((noinline)) int make() {{ {ROOM}"
        'return sink ? sink * one() : 1; } int main() { one(); } extern "C" {'
        "int __cxa_guard_acquire(char *guard) { return !*guard; }"
        "void __cxa_guard_release(char *guard) { *guard = 1; } }",
    }
    assert grown_turns(tmp_path, sources) == (set() if storage else {"_Z4makev"})


@pytest.mark.parametrize(("call", "turns"), [("hook(0)", set()), ("work(0)", {"work"})])
def test_a_failed_assertion_leads_back_by_a_call_but_not_by_its_hook(tmp_path, call, turns):
    sources = {
        "fail.c": "void (*volatile hook)(struct a *); void work(struct a *);"
        "void set(void (*given)(struct a *)) { hook = given; }"
        f"_Noreturn void fail(void) {{ {call}; for (;;); }}",
        "work.c": f"_Noreturn void fail(void); void work(struct a *x) {{ {ROOM}"
        "if (sink) fail(); fill(0); sink++; }",
        "main.c": "void set(void (*)(struct a *)), work(struct a *); int main(void) { set(work); }",
    }
    assert grown_turns(tmp_path, sources) == turns


@pytest.mark.parametrize(
    ("code", "turns"),
    [
        ("addi sp, sp, -16; sw ra, 0(sp); call work; lw ra, 0(sp); addi sp, sp, 16; ret", {"work"}),
        ("addi sp, sp, -16; sw ra, 0(sp); call work; lw ra, 0(sp); addi sp, sp, 16; mret", set()),
        ("mv sp, tp; call work; 1: j 1b", set()),
        ("jr a5", set()),
    ],
)
def test_a_pointer_leads_to_assembly_unless_that_is_a_vector_or_a_bare_jump(tmp_path, code, turns):
    sources = {
        "work.c": "void (*volatile hook)(struct a *);"
        f"void work(struct b *x) {{ {ROOM} if (sink) hook(0); sink++; }}",
        "main.c": "extern void (*volatile hook)(struct a *); void by_hand(), work(struct b *);"
        "void (*volatile other)(struct b *);"
        "void reset(void) { hook = by_hand; other = work; other(0); for (;;); }",
    }
    head = ".globl by_hand; .type by_hand, @function"
    as_given = {"hand.S": f"{head}; by_hand: {code}; .size by_hand, . - by_hand\n"}
    flags = "-Os --target=riscv32-none-elf -march=rv32imc -nostdlib -fuse-ld=lld -Wl,-e,reset"
    assert grown_turns(tmp_path, sources, flags, as_given) == turns


def test_a_function_is_held_with_what_it_had_inside_it(tmp_path):
    steps = " ".join(f"sink = sink * {n} + x;" for n in range(3, 7))
    sources = {
        "main.c": f"{HEAD} void walk(int), other(int); volatile int sink; void fill(char *b) {{}}"
        "int main(void) { walk(3); other(3); }",
        "walk.c": f"{HEAD} void walk(int);"
        f"void down(int x, int all) {{ if (all) {{ {steps} fill(0); fill(0); fill(0); }}"
        "walk(x - 1); sink += x; sink -= x; }"
        "void walk(int x) { if (x) down(x, 0); sink++; }"
        "void other(int x) { down(x, sink); }",
    }
    project = projects.Project(tmp_path / "src", sources)
    trial = projects.Trial(project, tmp_path, "Oz")
    trial.repair(trial.build(), repairs.Pace.FIRM)
    assert {(repair.kind, repair.what) for repair in trial.made} == {
        (Fix.HOLD, "walk"),
        (Fix.HOLD, "down"),
    }


@pytest.mark.parametrize("release", [19, 22])
def test_bodies_are_read_from_each_releases_ir(tmp_path, release):
    (source := tmp_path / "a.c").write_text(
        "struct pair { long a, b; }; int leaf(int); int (*table[])(int) = {leaf};"
        "struct pair run(int (*f)(int), struct pair p) { p.a = f(leaf(1)); return p; }"
        "int own(int x) { return x; } int twin(unsigned x) { return x; }"
        'void by_hand(void) { __asm__("nop\\n\\tcall *%rax"); }'
        'void encoded(void) { __asm__(".byte 0xff, 0xd0"); }'
        'void harmless(int (*f)(int)) { __asm__("cpuid"); f(1); }'
    )
    flags = ["--target=x86_64-linux-gnu", "-O1", "-Xclang", "-disable-llvm-passes", "-S"]
    flags += ["-emit-llvm", *ir_bodies.FLAGS, "-o", "-"]
    module = helpers.run([helpers.need(f"clang-{release}"), *flags, source]).stdout
    bodies = ir_bodies.read(module.encode())
    assert bodies["table"].takes == {"leaf"} and "leaf" in bodies["run"].calls
    assert bodies["run"].signature[:2] == ("#", ("ptr", "i64", "i64"))
    assert bodies["run"].pointer_calls == {bodies["own"].signature}
    assert bodies["own"].signature != bodies["twin"].signature
    assert bodies["by_hand"].pointer_calls == bodies["encoded"].pointer_calls == {ir_bodies.ANY}
    assert bodies["harmless"].pointer_calls == {bodies["own"].signature}


def test_a_source_with_a_precompiled_header_has_its_bodies(tmp_path):
    sources = {"all.h": "int part(void);", "main.c": "int main(void) { return 0; }"}
    more = "all.pch: all.h ; $(CC) -O2 -xc-header $< -o $@\n"
    more += "main.o: main.c all.pch ; $(CC) -O2 -include-pch all.pch -c $< -o $@"
    trial = projects.Trial(projects.Project(tmp_path / "src", sources, more=more), tmp_path, "Oz")
    assert any("main" in (source.bodies or ()) for source in trial.builds.sources.values())
