"""A policy in a full LTO link, with real clang and lld."""

import dataclasses
import re

import pytest

from compiler_opt.llvm import objects
from compiler_opt.policies import storage
from tests import helpers

# A second run of the optimiser hoists parts of `step` out of the loop, and so grows `walk`'s frame.
WALK = """
int step(int n, int a, int b, int c);
__attribute__((noinline)) int walk(int n, int a, int b, int c) {
  if (n < 2) return n;
  int s = 0;
  for (int i = 0; i < n; i++) s += step(i, a, b, c) + walk(i, b, c, s);
  return s;
}
"""
CALLEES = """
volatile int sink;
int step(int n, int a, int b, int c) {
  return a / a * sink + b / a * sink + (b ^ c) * n + (c ^ b) * sink;
}
__attribute__((noinline)) void emit(int x) { sink = x; }
int folds(int x, int m) { if (m) { FILL } emit(x); emit(x + 7); return x; }
void dear(int x) { FILL }
""".replace("FILL", "emit(x ^ sink); emit(sink + x);" * 5)


@pytest.fixture
def link(tmp_path):
    def link(source, policy=None, **env):
        declared = "extern volatile int sink; int folds(int, int); void dear(int);"
        (tmp_path / "a.c").write_text(declared + source)
        (tmp_path / "b.c").write_text(CALLEES)
        clang = [helpers.need("clang-22"), "--target=x86_64-linux-gnu"]
        helpers.run([*clang, "-Oz", "-flto", "-c", "a.c", "b.c"], cwd=tmp_path)
        words = [helpers.need("ld.lld-22"), "-e", "main", "a.o", "b.o", "-o", "app"]
        env |= {"COMPILER_OPT_POLICY": policy or "", "COMPILER_OPT_STRICT": 1}
        helpers.run(
            [helpers.LAUNCHER, *words, "--mllvm=-stack-size-section"], cwd=tmp_path, env=env
        )
        return str(tmp_path / "app")

    return link


def _frame(binary):
    sizes = helpers.run([helpers.need("llvm-readobj-22"), "--stack-sizes", binary]).stdout
    return int(re.search(r"\[walk\]\s+Size: (\w+)", sizes)[1], 16)


def test_a_frame_that_no_call_is_to_blame_for_does_not_cost_the_link_its_saving(tmp_path, link):
    calls = "folds(n, 0); folds(n, sink * 0);"
    source = f"{WALK} int main(int n) {{ {calls} return walk(n, sink, sink, sink); }}"
    policy = helpers.threshold_policy(tmp_path / "policy", 400)
    frame, size = _frame(binary := link(source)), objects.text_size(binary)
    assert _frame(link(source, policy, COMPILER_OPT_GUARDS=0)) > frame
    assert _frame(link(source, policy)) == frame
    assert objects.text_size(binary) < size


def test_a_policy_that_asks_keeps_only_the_inlinings_that_save_bytes(tmp_path, link):
    source = "__attribute__((used)) int wins(int n) { return folds(folds(n, 0), 0); }"
    source += "int main(int n) { dear(n); dear(sink); dear(sink); return 0; }"
    eager = storage.load(helpers.threshold_policy(policy := tmp_path / "policy", 9999))
    size = objects.text_size(binary := link(source))
    assert objects.text_size(link(source, policy)) == size
    storage.save(dataclasses.replace(eager, max_survivor_cost=9999), str(policy))
    assert objects.text_size(link(source, policy)) < size
    assert {"dear", "folds"} & objects.symbol_table(binary).symbols.keys() == {"dear"}
