"""The session's contract, on a real clang that asks on two channels at once."""

from compiler_opt.base import files
from compiler_opt.llvm import session, toolchain
from compiler_opt.problems import inlining

SOURCE = """int sink(int);
static int twice(int x) { return sink(x) + sink(x + 1); }
int first(int x) { return twice(x) * x; }
int second(int x, int y) { return sink(x) + sink(y) + x * y; }
"""


def test_the_caller_steps_several_channels_with_their_contexts_and_types(compiler, tmp_path):
    (tmp_path / "a.c").write_text(SOURCE)
    bases = [str(tmp_path / "inlining"), str(tmp_path / "priority")]
    command = [*toolchain.driver(compiler.path), "--target=x86_64-linux-gnu", "-Oz", "-c"]
    command += [str(tmp_path / "a.c"), *inlining.INLINING.flags(bases[0])]
    command += ["-mllvm", "-regalloc-enable-priority-advisor=release"]
    command += ["-mllvm", f"-regalloc-priority-interactive-channel-base={bases[1]}"]
    objects = set()
    for step in (1.5, -1.5):
        with session.Session([*command, "-o", str(tmp_path / "a.o")], bases) as running:
            while question := running.next_question():
                asked = len(running.episodes[1].decisions)
                running.advise(1000 + step * asked if question.channel else 1)
        inlined, allocated = running.episodes
        assert set(inlined.decisions) == {1}
        assert allocated.header.advice.type == "float"
        assert set(allocated.contexts) == {"first", "second"}
        objects.add(files.digest(str(tmp_path / "a.o")))
    assert len(objects) == 2, "the order of priorities reaches the compiler"
