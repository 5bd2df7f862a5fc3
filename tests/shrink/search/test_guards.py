"""Each guard, on real clang: for a plan and for a policy, with the guards on and then off."""

import json
import platform
import subprocess
import sys

import hypothesis
import pytest
from hypothesis import strategies

from compiler_opt.compiling import compiled, module_compiler, module_unit
from compiler_opt.data import corpus
from compiler_opt.llvm import objects, toolchain
from compiler_opt.shrink.screen import recursion, screen
from tests import helpers

HOST = f"{platform.machine()}-linux-gnu"
ARM, RISCV = "thumbv7em-none-eabi", "riscv32-none-elf"
PORT = "#define PORT(n) (*(volatile unsigned *)(0x40000000 + 4 * (n)))\n"
BUSY = "PORT(1) = 5; PORT(2) = 7; PORT(3) = 9; while (PORT(4)) {} PORT(5) = 1; PORT(6) = 2;"


class Program:
    def __init__(self, root, compiler, target, sources):
        self.root, start = root, [*toolchain.driver(compiler.path), f"--target={target}", "-Oz"]
        start += ["-ffunction-sections", "-fno-exceptions", "-fstack-usage", "-c"]
        self.commands = {name: [*start, name, "-o", f"{name}.o"] for name in sources}
        for name, text in sources.items():
            (root / name).write_text(PORT + text)
        entries = [
            {"directory": str(root), "file": name, "arguments": words}
            for name, words in self.commands.items()
        ]
        (root / "compile_commands.json").write_text(json.dumps(entries))
        self._extracted = False

    def build(self, **env):
        """Returns (pieces, frames) of all the objects together."""
        env = {f"COMPILER_OPT_{k.upper()}": v for k, v in {"strict": 1, **env}.items()}
        pieces, frames = {}, {}
        for name, words in self.commands.items():
            helpers.run([helpers.LAUNCHER, *words], cwd=self.root, env=env)
            pieces |= objects.pieces(str(self.root / f"{name}.o"))
            for line in (self.root / f"{name}.su").read_text().splitlines():
                frames[line.split("\t")[0].split(":")[-1]] = int(line.split("\t")[1])
        return pieces, frames

    def tune(self, name, **flags):
        if not self._extracted:
            self._extracted = helpers.tool("extract", input=".", output_dir="corpus", cwd=self.root)
        flags = {"max_compiles_per_module": 10, "num_workers": 1, **flags}
        flags["gin"] = [*flags.get("gin", ()), "Compile.inline=True"]
        helpers.tool("tune", data_path="corpus", output_path=name, cwd=self.root, **flags)
        return helpers.read_json(self.root / name / "result.json")


def needs(pieces, name):
    return name not in pieces and any(name in piece.references for piece in pieces.values())


# The guard, a source, the threshold of a policy that breaks it, and what must stay as it was.
CASES = {
    "code leaves its section": (
        "section",
        f'__attribute__((section(".ram"))) inline void erase() {{ {BUSY} }}\n'
        "void update() { erase(); PORT(9) = 1; }",
        9999,
        lambda pieces, frames: sorted(name for name in pieces if pieces[name].section),
    ),
    "code enters a section": (
        "section",
        f"inline void wait() {{ {BUSY} }}\n"
        '__attribute__((section(".ram"))) void erase() { wait(); PORT(9) = 1; }',
        9999,
        lambda pieces, frames: sum(piece.size for piece in pieces.values() if piece.section),
    ),
    "a frame grows": (
        "frame",
        f"void fill(char *); inline void dump() {{ char b[512]; fill(b); {BUSY} }}\n"
        "void task() { if (PORT(0)) dump(); fill(0); }",
        9999,
        lambda pieces, frames: frames["_Z4taskv"],
    ),
    "a recursive frame grows": (
        "recursion",
        f"void fill(char *); inline void note() {{ char b[48]; fill(b); {BUSY} }}\n"
        "int odd(int); __attribute__((noinline)) int even(int n) {"
        "if (n < 0) note(); return n ? odd(n - 1) * 3 : 0; }\n"
        "__attribute__((noinline)) int odd(int n) { return n ? even(n - 1) * 5 + PORT(0) : 1; }",
        9999,
        lambda pieces, frames: frames["_Z4eveni"],
    ),
    "an inline function has no definition": (
        "symbol",
        'extern "C" { extern inline __attribute__((gnu_inline)) void kick() {'
        "PORT(300) = 0x12345678; } }\n"
        "void ext(); "
        + "".join(f"void f{n}() {{ ext(); kick(); ext(); kick(); ext(); }}" for n in range(4)),
        -9999,
        lambda pieces, frames: needs(pieces, "kick"),
    ),
}


