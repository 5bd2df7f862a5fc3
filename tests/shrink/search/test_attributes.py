"""Attributes, function by function."""

import json
import subprocess
import types

import pytest

from compiler_opt.compiling import attributes, compiled
from compiler_opt.compiling.kinds import Attribute, LlvmOption
from compiler_opt.compiling.setting import ON
from compiler_opt.llvm import ir, objects
from compiler_opt.llvm.objects import parts
from compiler_opt.shrink.plan import index, plan
from compiler_opt.shrink.screen import attribute_screen
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import UnitState
from tests import helpers

# Each saves many registers, and its unwind data has a row for every push and pop.
BODY = """(long a, long b, long c, long d, long e) {
    use(a); use(b); use(c); use(d); return use(e) + a + b + c + d; }"""
SOURCE = "long use(long); long leaf(long a) { return a + 1; }" + "".join(
    f"long {name}{BODY}" for name in ("one", "two", "wipe_key", "kept")
)


THUMB = ("--target=thumbv7em-none-eabi", "-mcpu=cortex-m4", "-fno-unwind-tables")
# Each tail call has an epilogue of its own, where plain calls share one.
TAILS = """volatile int port; int (*volatile next)(int); int outside(int); int even(int);
#define F __attribute__((noinline)) int
#define THEN(last) { leaf(x + __LINE__); if (port) return leaf(x); leaf(y); \\
    if (port) return twig(y); return last(x + y); }
F leaf(int x) { return port += x; }
F twig(int x) { return port -= x; }
F ends(int x, int y) THEN(leaf)
F odd(int x, int y) THEN(even)
F even(int x) { return x ? odd(x - 1, 0) : 0; }
F by_pointer(int x, int y) THEN(next)
F through(int x) { return next(x); }
F before_pointer(int x, int y) THEN(through)
F to_library(int x, int y) THEN(outside)
"""


def tuned(root, source, target=("--target=x86_64-linux-gnu",), **flags):
    (root / "a.c").write_text(source)
    words = [
        helpers.need("clang-22"),
        *target,
        "-Oz",
        "-ffunction-sections",
        "-c",
        "a.c",
    ]
    entry = {"directory": str(root), "file": "a.c", "arguments": words}
    (root / "compile_commands.json").write_text(json.dumps([entry]))
    helpers.invoke("extract", input=root, output_dir=root / "corpus")
    gin = ["Tune.llvm_options=False", "Compile.inline=True", *flags.pop("gin", ())]
    helpers.invoke("tune", data_path=root / "corpus", output_path=root / "plan", gin=gin, **flags)
    return words, {key.changes for key in plan.read(str(root / "plan")).settings}


def test_a_frame_pointer_goes_where_it_pays_and_the_launcher_gives_that_size(tmp_path):
    words, changed = tuned(tmp_path, SOURCE, keep="^kept$")
    assert changed == {"one", "two"}
    result = helpers.read_json(tmp_path / "plan/result.json")
    env = {"COMPILER_OPT_PLAN": tmp_path / "plan", "COMPILER_OPT_STRICT": 1}
    helpers.run([helpers.LAUNCHER, *words], cwd=tmp_path, env=env)
    assert (
        objects.text_size(str(tmp_path / "a.o")) == result["policy_size"] < result["default_size"]
    )
    assert tuned(tmp_path, SOURCE, keep="^one$")[1] == {"two"}
    assert not tuned(tmp_path, SOURCE, gin=["Tune.attributes=False"])[1]


@pytest.mark.parametrize(
    ("assembly", "expected"),
    [('"" ::: "rbp"', False), ('"nop\\n\\tpush %%rbp; pop %%rbp" :', False), ('"nop"', True)],
)
def test_no_function_gets_one_where_assembly_may_use_that_register(tmp_path, assembly, expected):
    assert (
        bool(tuned(tmp_path, f"{SOURCE} void raw(void) {{ __asm__({assembly}); }}")[1]) == expected
    )


def test_no_function_that_may_be_in_a_loop_of_tail_calls_loses_them(tmp_path):
    tuned(tmp_path, TAILS)
    (part,) = plan.read(str(tmp_path / "plan")).parts
    assert {k.changes for k in part.settings if attributes.NO_TAIL_CALLS in k.name} == {"ends"}


