"""Running parts of the user's build and tests."""

import pytest

from compiler_opt.builds import build_run, front_end, object_cache, user_build
from compiler_opt.llvm import toolchain


def test_the_front_end_keeps_an_llvm_option_that_starts_like_a_debug_flag(compiler, tmp_path):
    (tmp_path / "a.c").write_text("int x = VALUE;\n")
    flags = ("-mllvm", "-greedy-reverse-local-assignment", "-DVALUE=42", "-MD", "-MF", "a.d", "-c")
    words = (*toolchain.driver(compiler.path), "a.c", *flags)
    step = build_run.Compile(str(tmp_path), str(tmp_path / "a.c"), str(tmp_path / "a.o"), words)
    assert b"int x = 42;" in front_end.preprocess(step)[0]
    assert [path.name for path in tmp_path.iterdir()] == ["a.c"]


@pytest.mark.parametrize("edited", ["a.c", "rules.csv"])
def test_a_compile_is_spared_only_while_its_source_and_rules_are_the_same(
    tmp_path, monkeypatch, edited
):
    monkeypatch.chdir(tmp_path)
    for name in ("a.c", "rules.csv"):
        (tmp_path / name).write_text("old")
    words = ["sh", "-c", "cat a.c rules.csv >a.o", "a.c", "-forceattrs-csv-path=rules.csv"]
    words += ["-o", "a.o"]
    object_cache.take_log(cache := str(tmp_path / "cache"))
    assert [object_cache.run(words, cache) for _ in range(2)] == [0, 0]
    assert object_cache.take_log(cache) == (True, 1)
    (tmp_path / edited).write_text("new")
    assert object_cache.run(words, cache) == 0
    assert "new" in (tmp_path / "a.o").read_text()


@pytest.mark.parametrize(("precompiled", "spared"), [("", 1), ("all.h.gch", 0), ("all.h.pch", 0)])
def test_a_compile_as_kbuild_makes_it_is_spared_unless_its_header_is_precompiled(
    tmp_path, monkeypatch, precompiled, spared
):
    monkeypatch.chdir(tmp_path)
    for name in filter(None, ("all.h", precompiled)):
        (tmp_path / name).write_text("")
    words = ["sh", "-c", "echo code >a.o; echo headers >.a.d", "-include", "all.h"]
    words += ["-Wp,-MMD,.a.d", "-o", "a.o"]
    object_cache.take_log(cache := str(tmp_path / "cache"))
    assert object_cache.run(words, cache) == (0 if spared else None)
    (tmp_path / ".a.d").unlink(missing_ok=True)
    object_cache.run(words, cache)
    assert object_cache.take_log(cache) == (True, spared)
    assert not spared or (tmp_path / ".a.d").read_text() == "headers\n"


def test_a_failure_is_blamed_only_if_it_comes_again_after_a_pass():
    user_build.confirm_blame("It failed.", lambda: None, lambda: "It failed.")
    with pytest.raises(user_build.FlakyTestError):
        user_build.confirm_blame("It failed.", lambda: None, lambda: None)
    with pytest.raises(user_build.ControlError):
        user_build.confirm_blame("It failed.", lambda: "So did this.", lambda: "It failed.")