@pytest.mark.parametrize(
    ("case", "target"),
    [*((case, ARM) for case in CASES), ("code leaves its section", RISCV), ("a frame grows", HOST)],
)
def test_a_guard_keeps_what_a_plan_or_a_policy_would_break(tmp_path, compiler, case, target):
    guard, source, threshold, fact = CASES[case]
    program = Program(tmp_path, compiler, target, {"a.cc": source})
    stock = fact(*program.build())
    refusals = program.tune("on")["refusals"]
    assert fact(*program.build(plan=tmp_path / "on")) == stock
    assert {row["guard"] for row in refusals} == {guard}
    assert sum(row["cost"] for row in refusals) > 0
    program.tune("off", gin=["Guards.enabled=False"])
    assert fact(*program.build(plan=tmp_path / "off")) != stock
    policy = helpers.threshold_policy(tmp_path / "policy", threshold)
    assert fact(*program.build(policy=policy)) == stock
    assert fact(*program.build(policy=policy, guards=0)) != stock


def test_a_file_with_many_frames_at_fault_keeps_the_rest_of_a_policys_work(tmp_path, compiler):
    # Each buffer hides the smaller ones, so vetoing the likeliest would take a try for each.
    source = f"void use(char *); void busy() {{ {BUSY} }} void idle() {{ busy(); PORT(7) = 1; }}"
    for n in range(10):
        source += f"void f{n}() {{ char b[{200 * 3**n}]; use(b); {'use(0);' * (n + 4)} }}"
    source += "void top() {" + "".join(f"f{n}();" for n in range(10)) + "}"
    program = Program(tmp_path, compiler, HOST, {"a.cc": source})
    stock, stock_frames = program.build()
    pieces, frames = program.build(policy=helpers.threshold_policy(tmp_path / "policy", 9999))
    assert "_Z4busyv" in set(stock["_Z4idlev"].references) - set(pieces["_Z4idlev"].references)
    assert frames["_Z3topv"] == stock_frames["_Z3topv"]


def test_a_function_in_a_section_gains_no_call(tmp_path, compiler):
    source = "static inline void kick() { PORT(300) = 0x12345678; } void ext();\n"
    source += '__attribute__((section(".ram"))) void erase() { PORT(1) = 1; kick(); }'
    source += "".join(f"void f{n}() {{ ext(); kick(); ext(); kick(); ext(); }}" for n in range(4))
    program = Program(tmp_path, compiler, ARM, {"a.cc": source})
    program.tune("on")
    never = helpers.threshold_policy(tmp_path / "policy", -9999)
    for variables in ({"plan": tmp_path / "on"}, {"policy": never}):
        assert program.build(**variables)[0]["_Z5erasev"].references == ()
    assert "_ZL4kickv" in program.build(policy=never, guards=0)[0]["_Z5erasev"].references