def test_a_frame_pointer_that_the_build_asks_for_stays(tmp_path):
    assert not tuned(tmp_path, SOURCE, ("--target=x86_64-linux-gnu", "-fno-omit-frame-pointer"))[1]


def test_a_line_with_one_processors_features_is_not_applied_for_another(tmp_path):
    helpers.need("cmake")
    arguments = ", ".join(f"p[{n}]" for n in range(12))
    source = "int f(volatile int *p) { int " + "".join(f"v{n} = p[{n}], " for n in range(12))
    source += (
        "sum = 0; " + "".join(f"p[{n}] = v{n}; " for n in range(12)) + f"return {arguments}; }}"
    )
    words, _ = tuned(tmp_path, source, THUMB)
    text = helpers.run([*words, "-S", "-emit-llvm", "-o", "-"], cwd=tmp_path).stdout
    line = "f," + attributes.with_features(ir.read(text.encode()).features, {"+reserve-r9"})
    (part,) = plan.read(path := str(tmp_path / "plan")).parts
    plan.write(
        path, plan.Plan(index.read(path), [plan.ModulePlan(part.entry, {Attribute(line): ON})])
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nset(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)\n"
        "project(a C)\nadd_library(a OBJECT a.c)"
    )

    def uses_r9(path):
        return "r9" in helpers.run([helpers.need("llvm-objdump-22"), "-d", path]).stdout

    for more, applies in (([], True), (["-mno-unaligned-access"], False)):
        env = {"COMPILER_OPT_PLAN": tmp_path / "plan"}
        said = helpers.run([helpers.LAUNCHER, *words, *more], cwd=tmp_path, env=env).stderr
        assert ("other features" in said, uses_r9(tmp_path / "a.o")) == (not applies,) * 2
        build, flags = tmp_path / f"build{applies}", " ".join([*words[1:-2], *more])
        defines = [
            f"C_COMPILER={words[0]}",
            f"C_FLAGS={flags}",
            f"PROJECT_INCLUDE={path}/plan.cmake",
        ]
        helpers.run(["cmake", "-S", tmp_path, "-B", build, *(f"-DCMAKE_{d}" for d in defines)])
        said = helpers.run(["cmake", "--build", build]).stderr
        built = next(build.rglob("a.c.o"))
        assert ("other features" in said, uses_r9(built)) == (not applies,) * 2


@pytest.mark.parametrize(
    ("seconds", "size", "is_kept"), [(1.9, 995, True), (3, 995, False), (3, 970, True)]
)
def test_an_option_that_slows_a_compile_much_must_save_much(seconds, size, is_kept):
    def code(seconds, size):
        return compiled.CompiledModule({}, {"f": parts.Piece(size, "strong", ())}, seconds=seconds)

    unit = types.SimpleNamespace(measure=lambda settings, limit: code(seconds, size))
    model, state = types.SimpleNamespace(module="a"), UnitState(code(1, 1000))
    climb = UnitClimb(Job(unit, model, state, objective=lambda code: code.object_size))
    climb.take(settings for settings in [{LlvmOption("-disable-lsr"): ON}])
    assert bool(climb.settings) == is_kept


@pytest.mark.parametrize("target", ["aarch64-none-elf", "riscv32-none-elf"])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_function_is_tuned_for_another_processor_unless_the_build_names_one(target, is_chosen):
    own = [f"-mtune={'cortex-a53' if 'aarch' in target else 'sifive-7-series'}"] * is_chosen
    words = [
        helpers.need("clang-22"),
        f"--target={target}",
        *own,
        "-Oz",
        "-xc",
        "-S",
        "-o",
        "-",
        "-",
    ]
    text = subprocess.check_output([*words, "-emit-llvm"], input=b"int f(int a) { return a; }")
    code = compiled.CompiledModule({}, {"f": parts.Piece(4, "strong", ())}, {"f": 0})
    attribute_screen.describe(code, [ir.read(text)])
    offered = [tuning for tuning in attributes.TUNINGS.values() if code.open_to.get(tuning)]
    assert len(offered) == (not is_chosen)
    for tuning in offered:
        subprocess.check_output([*words, f"-mtune={tuning.partition('=')[2]}"], input=b"")
