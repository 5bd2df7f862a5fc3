"""An entry means what it means to its compiler, behind any wrapper."""

import shlex

import pytest

from compiler_opt.llvm import objects, toolchain
from compiler_opt.testing import fakes
from tests import helpers
from tests.builds.trees import FLAGS, SOURCE


def with_compiler(tree, *words):
    return {**tree.entry(), "arguments": [*map(str, words), FLAGS[-1], "-c", "../a b.c"]}


@pytest.mark.parametrize(
    "line",
    [
        "cd build && {}",
        "cd 'build';{}",
        "(cd build && mkdir -p made && {} >log 2>&1 && touch stamp)",
        "cd build && sh -c {script}",
        "env -C build {}",
    ],
)
def test_a_line_of_shell_gives_its_compile_and_runs_nothing_else(tree, line):
    command = shlex.join(tree.entry()["arguments"])
    line = line.format(command, script=shlex.quote(f"{command} || touch failed"))
    tree.extract({"directory": str(tree.root), "file": "a b.c", "command": line})
    assert list(tree.compiled().values()) == [tree.built()]


@pytest.mark.parametrize("front", [["./gomacc"], ["nice", "-n", "5"], ["sh", "gomacc", "ccache"]])
def test_an_unknown_wrapper_is_seen_through(tree, front):
    fakes.script(tree.build / "gomacc", 'exec "$@"')
    assert tree.extract(tree.entry(front=front)).warnings == []
    assert tree.compiled() == {"a b.o": tree.built()}


@pytest.mark.parametrize("name", ["toolchain-cc", "compile"])
def test_flags_that_a_wrapper_adds_are_kept(tree, name):
    (tree.build / "flags").write_text("-Oz -ffunction-sections")
    fakes.script(tree.build / name, f'exec {shlex.join(tree.driver)} "$@" $(cat flags)')
    tree.extract(with_compiler(tree, f"./{name}", FLAGS[0]))
    assert tree.compiled() == {"a b.o": tree.built("-ffunction-sections")}


@pytest.mark.parametrize(
    "body", [None, '"$@" && touch "$last"', '"$@" && echo >"$last.lo"', 'rm "$last"; "$@"']
)
def test_a_wrapper_that_is_gone_or_touches_objects_is_left_out_and_named(tree, body):
    if body:
        fakes.script(
            tree.build / "wrap",
            f'for word; do [ "$flag" = -o ] && last=$word; flag=$word; done; {body}',
        )
    tree.built()
    (warning,) = tree.extract(tree.entry("-o", "ref.o", front=["./wrap"])).warnings
    assert warning.startswith("./wrap is not installed or failed a dry run")
    assert tree.compiled() == {"ref.o": tree.built()}


def test_the_level_and_output_may_come_from_a_configuration_file(tree):
    (tree.build / "size.cfg").write_text("-Oz -o configured.o")
    tree.extract(with_compiler(tree, *tree.driver, FLAGS[0], "--config=./size.cfg"))
    assert tree.compiled() == {"configured.o": tree.built()}


@pytest.mark.parametrize(
    "flags",
    [
        "-MJ kept",
        "-gen-cdb-fragment-path cdb -ffunction-sections",
        "--write-user-dependencies --serialize-diagnostics kept",
        "-Xclang -dependency-dot -Xclang kept -Xclang -header-include-file -Xclang h",
        "-save-temps=obj -save-stats -fproc-stat-report=kept",
        "-fsave-optimization-record -foptimization-record-file={build}/kept",
        "-ftime-report -mllvm -info-output-file={build}/kept",
        "-fmodules -fmodules-cache-path=cache -include unit.h",
        "--coverage",
    ],
)
def test_no_flag_makes_extract_or_a_later_compile_write_to_the_tree(tree, flags, monkeypatch):
    (tree.build / "kept").write_text("the user's")
    (tree.build / "unit.h").write_text("int unit(void);")
    (tree.build / "module.modulemap").write_text('module unit { header "unit.h" }')
    flags = [flag.format(build=tree.build) for flag in flags.split()]
    monkeypatch.chdir(tree.build)
    tree.extract(tree.entry(*flags, "-o", "ref.o"))
    before, compiled = tree.files(), tree.compiled()
    assert tree.files() == before
    # Sizes, since coverage and -save-temps number or order local symbols otherwise.
    sizes = [objects.text_size_of(data, "") for data in (compiled["ref.o"], tree.built(*flags))]
    assert sizes[0] == sizes[1]