@pytest.mark.parametrize(("kind", "joins"), [("", False), ("[[noreturn]]", True)])
def test_a_function_may_join_only_a_cycle_through_an_error_handler(tmp_path, compiler, kind, joins):
    sources = {
        "a.cc": f"{kind} void fail(unsigned); void check() {{ if (PORT(0)) fail(1); }}",
        "b.cc": "void f0(); void fail(unsigned) { f0(); for (;;) PORT(1) = 1; }",
    }
    code = {name: compiled.CompiledModule({}, {}) for name in sources}
    code["a.cc"].callees, code["b.cc"].callees = (
        {"f0": ["check"], "check": ["fail"]},
        {"fail": ["f0"]},
    )
    Program(tmp_path, compiler, ARM, sources)
    helpers.tool("extract", input=tmp_path, output_dir=tmp_path / "corpus")
    (module,) = corpus.load(str(tmp_path / "corpus"), "^a").modules
    unit = module_unit.ModuleUnit(module_compiler.ModuleCompiler(compiler.path), module.file_paths)
    assert unit.read_source().never_return == ["_Z4failj"] * joins
    code["a.cc"].never_return = ["fail"] * joins
    cycles = [recursion.recursive_functions(code, through_errors=t)["a.cc"] for t in (True, False)]
    guard = screen.Screen(code["a.cc"], cycles[0], recursive_on_error=cycles[0] - cycles[1])
    for frame, is_allowed in ((0, joins), (128, joins), (136, False)):
        assert (not guard.check(compiled.CompiledModule({}, {}, {"check": frame}))) == is_allowed


def test_a_cycle_and_a_needed_weak_symbol_are_seen_across_modules(tmp_path, compiler):
    sources = {
        "a.cc": f"void fill(char *); inline void note() {{ char b[48]; fill(b); {BUSY} }}\n"
        "int odd(int); int even(int n) { if (n < 0) note(); return n ? odd(n - 1) * 3 : 0; }\n"
        f"inline void lent() {{ {BUSY} }} void user() {{ lent(); PORT(9) = 1; }}",
        "b.cc": "int even(int); void lent(); int odd(int n) { lent(); return even(n - 1) * 5; }",
    }
    result = Program(tmp_path, compiler, ARM, sources).tune("plan")
    assert result["rules"] == 0
    assert {(row["guard"], row["function"]) for row in result["refusals"]} == {
        ("recursion", "_Z4eveni"),
        ("symbol", "_Z4lentv"),
    }


def test_kept_functions_are_left_alone_and_the_rest_are_not(tmp_path, compiler):
    source = "".join(
        f"namespace {name} {{ inline void part() {{ {BUSY} }}"
        f"void whole() {{ part(); PORT(9) = 1; }} }}"
        for name in ("callee", "caller", "free")
    )
    program, patterns = (
        Program(tmp_path, compiler, HOST, {"a.cc": source}),
        "callee::part|6caller5whole",
    )
    assert [row["guard"] for row in program.tune("plan", keep=patterns)["refusals"]] == ["keep"] * 2
    program.tune("plan", max_compiles_per_module=20)  # The plan remembers the patterns.
    eager = helpers.threshold_policy(tmp_path / "policy", 9999)
    for variables in ({"plan": tmp_path / "plan"}, {"policy": eager, "keep": patterns}):
        parts = {name for name in program.build(**variables)[0] if "part" in name}
        assert {"_ZN6callee4partEv", "_ZN6caller4partEv"} <= parts
        assert "policy" in variables or "_ZN4free4partEv" not in parts


def test_a_plan_that_breaks_a_guard_after_an_edit_loses_only_that_rule(tmp_path, compiler):
    source = "void fill(char *);" + "".join(
        f"inline void part{n}() {{ char b[8]; fill(b); {BUSY} }}"
        f"void whole{n}() {{ part{n}(); fill(0); }}"
        for n in (1, 2)
    )
    assert Program(tmp_path, compiler, ARM, {"a.cc": source}).tune("plan")["rules"] == 2
    edited = Program(tmp_path, compiler, ARM, {"a.cc": source.replace("b[8]", "b[800]", 1)})
    result = edited.tune("plan", max_compiles_per_module=1)
    assert [row["callee"] for row in result["decisions"]] == ["_Z5part2v"]
    assert [row["callee"] for row in result["refusals"]] == ["_Z5part1v"]


