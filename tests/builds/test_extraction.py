import io
import json
import os
import re
import shlex
import shutil
import sys

import pytest

from compiler_opt import errors
from compiler_opt.builds.extract import compile_database
from compiler_opt.data import corpus
from compiler_opt.llvm import objects, toolchain
from compiler_opt.testing import fakes
from tests import helpers
from tests.builds.trees import SOURCE, as_command, run_extract

FORMS = {
    "arguments": lambda t: t.entry("-o", "a b.o"),
    "command": lambda t: as_command(t.entry("-o", "a b.o")),
    "no -o": lambda t: t.entry(),
    "absolute source": lambda t: t.entry(source=str(t.root / "a b.c")),
    "relative directory": lambda t: t.entry(directory="."),
    "ccache": lambda t: t.entry(front=["/usr/bin/ccache"]),
    "sccache": lambda t: t.entry(front=["sccache"]),
    "env": lambda t: t.entry(front=["env", "-u", "A", "B=1", "ccache"]),
    "our launcher": lambda t: t.entry(front=["compiler-opt-cc"]),
    "-Werror": lambda t: t.entry("-Wall", "-Werror", "-Wmissing-prototypes", "-Wl,-z,now"),
    "-MD -MF": lambda t: t.entry("-MD", "-MT", "a b.o", "-MF", "a.d", "-Wp,-MMD,b.d"),
    "side files": lambda t: t.entry("-save-temps", "-ftime-trace", "-fstack-usage"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_entry_gives_the_builds_own_object(tree, form):
    tree.extract(FORMS[form](tree))
    assert tree.compiled() == {"a b.o": tree.built()}


OUTPUTS = {
    "separate -o": lambda t: t.entry("-o", "out/x y.o"),
    "joined -o": lambda t: t.entry("-oout/x y.o"),
    "--output=": lambda t: t.entry("--output=out/x y.o"),
    "absolute -o": lambda t: t.entry("-o", str(t.build / "out/x y.o")),
    "../ in -o": lambda t: t.entry("-o", "../build/out/x y.o"),
    "the last -o": lambda t: t.entry("-o", "first.o", "-o", "out/x y.o"),
    "output key": lambda t: t.entry(output="out/x y.o"),
    "-o over the output key": lambda t: t.entry("-o", "out/x y.o", output="build/out/x y.o"),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_a_module_is_named_for_its_object(tree, form):
    assert tree.extract(OUTPUTS[form](tree)).names == ["out/x y.o"]
    opened = corpus.load(str(tree.output))
    assert opened.output_of(opened.modules[0]) == str(tree.build / "out/x y.o")
    assert opened.source_of(opened.modules[0]) == str(tree.root / "a b.c")


def test_an_o_that_repeats_the_default_still_beats_the_output_key(tree):
    assert tree.extract(tree.entry("-o", "a b.o", output="build/a b.o")).names == ["a b.o"]


def test_an_entrys_environment_reaches_the_compiler(tree):
    (tree.root / "headers").mkdir()
    (tree.root / "headers/only_here.h").write_text("")
    entry = tree.entry("-include", "only_here.h", front=["env", "CPATH=../headers"])
    assert tree.extract(entry).names == ["a b.o"]


def test_flag_edits_are_stored_in_the_corpus(tree):
    tree.extract(tree.entry(), edits=corpus.FlagEdits(additional_flags=["-ffunction-sections"]))
    assert tree.compiled() == {"a b.o": tree.built("-ffunction-sections")}


def test_names_that_differ_only_in_case_stay_apart(tree):
    assert tree.extract(tree.entry("-ox.o"), tree.entry("-oX.o")).names == ["x.o", "X.o~2"]


def test_a_new_corpus_replaces_the_earlier_ones_modules_and_no_other_file(tree):
    tree.extract(tree.entry("-o", "old.o"))
    (tree.output / "notes.txt").write_text("")
    tree.extract(tree.entry("-o", "new.o"))
    found = {path.name for path in tree.output.iterdir()} - {corpus.DESCRIPTION, corpus.ORIGIN}
    assert found == {"new.o.bc", "new.o.cmd", "notes.txt"}


def test_an_object_and_its_copy_in_an_archive_are_one_module(tree):
    tree.built("-Xclang", "-fembed-bitcode=all")
    helpers.run([toolchain.bundled_clang(), "ar", "rc", "lib.a", "ref.o"], cwd=tree.build)
    for _ in range(2):  # The second run must not take the first one's corpus for input.
        assert run_extract(tree.build, tree.build / "corpus").names == ["ref.o"]


def test_a_thin_archives_missing_member_is_skipped_alone(tree):
    for name in ("gone.o", "kept.o"):
        (tree.build / name).write_bytes(tree.built("-Xclang", "-fembed-bitcode=all"))
    ar = [toolchain.bundled_clang(), "ar", "--thin", "rc", "lib.a", "gone.o", "kept.o"]
    helpers.run(ar, cwd=tree.build)
    (tree.build / "gone.o").unlink()
    summary = run_extract(tree.build / "lib.a", tree.output)
    assert summary.names == ["lib.a/kept.o"]
    assert [(what, "No such file" in why) for what, why in summary.skipped] == [
        ("lib.a/gone.o", True)
    ]


def test_an_archive_is_not_read_again_for_each_member(tree, monkeypatch):
    names = [f"{number}.o" for number in range(8)]
    for name in names:
        (tree.build / name).write_bytes(
            tree.built(f'-DTEXT="{name}"', "-Xclang", "-fembed-bitcode=all")
        )
    helpers.run([toolchain.bundled_clang(), "ar", "rc", "lib.a", *names], cwd=tree.build)
    library, sizes_read = tree.build / "lib.a", []

    class Counted(io.FileIO):
        def read(self, size=-1):
            sizes_read.append(len(data := super().read(size)))
            return data

    monkeypatch.setattr(
        "builtins.open",
        lambda path, *a, **k: Counted(path) if path == str(library) else io.open(path, *a, **k),  # noqa: UP020
    )
    assert len(run_extract(library, tree.output).names) == len(names)
    # Once to list its modules, and once to copy them.
    assert 0 < sum(sizes_read) <= 2 * library.stat().st_size


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_read(tree, encoding):
    assert tree.extract(tree.entry(), encoding=encoding).names == ["a b.o"]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS refuses such file names")
def test_bytes_that_are_not_utf8_reach_the_compiler(tree):
    source, define = os.fsdecode(b"../caf\xe9.c"), os.fsdecode(b'-DTEXT="\xff"')
    (tree.build / source).write_text(SOURCE)
    tree.extract(tree.entry(define, source=source), module_filter="caf")
    assert list(tree.compiled().values()) == [tree.built(define, source=source)]


def test_a_database_and_a_corpus_in_utf8_are_read_in_an_ascii_locale(tree):
    tree.extract(tree.entry("-o", "é.o"))
    env = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    helpers.tool("collect", data_path=tree.output, output_path=tree.root / "snapshot", env=env)
    helpers.tool("extract", input=tree.build, output_dir=tree.output, env=env)
    assert tree.compiled() == {"é.o": tree.built()}


def test_a_database_copied_elsewhere_gives_the_same_names(tree, tmp_path):
    (tmp_path / "copies").mkdir()
    (copy := tmp_path / "copies/DATABASE.JSON").write_text(json.dumps([tree.entry()]))
    assert run_extract(copy, tree.output).names == ["a b.o"]


def test_nested_response_files_are_read(tree):
    (tree.build / "outer").write_text("@inner\r\n-o 'x y.o'")
    (tree.build / "inner").write_text(r'"-DTEXT=\"from a file\""')
    tree.extract(tree.entry("@outer"))
    assert tree.compiled() == {"x y.o": tree.built('-DTEXT="from a file"')}


def test_duplicates_collapse_and_variants_stay_apart(tree):
    (tree.root / "sub").mkdir()
    shutil.copy(tree.root / "a b.c", tree.root / "sub")
    variant = tree.entry('-DTEXT="other"', "-o", ".libs/a b.o")
    twin = tree.entry("-o", "../x.o", source="../sub/a b.c")
    summary = tree.extract(tree.entry(), tree.entry(), tree.entry("-MD"), variant, twin)
    assert summary.skipped == []
    plain, other = tree.built(), tree.built('-DTEXT="other"')
    assert tree.compiled() == {"a b.o": plain, ".libs/a b.o": other, "__/x.o": plain}


def test_each_skipped_file_has_its_reason(tree):
    for name, text in {"s.S": "nop", "h.h": "", "bad.c": "int;;x y", "loop": "@loop"}.items():
        (tree.build / name).write_text(text)
    entries = {
        "assembly": tree.entry(source="s.S"),
        "precompiled header": tree.entry("-x", "c-header", source="h.h"),
        "if it is generated": tree.entry(source="generated.c"),
        "error: unknown type name 'x'": tree.entry(source="bad.c"),
        "without optimisation": tree.entry("-O0"),
        "recursive expansion": tree.entry("@loop"),
        "response file gone is missing": tree.entry("@gone"),
        "cannot be split": {**tree.entry(), "arguments": None, "command": "cc 'x"},
        'needs the strings "directory"': {"file": "x.c"},
        "stops before making an object": tree.entry("-S"),
        "unknown argument: '-fno-such-flag'": tree.entry("-fno-such-flag"),
        "names no compiler": {**tree.entry(), "arguments": ["A=1", "ccache"]},
    }
    result = tree.extract(tree.entry(), *entries.values())
    assert result.names == ["a b.o"]
    assert len(result.skipped) == len(entries)
    assert [c for c in entries if not any(c in reason for _, reason in result.skipped)] == []


def test_a_source_that_uses_a_precompiled_header_stands_alone(tree):
    (tree.build / "h.h").write_text("static inline int seven(void) { return 7; }")
    helpers.run(
        tree.entry("-x", "c-header", "-o", "h.pch", source="h.h")["arguments"], cwd=tree.build
    )
    flags = ["-Xclang", "-include-pch", "-Xclang", "h.pch"]
    tree.extract(tree.entry(*flags))
    expected = tree.built(*flags)
    (tree.build / "h.pch").unlink()
    assert tree.compiled() == {"a b.o": expected}


def test_split_dwarf_keeps_the_size_and_writes_nothing(tree, tmp_path):
    tree.extract(tree.entry("-g", "-gsplit-dwarf"))
    (tmp_path / "ours.o").write_bytes(tree.compiled()["a b.o"])
    assert not list(tmp_path.rglob("*.dwo"))
    tree.built("-g", "-gsplit-dwarf")
    assert objects.text_size(str(tmp_path / "ours.o")) == objects.text_size(
        str(tree.build / "ref.o")
    )


def test_coroutines_compile_from_the_corpus(tree):
    (tree.build / "c.cc").write_text(
        """namespace std {
        template <class R> struct coroutine_traits { using promise_type = R::promise_type; };
        template <class = void> struct coroutine_handle {
          static coroutine_handle from_address(void *) noexcept { return {}; } }; }
        struct Wait { bool await_ready() noexcept; void await_resume() noexcept;
          template <class H> void await_suspend(H) noexcept {} };
        struct Task { struct promise_type { Task get_return_object(); Wait initial_suspend();
          Wait final_suspend() noexcept; void return_void(); void unhandled_exception(); }; };
        Task run() { co_await Wait{}; }"""
    )
    tree.extract(tree.entry("-std=c++20", source="c.cc"))
    assert tree.compiled() == {"c.o": tree.built("-std=c++20", source="c.cc")}


def test_a_gcc_build_says_so_and_can_be_extracted_with_a_chosen_clang(tree):
    gcc = fakes.script(tree.root / "gcc", "echo 'gcc (GCC) 12.2.0'")
    entry = tree.entry()
    entry["arguments"][: len(tree.driver)] = [str(gcc)]
    with pytest.raises(errors.CorpusError, match="is not clang.*clang_path="):
        tree.extract(entry)
    assert "Results apply only" in tree.extract(entry, clang_path=tree.compiler.path).warnings[0]
    assert tree.compiled() == {"a b.o": tree.built()}


def test_warnings_name_another_level_and_lto(tree):
    warnings = " ".join(tree.extract(tree.entry("-O2", "-flto=thin")).warnings)
    assert "built with -O2, not -Oz" in warnings
    assert "inlining happens at the link" in warnings
    assert tree.compiled() == {"a b.o": tree.built("-O2")}


def test_an_empty_result_fails_and_keeps_the_earlier_corpus(tree):
    tree.extract(tree.entry())
    with pytest.raises(errors.CorpusError, match="no module could be extracted"):
        tree.extract(tree.entry("-O0"))
    assert list(tree.compiled()) == ["a b.o"]


def test_a_database_past_the_limit_is_refused_unread(tree):
    with open(tree.build / "compile_commands.json", "w") as file:
        file.truncate(compile_database.MAX_DATABASE_BYTES + 1)
    with pytest.raises(errors.CorpusError, match="larger than the limit"):
        run_extract(tree.build, tree.output)


@pytest.mark.parametrize("system", ["cmake", "meson", "bear"])
def test_databases_made_by_real_build_tools(tree, system):
    helpers.need(system)
    env = {"CC": helpers.need("clang-22"), "CFLAGS": "-Oz"}
    (tree.root / "a b.c").write_text('#define TEXT "t"\n' + SOURCE)
    (tree.root / "CMakeLists.txt").write_text('project(p C)\nadd_library(p "a b.c")')
    (tree.root / "meson.build").write_text("project('p', 'c')\nstatic_library('p', 'a b.c')")
    steps = {
        "cmake": ["cmake .. -DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "make"],
        "meson": ["meson setup --buildtype=plain ..", "ninja"],
        "bear": ["bear -- clang-22 -Oz -c '../a b.c'"],
    }
    for step in steps[system]:
        helpers.run(shlex.split(step), cwd=tree.build, env=env)
    tree.compiler = toolchain.inspect(env["CC"])
    (name,) = run_extract(tree.build, tree.output).names
    assert tree.compiled() == {name: (tree.build / name).read_bytes()}


def sizes(data_path, tmp_path):
    report = tmp_path / "sizes.csv"
    helpers.tool(
        "collect", data_path=data_path, output_path=tmp_path / "s", output_performance_path=report
    )
    return {row.split(",")[0]: int(row.split(",")[2]) for row in report.read_text().splitlines()}


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "arm64-apple-macos11"])
@pytest.mark.parametrize("layout", [None, "--format=gnu", "--format=darwin", "--thin"])
def test_embedded_bitcode_in_objects_and_archives(tree, tmp_path, target, layout):
    tree.built(f"--target={target}")
    expected = objects.text_size(str(tree.build / "ref.o"))
    tree.built(f"--target={target}", "-Xclang", "-fembed-bitcode=all")
    name = "an object with a long name.o"
    (tree.build / "ref.o").rename(tree.build / name)
    if layout:
        helpers.run([toolchain.bundled_clang(), "ar", layout, "rc", "lib.a", name], cwd=tree.build)
    source = tree.build / "lib.a" if layout else tree.build
    run_extract(source, tree.output)
    assert sizes(tree.output, tmp_path) == {f"lib.a/{name}" if layout else name: expected}


@pytest.mark.parametrize(
    "target",
    "x86_64-unknown-linux-gnu riscv32-unknown-unknown-elf arm64-apple-macosx11.0.0 "
    "loongarch64-unknown-linux-gnu x86_64-w64-windows-gnu".split(),
)
def test_bare_bitcode_files_keep_their_target(tree, target):
    flags = [f"--target={target}", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
    (tree.build / "m.bc").write_bytes(tree.built(*flags))
    result = run_extract(tree.build, tree.output)
    assert "-flto object" in result.skipped[0].reason
    assert tree.cc1_value("m", "-triple") == target
    assert list(tree.compiled()) == ["m"]


def test_bare_bitcode_with_no_target_is_not_given_one(tree):
    (tree.build / "m.ll").write_text("define void @f() { ret void }")
    helpers.run([helpers.need("llvm-as-22"), "m.ll"], cwd=tree.build)
    with pytest.raises(errors.CorpusError, match="names no target"):
        run_extract(tree.build, tree.output)


@pytest.mark.parametrize("name", ["new\nline", 'q"uo\\te $x', "-dash", "n" * 253])
def test_odd_file_names_are_extracted(tree, name):
    (tree.build / f"{name}.c").write_text(SOURCE)
    tree.extract(tree.entry(source=f"./{name}.c"))
    assert list(tree.compiled().values()) == [tree.built(source=f"./{name}.c")]


def test_an_edit_that_matches_nothing_warns_once_it_cannot_have_been_made(tree):
    edits = [
        "FlagEdits.delete_flags=['-tune-cpu', '-tune']",
        "FlagEdits.replace_flags={'-O7': '-Oz'}",
    ]
    tree.extract(tree.entry())
    for name, flags in {
        "extract": {"input": tree.build, "output_dir": tree.output},
        "collect": {"data_path": tree.output, "output_path": tree.root / "snapshot"},
    }.items():
        printed = helpers.tool(name, gin=edits, **flags).stderr
        assert re.findall(r"warning: FlagEdits.(\w+) has (\S+),", printed) == [
            ("replace_flags", "-O7"),
            ("delete_flags", "-tune"),
        ]


def test_wasm_collects(tree, tmp_path):
    tree.extract(tree.entry("--target=wasm32-unknown-unknown"))
    tree.built("--target=wasm32-unknown-unknown")
    assert sizes(tree.output, tmp_path) == {"a b.o": objects.text_size(str(tree.build / "ref.o"))}


def extract_ir(*flags):
    helpers.run([sys.executable, "-m", "mlgo.corpus.extract_ir", *flags])


def test_a_corpus_from_llvms_extract_ir_collects_unchanged(tmp_path, compiler, project):
    embedded = helpers.Project(tmp_path, compiler, flags=["-Xclang", "-fembed-bitcode=all"])
    embedded.build()
    extract_ir(
        *(
            f"--input={embedded.build_dir}",
            "--input_type=directory",
            f"--output_dir={embedded.corpus}",
        ),
        f"--llvm_objcopy_path={helpers.need('llvm-objcopy-22')}",
    )
    found = sizes(embedded.corpus, tmp_path)
    assert found["a_util.cc.o"] == objects.text_size(str(project.build_dir / "a_util.cc.o"))


@pytest.mark.parametrize("maker", ["ours", "extract_ir local", "extract_ir distributed"])
def test_thinlto_corpora_collect(tmp_path, compiler, maker):
    thin = helpers.Project(tmp_path, compiler, flags=["-flto=thin"])
    *compiles, link = thin.commands()
    distributed = maker.endswith("distributed")
    link += (
        ["--thinlto-index-only"]
        if distributed
        else ["--save-temps=import", "--thinlto-emit-index-files"]
    )
    for words in (*compiles, link):
        helpers.run(words, cwd=thin.build_dir)
    if distributed:
        for name in thin.objects:
            backend = [
                "-Oz",
                f"--target={thin.target}",
                f"-fthinlto-index={name}.thinlto.bc",
                "-x",
                "ir",
                name,
            ]
            backend += [
                "-mllvm",
                "-lto-embed-bitcode=post-merge-pre-opt",
            ]
            words = [*toolchain.driver(compiler.path), *backend, "-c", "-o", f"{name}.native.o"]
            helpers.run(words, cwd=thin.build_dir)
        for name in thin.objects:
            (thin.build_dir / name).unlink()
        flags = [
            f"--input={thin.build_dir}",
            "--input_type=directory",
            "--thinlto_build=distributed",
        ]
        objcopy = f"--llvm_objcopy_path={helpers.need('llvm-objcopy-22')}"
        extract_ir(*flags, objcopy, f"--output_dir={thin.corpus}")
    elif maker == "ours":
        (thin.build_dir / "compile_commands.json").unlink()
        thin.extract()
    else:
        extract_ir(
            "--thinlto_build=local",
            f"--obj_base_dir={thin.build_dir}",
            f"--output_dir={thin.corpus}",
        )
        path = thin.corpus / corpus.DESCRIPTION
        override = ["-cc1", "-triple", "x86_64-unknown-linux-gnu", "-Oz"]
        path.write_text(
            json.dumps({**helpers.read_json(path), "global_command_override": override})
        )
    module = corpus.load(str(thin.corpus)).modules[0]
    assert module.has_thinlto
    if maker == "ours":  # MLGO replaces this flag's value, and fails if there is none.
        command = corpus.read_command(module.file_paths[1])
        assert sum(word.startswith("-fthinlto-index=") for word in command) == 1
    assert any(
        name.startswith("a_util") and size for name, size in sizes(thin.corpus, tmp_path).items()
    )
