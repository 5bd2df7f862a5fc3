"""A module compiles from the corpus alone as it did in the build, or the user is told."""

import re
import shutil

import pytest

from compiler_opt import errors
from compiler_opt.data import corpus
from compiler_opt.testing import fakes
from tests import helpers
from tests.builds.trees import SOURCE, run_extract

BRANCHES = """
void emit(int);
void entry(int x) { if (x) emit(1); else { emit(2); emit(3); } emit(4); }
"""


def assert_stands_alone(tree, *flags):
    """Extracts, moves the corpus, deletes the tree, and compares with the build's object."""
    expected = tree.built(*flags)
    summary = tree.extract(tree.entry(*flags, "-o", "ref.o"))
    assert (summary.checked, summary.warnings) == (1, [])
    shutil.rmtree(tree.root)
    tree.output = tree.output.rename(tree.output.with_name("moved"))
    assert tree.compiled() == {"ref.o": expected}
    return expected


def write_profile(tree, counts="100000\n3"):
    """From text, so that no profile runtime is needed."""
    (tree.root / "a b.c").write_text(BRANCHES)
    instrumented = tree.built("-fprofile-generate", "-S", "-emit-llvm").decode()
    shape = re.search(r"@__profd_entry = .*?} { i64 -?\d+, i64 (\d+),", instrumented)[1]
    (tree.build / "p.txt").write_text(f":ir\nentry\n{shape}\n2\n{counts}\n")
    merge = [helpers.need("llvm-profdata-22"), "merge", "p.txt", "-o", "default.profdata"]
    helpers.run(merge, cwd=tree.build)


@pytest.mark.parametrize("path", ["default.profdata", "../build", "{build}/default.profdata"])
def test_a_profile_is_carried(tree, path):
    write_profile(tree)
    plain = tree.built()
    assert assert_stands_alone(tree, f"-fprofile-use={path.format(build=tree.build)}") != plain


def test_modules_share_a_profile_and_change_with_it(tree):
    digests = []
    for counts in ("100000\n3", "3\n100000"):
        write_profile(tree, counts)
        tree.extract(*(tree.entry("-fprofile-use", "-o", name) for name in ("x.o", "sub/y.o")))
        assert len(list(tree.output.rglob("*.profdata"))) == 1
        digests.append(corpus.load(str(tree.output)).modules[0].digest())
    assert digests[0] != digests[1]
    assert helpers.read_json(tree.output / corpus.ORIGIN)["format_version"] == 2
    shutil.rmtree(next(tree.output.glob("inputs-*")))
    with pytest.raises(errors.CorpusError, match="Copy the whole corpus"):
        tree.compiled()


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("entry:1000:10\n 0: 500\n", "-fprofile-sample-use=../input"),
        ("v1\nf entry\nc 0\n", "-fbasic-block-sections=list=../input"),
        ("entry,cold\n", "-mllvm -forceattrs-csv-path=../input"),
    ],
)
def test_any_file_that_a_flag_names_is_carried(tree, content, flags):
    (tree.root / "input").write_text(content)
    assert_stands_alone(tree, *flags.split())


def test_a_plugin_is_carried(tree):
    (tree.build / "p.c").write_text("int z;")
    helpers.run([helpers.need("clang-22"), "-shared", "-fPIC", "p.c", "-op.so"], cwd=tree.build)
    assert_stands_alone(tree, "-Xclang", "-load", "-Xclang", "./p.so")


def test_a_value_that_happens_to_be_a_files_name_stays(tree):
    for name in ("all", "generic", "pic"):
        (tree.build / name).write_text("")
    assert_stands_alone(tree, "-fno-omit-frame-pointer", "-fPIC")


