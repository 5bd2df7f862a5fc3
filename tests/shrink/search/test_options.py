"""LLVM's options as part of a plan."""

import json

import pytest

from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import ON, Scope
from compiler_opt.llvm import llvm_options, objects, toolchain
from compiler_opt.shrink.search import flips
from compiler_opt.testing import fakes
from tests import helpers

LOOPS = "void use(int, int, int, int);" + "".join(
    f"void loop{n}(int *a, short *b, long *c, int n) {{ for (int i = 0; i < n; i++) "
    f"use(a[i * 3] + 0x1234{n}, b[i * 5] ^ 0x54321, c[i * 7] * 0x7654{n}, i); }}\n"
    for n in range(40)
)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("options")
    (root / "a.c").write_text(LOOPS)
    words = [helpers.need("clang-22"), "--target=thumbv7em-none-eabi", "-Oz", "-c", "a.c"]
    entry = {"directory": str(root), "file": "a.c", "arguments": words}
    (root / "compile_commands.json").write_text(json.dumps([entry]))
    helpers.tool("extract", input=root, output_dir=root / "corpus")
    helpers.tool("tune", data_path=root / "corpus", output_path=root / "plan")
    return root, words, helpers.read_json(root / "plan/result.json")


def built(root, words, plan):
    helpers.run([helpers.LAUNCHER, *words], cwd=root, env={"COMPILER_OPT_PLAN": plan})
    return objects.text_size(str(root / "a.o"))


def test_options_that_pay_are_found_and_applied_with_their_own_release_only(tuned):
    root, words, result = tuned
    assert (
        sum(row["saved"] for row in result["options"])
        == result["default_size"] - result["policy_size"]
        > 0
    )
    assert built(root, words, root / "plan") == result["policy_size"]
    older = [helpers.need("clang-19"), *words[1:]]
    assert built(root, older, root / "plan") == built(root, older, "")


def test_a_setting_takes_them_out_and_a_kept_function_does_not(tuned, tmp_path):
    root, words, result = tuned
    helpers.run(["cp", "-r", root / "plan", tmp_path])
    flags = {"data_path": root / "corpus", "output_path": tmp_path / "plan"}
    helpers.tool("tune", keep="loop3", max_compiles_per_module=1, **flags)
    assert built(root, words, tmp_path / "plan") == result["policy_size"]
    helpers.tool("tune", gin=["Tune.llvm_options=False"], **flags)
    assert built(root, words, tmp_path / "plan") == result["default_size"]


def test_a_plan_cannot_set_an_option_that_is_not_listed(tuned, tmp_path):
    root, words, result = tuned
    helpers.run(["cp", "-r", root / "plan", tmp_path])
    helpers.edit(tmp_path / "plan/plan.json", result["options"][0]["option"], "-enable-ipra")
    done = helpers.run(
        [helpers.LAUNCHER, *words], cwd=root, env={"COMPILER_OPT_PLAN": tmp_path / "plan"}
    )
    assert "-enable-ipra is not an option that a plan may set" in done.stderr


def test_only_options_that_the_compiler_knows_are_tried(tmp_path):
    clang = helpers.need("clang-22")
    assert llvm_options.supported(toolchain.inspect(clang)) == list(llvm_options.REASONS)
    picky = fakes.script(
        tmp_path / "clang", f'case "$*" in *-disable-lsr*) exit 1;; esac; exec {clang} "$@"'
    )
    assert llvm_options.REASONS.keys() - llvm_options.supported(toolchain.inspect(str(picky))) == {
        "-disable-lsr"
    }


@pytest.mark.parametrize("release", [19, 22])
def test_no_supported_clang_has_renamed_an_option(release):
    compiler = toolchain.inspect(helpers.need(f"clang-{release}"))
    newer = {option for option in llvm_options.REASONS if "ext-tsp" in option and release < 20}
    assert llvm_options.REASONS.keys() - llvm_options.supported(compiler) == newer


def test_one_value_of_an_option_replaces_another():
    low, high = (LlvmOption(f"-outliner-benefit-threshold={n}") for n in (3, 32))
    others = {LlvmOption("-disable-lsr"): ON, low.within(Scope.BEFORE_LINK): ON}
    assert flips.applied([flips.Flip(high)], {low: ON, **others}) == {high: ON, **others}
