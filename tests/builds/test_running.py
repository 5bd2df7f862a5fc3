"""Running parts of the user's build and tests."""

from compiler_opt.builds import build_run, front_end
from compiler_opt.llvm import toolchain


def test_the_front_end_keeps_an_llvm_option_that_starts_like_a_debug_flag(compiler, tmp_path):
    (tmp_path / "a.c").write_text("int x = VALUE;\n")
    flags = ("-mllvm", "-greedy-reverse-local-assignment", "-DVALUE=42", "-MD", "-MF", "a.d", "-c")
    words = (*toolchain.driver(compiler.path), "a.c", *flags)
    step = build_run.Compile(str(tmp_path), str(tmp_path / "a.c"), str(tmp_path / "a.o"), words)
    assert b"int x = 42;" in front_end.run(step, front_end.PREPROCESSED)
    assert [path.name for path in tmp_path.iterdir()] == ["a.c"]