@strategies.composite
def programs(draw):
    """(source, recursive names, names in a section). Fuel ends the recursion."""
    count = draw(strategies.integers(4, 7))
    numbers = strategies.integers(0, count - 1)
    text = 'extern "C" { int printf(const char *, ...); volatile unsigned sum;\n'
    text += "__attribute__((noinline)) void fill(unsigned *b, unsigned x) {"
    text += "b[sum % 2] = x; b[1 - sum % 2] = 1; }\n"
    heads, bodies, calls, placed = [], [], {}, set()
    for n in range(count):
        linkage = draw(strategies.sampled_from(["static", "inline", "inline", ""]))
        if draw(strategies.integers(0, 4)) == 0:
            linkage += f' __attribute__((section(".ram{n}")))'
            placed.add(f"f{n}")
        heads.append(f"{linkage} unsigned f{n}(unsigned x, int fuel)")
        body = (
            f"unsigned b[{draw(strategies.sampled_from([2, 2, 12, 200]))}]; fill(b, x); x += b[0];"
        )
        calls[n] = draw(strategies.lists(numbers, max_size=2))
        for callee in calls[n]:
            argument = draw(strategies.sampled_from(["x", "3", "x ^ 5"]))
            body += f" if (fuel) x = x * 7 + f{callee}({argument}, fuel - 1);"
        bodies.append(f"{heads[-1]} {{ {body} sum = sum * 31 + x; return x; }}\n")
    main = " + ".join(
        f"f{n}(sum + {n}, 4 + sum % 2)" for n in draw(strategies.sets(numbers, min_size=2))
    )
    text += "".join(f"{head};\n" for head in heads) + "".join(bodies)
    text += f'}}\nint main() {{ unsigned r = {main}; printf("%u %u", r, sum); }}'

    def reach(n):
        found = set(calls[n])
        for _ in range(count):
            found |= {callee for caller in found for callee in calls[caller]}
        return found

    return text, {f"f{n}" for n in calls if n in reach(n)}, placed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="runs the program")
@hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(programs())
def test_a_tuned_program_prints_the_same_and_breaks_no_guard(tmp_path_factory, generated):
    source, recursive, placed = generated
    root, compiler = (
        tmp_path_factory.mktemp("generated"),
        toolchain.inspect(helpers.need("clang++-22")),
    )
    program = Program(root, compiler, HOST, {"a.cc": source})

    def run(**variables):
        pieces, frames = program.build(**variables)
        helpers.run([compiler.path, "-Wl,--gc-sections", "a.cc.o", "-o", "app"], cwd=root)
        return subprocess.check_output([root / "app"], timeout=20), pieces, frames

    printed, pieces, frames = run()
    program.tune("plan", binary="app")
    for variables in ({"plan": root / "plan"}, {"policy": "builtin"}):
        now_printed, now_pieces, now_frames = run(**variables)
        assert now_printed == printed
        assert placed & pieces.keys() == placed & now_pieces.keys()
        for name in placed & pieces.keys():
            assert set(now_pieces[name].references) <= set(pieces[name].references)
        for name in frames.keys() & now_frames.keys():
            assert now_frames[name] <= frames[name] + (0 if name in recursive else 128)


def test_small_frames_may_not_add_up_to_a_deep_stack_though_nothing_is_linked(tmp_path, compiler):
    source = "void fill(char *), layer6();" + "".join(
        f"inline void note{n}() {{ char b[48]; fill(b); {BUSY} }}"
        f"__attribute__((noinline)) void layer{n}() {{ note{n}(); layer{n + 1}(); fill(0); }}"
        for n in reversed(range(6))
    )
    program = Program(tmp_path, compiler, ARM, {"a.cc": source})
    stock = program.build()[1]
    result = program.tune("plan")
    frames = program.build(plan=tmp_path / "plan")[1]
    assert {row["guard"] for row in result["refusals"]} == {"stack"}
    assert result["rules"] > 0
    layers = [name for name in stock if "layer" in name]
    assert sum(frames[name] - stock[name] for name in layers) <= 64 + stock["_Z5note5v"]