def test_a_command_that_also_links_gives_each_source_once(tree):
    (tree.build / "b.c").write_text("int b(void) { return 1; }")
    words = [*tree.driver, *FLAGS, "../a b.c", "b.c", "gone.o", "-o", "app"]
    proper = [tree.compiler.path, "-cc1", "-Oz", "-emit-obj", "-o", "b-12.o", "-x", "c", "b.c"]
    pairs = (("../a b.c", words), ("b.c", words), ("b.c", proper))
    summary = tree.extract(*({**tree.entry(source=s), "arguments": w} for s, w in pairs))
    assert summary.skipped == []
    assert tree.compiled() == {"a b.o": tree.built(), "b.o": tree.built(source="b.c")}


def test_a_cc1_entry_alone_is_a_module(tree):
    words = ["-cc1", "-triple", "riscv32-unknown-elf", "-Oz", "-emit-obj", FLAGS[-1], "-x", "c"]
    tree.extract(
        {**tree.entry(), "arguments": [tree.compiler.path, *words, "../a b.c", "-o", "x.o"]}
    )
    assert tree.cc1_value("x.o", "-triple") == "riscv32-unknown-elf"


@pytest.mark.parametrize("is_built", [True, False])
def test_of_several_entries_for_one_object_the_one_that_made_it_is_kept(tree, is_built):
    short, long = '-DTEXT="1"', '-DTEXT="a longer text"'
    expected = tree.built(short if is_built else long)
    if not is_built:
        (tree.build / "ref.o").unlink()
    summary = tree.extract(tree.entry(short, "-o", "ref.o"), tree.entry(long, "-o", "ref.o"))
    assert tree.compiled() == {"ref.o": expected}
    assert ["entries with different flags write" in why for _, why in summary.skipped] == [True]
    assert summary.warnings == []


def test_a_cross_gccs_name_gives_the_target_and_its_own_flags_are_listed(tree):
    only_gcc = [
        "-Wa,-adhln=a.lst",
        "-fconserve-stack",
        "-fno-reorder-functions",
        "-mfp16-format=ieee",
    ]
    (tree.build / "flags").write_text(" ".join(only_gcc))
    entry = with_compiler(tree, "/gone/arm-none-eabi-gcc", "-Os", "-mcpu=cortex-m0plus", "@flags")
    summary = tree.extract(entry, clang_path=tree.compiler.path)
    assert tree.cc1_value("a b.o", "-triple") == "thumbv6m-unknown-none-eabi"
    assert summary.warnings[1].partition("dropped: ")[2].split() == only_gcc


def test_an_installed_gcc_is_asked_for_its_target_and_its_library(tree):
    (tree.root / "library").mkdir()
    (tree.root / "library/newlib.h").write_text("")
    (tree.root / "a b.c").write_text("#include <newlib.h>" + SOURCE)
    listing = f"#include <...> search starts here:\n {tree.root}/library\nEnd of search list."
    body = f"case $* in -dumpmachine) echo riscv32-unknown-elf;; *-v*) echo '{listing}' >&2;; esac"
    gcc = fakes.script(tree.build / "vendor-gcc", body)
    tree.extract(with_compiler(tree, gcc, "-Os"), clang_path=tree.compiler.path)
    assert tree.cc1_value("a b.o", "-triple") == "riscv32-unknown-unknown-elf"


def test_a_real_gccs_build_is_extracted_with_its_headers(tree):
    (tree.root / "a b.c").write_text("#include <stdio.h>\n#include <stdatomic.h>" + SOURCE)
    entry = with_compiler(tree, helpers.need("g++"), "-x", "c", "-Os", "-fno-tree-pre")
    assert tree.extract(entry, clang_path=helpers.need("clang-22")).names == ["a b.o"]


def test_another_clangs_default_target_is_carried_over(tree):
    (tree.build / "aarch64-linux-gnu-clang").symlink_to(helpers.need("clang-19"))
    entry = with_compiler(tree, "./aarch64-linux-gnu-clang", "-Oz")
    tree.extract(entry, clang_path=toolchain.bundled_clang())
    assert tree.cc1_value("a b.o", "-triple") == "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["/gone/gcc"], "its target is unknown"),
        (["/gone/arm-none-eabi-gcc", "-mcpu=not-yet-made"], "not-yet-made"),
        (["/gone/pdp11-aout-gcc"], "unknown target triple"),
    ],
)
def test_a_target_is_never_guessed(tree, words, cause):
    assert cause in tree.reason(with_compiler(tree, *words, "-Os"), clang_path=tree.compiler.path)