@pytest.mark.parametrize(
    "assembly",
    [
        '.incbin "../data/logo.bin"',
        '.incbin "../build/../data/logo.bin", 1',
        '.incbin "logo.bin"',
        '.incbin "{data}/logo.bin"',
        '.include "nested.s"',
    ],
)
@pytest.mark.parametrize("form", ["asm({});", "void f(void) {{ asm({}); }}"])
def test_a_file_that_assembly_includes_is_carried(tree, assembly, form):
    (data := tree.root / "data").mkdir()
    (data / "logo.bin").write_bytes(b"a logo")
    (data / "nested.s").write_text('.incbin "logo.bin"\n')
    literal = '"' + assembly.format(data=data).replace('"', '\\"') + '"'
    (tree.root / "a b.c").write_text(SOURCE + form.format(literal))
    assert b"logo" in assert_stands_alone(tree, f"-I{data}")


def test_a_file_that_cannot_be_carried_skips_the_module_with_its_name(tree):
    (tree.root / "a b.c").write_text(r'void f(void) { asm(".include \"x.s\""); }')
    assert "includes x.s, which is missing" in tree.reason(tree.entry())
    (tree.build / "x.s").write_text(f'.incbin "{tree.root}/a b.c"\n')
    assert "x.s, which names a file by an absolute path" in tree.reason(tree.entry())


def test_embedded_bitcode_carries_its_profile_into_one_corpus_after_another(tree, tmp_path):
    write_profile(tree)
    expected = tree.built("-fprofile-use")
    tree.built("-fprofile-use", "-Xclang", "-fembed-bitcode=all")
    assert run_extract(tree.build, tmp_path / "first").checked == 1
    shutil.rmtree(tree.root)
    run_extract(tmp_path / "first", tree.output)
    assert tree.compiled() == {"ref.o": expected}


def test_an_object_that_its_command_does_not_make_is_named(tree):
    tree.built('-DTEXT="an earlier and much longer text"')
    summary = tree.extract(tree.entry("-o", "ref.o"))
    assert summary.checked == 0
    assert re.search(
        r"corpus agrees .* ref\.o \(\d+ bytes, not \d+\).* under a plan", *summary.warnings
    )


def test_a_module_that_compiles_otherwise_than_its_source_is_named(tree):
    # A compiler that aligns functions only when it is given bitcode.
    body = 'case "$*" in *"-x ir"*) set -- "$@" -mllvm -align-all-functions=9;; esac\n'
    odd = fakes.script(tree.root / "odd", f'{body}exec {helpers.need("clang-22")} "$@"')
    words = ["-cc1", "-Oz", "-emit-obj", "-o", "x.o", "-x", "c", "x.c"]
    (tree.build / "x.c").write_text("void a(void) {} void b(void) {}")
    helpers.run([odd, *words], cwd=tree.build)
    (warning,) = tree.extract(
        {**tree.entry(source="x.c"), "arguments": [str(odd), *words]}
    ).warnings
    assert re.match(
        r"size mismatch: x\.o compiles to 513 bytes from the corpus and to 2 from", warning
    )


def test_a_plans_rules_in_the_command_stay_out_of_the_corpus(tree):
    (tree.build / "rules.csv").write_text("twice,function-inline-cost=100000\n")
    rules = ["-mllvm", "-forceattrs-csv-path=rules.csv", "-mllvm", "-inline-cost-full"]
    plain = tree.built()
    assert tree.built(*rules) != plain
    (warning,) = tree.extract(tree.entry(*rules, "-o", "ref.o")).warnings
    assert "built under a plan" in warning
    assert tree.compiled() == {"ref.o": plain}


def test_a_build_recorded_under_a_policy_gives_a_plain_corpus(tree, tmp_path):
    plain, policy = tree.built(), helpers.threshold_policy(tmp_path / "never", -1e6)
    command = [helpers.LAUNCHER, *tree.entry("-o", "ref.o")["arguments"]]
    helpers.run(command, cwd=tree.build, env={"COMPILER_OPT_POLICY": policy})
    recorded = [
        "-mllvm",
        "-enable-ml-inliner=release",
        "-mllvm",
        "-inliner-interactive-channel-base=gone",
        "-mllvm",
        "-regalloc-enable-advisor=release",
    ]
    (warning,) = tree.extract(tree.entry(*recorded, "-o", "ref.o")).warnings
    assert "built under a plan or a policy" in warning
    assert tree.compiled() == {"ref.o": plain}
