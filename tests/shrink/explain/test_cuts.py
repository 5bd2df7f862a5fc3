import json

import pytest

from compiler_opt.binary import linked
from compiler_opt.shrink.explain import explanation
from tests import helpers
from tests.shrink.guards.projects import CORTEX_M
from tests.shrink.projects import linux_only

pytestmark = linux_only
SPLIT = "-g -ffunction-sections -fdata-sections -Wl,--gc-sections,-Map=app.map -o app"
STEPS = "".join(
    f"""APART static int step{n}(int x) {{ out = "the message of step number {n}, which is long";
      return port * {n + 3} + shared(x) + x / (port + {n}); }}"""
    for n in range(30)
)
CASES = " ".join(f'case {n}: return "the word for {n} in the table";' for n in range(20))
# Nothing that `report` keeps is large: most of it has no symbol, or is in a table.
OWN = f"""#define APART __attribute__((noinline))
volatile int port; const char *volatile out;
static const int common[300] = {{1, 2}};
APART int shared(int x) {{ return common[x]; }}
{STEPS}
static int (*const steps[])(int) = {{{", ".join(f"step{n}" for n in range(30))}}};
APART static const char *word(int n) {{
  switch (n) {{ {CASES} }}
  return ""; }}
APART void report(int depth) {{
  out = word(steps[port](depth)); if (port) report(depth - 1); port = 0; }}
APART void other(void) {{ port = shared(port); }}
int main(void) {{
  other();
#ifndef CUT
  report(port);
#endif
  return shared(port) / port;
}}
"""
NEWLIB = """#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#define APART __attribute__((noinline))
volatile int port; volatile long long big; volatile double real; char line[64];
const char *volatile where;
APART void wave(void) {
#ifndef CUT
  real = sin(real);
#endif
  port = 1;
}
APART void say(void) { snprintf(line, 64, "%f", real); }
APART void say_more(void) { snprintf(line, 32, "%g", real); }
int main(void) { wave(); say(); say_more(); big /= port;
  where = __FILE__; try { throw 1; } catch (int) {} }
"""
BARE = "-nostdlib -fuse-ld=lld -Wl,-e,main"


def build(root, command, source, *more):
    """Returns the flash."""
    (root / "main.c").write_text(source)
    compiler, *flags = command.split()
    helpers.run([helpers.need(compiler), *flags, *SPLIT.split(), *more], cwd=root)
    return linked.footprint([str(root / "app")]).flashed


def line_of(source, text):
    return source[: source.index(text)].count("\n") + 1


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2",
        "clang-22 -Os -fPIE -pie -fuse-ld=lld",
        f"clang-22 -Oz {CORTEX_M} {BARE}",
        f"clang-22 -Oz --target=aarch64-none-elf {BARE}",
        f"clang-22 -Os --target=riscv32-none-elf -march=rv32imac {BARE}",
        "arm-none-eabi-gcc -Os -mthumb -mcpu=cortex-m0 --specs=nosys.specs",
    ],
)
def test_a_cut_names_what_removing_the_reference_saves(tmp_path, command):
    without = build(tmp_path, command, OWN, "main.c", "-DCUT")
    saved = build(tmp_path, command, OWN, "main.c") - without
    first, *others = explanation.of_file(str(tmp_path / "app"), with_cuts=True).cuts
    assert (first.user, first.target.partition(".")[0], first.within) == ("main", "report", None)
    assert first.source == f"main.c:{line_of(OWN, '  report(port);')}"
    assert first.bytes == pytest.approx(saved, rel=0.05)
    assert "shared" not in {cut.target for cut in others}  # Several refer to it.
    assert next(cut.within for cut in others if cut.target == "steps") == 1


def test_a_librarys_cut_and_the_usual_suspects(tmp_path):
    command = "arm-none-eabi-g++ -Os -mthumb -mcpu=cortex-m4 --specs=nosys.specs"
    path = str(tmp_path / ("a_long_directory" * 4) / ".." / "main.c")
    (tmp_path / ("a_long_directory" * 4)).mkdir()
    without = build(tmp_path, command, NEWLIB, path, "-DCUT")
    saved = build(tmp_path, command, NEWLIB, path) - without
    found = json.loads(helpers.tool("explain", "--cuts", "--json", binary=tmp_path / "app").stdout)
    cuts = {(cut["from"], cut["to"]): cut["bytes"] for cut in found["cuts"]}
    assert list(cuts.values()) == sorted(cuts.values(), reverse=True)
    assert cuts["wave()", "sin"] == pytest.approx(saved, rel=0.05)
    assert {user for user, _ in cuts} <= {"main", "wave()", "say()", "say_more()"}
    suspects = {each["name"]: each for each in found["suspects"]}
    assert len(suspects) == 7 and suspects["__FILE__ paths"]["bytes"] > len(path)
    assert [user["from"] for user in suspects["stdio"]["users"][:2]] == ["say()", "say_more()"]
    assert suspects["stdio"]["bytes"] > suspects["floating-point printf"]["bytes"] > 3000
    text = helpers.tool("explain", "--cuts", binary=tmp_path / "app").stdout
    assert f"wave() -> sin, at main.c:{line_of(NEWLIB, 'sin(real)')}" in text
    assert "-fno-exceptions" in text


def test_a_suspects_price_is_what_doing_without_it_saves(tmp_path):
    source = """volatile unsigned long long big; volatile int port;
      __attribute__((noinline)) void one(void) { big = big OPERATOR port; }
      int main(void) { one(); big = big OPERATOR (port + 1); }"""
    command = "arm-none-eabi-gcc -Os -mthumb -mcpu=cortex-m4 --specs=nosys.specs"
    without = build(tmp_path, command, source, "main.c", "-DOPERATOR=+")
    saved = build(tmp_path, command, source, "main.c", "-DOPERATOR=/") - without
    (suspect,) = explanation.of_file(str(tmp_path / "app"), with_cuts=True).suspects
    assert (suspect.name, suspect.num_users) == ("64-bit division", 2)
    assert suspect.bytes == pytest.approx(saved, rel=0.05)


def test_a_link_that_keeps_unused_functions_gets_a_note(tmp_path):
    build(tmp_path, "gcc -O2", OWN, "main.c", "-DCUT", "-Wl,--no-gc-sections")
    assert "--gc-sections" in helpers.tool("explain", "--cuts", binary=tmp_path / "app").stdout
    build(tmp_path, "gcc -O2", OWN, "main.c", "-s")
    assert "Link without -s" in helpers.tool("explain", "--cuts", binary=tmp_path / "app").stdout


def test_no_line_comes_from_a_discarded_function_at_address_0(tmp_path):
    unused = "void unused(void) {" + "*(volatile int *)4096 = 1;\n" * 300 + "}"
    (tmp_path / "unused.c").write_text(f"{unused}\nvoid kept(void) {{}}")
    source = "void kept(void); void _start(void) { kept(); }\nint main(void) { _start(); kept(); }"
    command = "arm-none-eabi-gcc -O0 -mthumb -mcpu=cortex-m4 -nostdlib -Wl,-Ttext=0,-e,main"
    build(tmp_path, command, source, "unused.c", "main.c")
    files = {leaf.name: leaf.file for leaf in explanation.of_file(str(tmp_path / "app")).leaves}
    assert "unused" not in files["main"] and files["kept"].startswith("unused")
