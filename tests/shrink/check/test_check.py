import json
import os
import shlex
import shutil
import subprocess

import pytest

from compiler_opt.shrink.check import markdown
from tests import helpers
from tests.shrink import projects

pytestmark = projects.linux_only


def check(cwd, env=None, **flags):
    words = helpers.command("check", "--json", **flags)
    env = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def test_too_large_is_told_from_could_not_check(shrunk, tmp_path):
    last = shrunk.result()["steps"][-1]
    size = last["text"] + last["data"]
    assert check(shrunk.root, binary="app", max_size=size)[0] == 0
    status, found = check(shrunk.root, binary="app", max_size=size - 1)
    assert (status, found["verdict"], found["size"]) == (1, "too large", size)
    (tmp_path / "cut").write_bytes(shrunk.binary.read_bytes()[:500])
    for flags in ({"binary": "none"}, {"binary": "Makefile"}, {"binary": tmp_path / "cut"}):
        assert check(shrunk.root, max_size=1, **flags)[0] == 2
    assert check(shrunk.root, binary="app", baseline="none")[0] == 2
    assert check(shrunk.root, binary="app", plan_path="src")[0] == 2
    assert (
        subprocess.run(helpers.command("check", max_size="big"), capture_output=True).returncode
        == 2
    )


def test_a_baseline_names_the_functions_that_grew(copied):
    copied.make()
    shutil.copy(copied.binary, copied.root / "old")
    helpers.edit(
        copied.root / "src/a/util.cc",
        "int second(int x) {",
        "int second(int x) {" + "emit(x);" * 20,
    )
    copied.make()
    status, found = check(copied.root, binary="app", baseline="old")
    assert (status, [row["name"] for row in found["grew"]]) == (1, ["second(int)"])
    assert (
        "second(int)"
        in helpers.tool("check", ok=False, cwd=copied.root, binary="app", baseline="old").stdout
    )
    assert check(copied.root, binary="old", baseline="app")[0] == 0
    helpers.run(["strip", "old"], cwd=copied.root)
    status, found = check(copied.root, binary="app", baseline="old")
    assert (status, found["grew"]) == (1, None)
    assert check(copied.root, binary="old", plan_path="plan")[0] == 2


def test_a_build_that_left_the_plan_out_fails(shrunk):
    status, found = check(shrunk.root, binary="app", plan_path="plan")
    assert (status, found["plan"]["used"], found["plan"]["broken_guards"]) == (0, True, None)
    status, found = check(shrunk.root, binary="shipped", plan_path="plan")
    assert (status, found["plan"]["used"]) == (3, False)


@pytest.mark.slow
def test_an_lto_plans_rules_and_guards_are_checked_on_its_build(copied):
    flags = {"binary": "app", "plan_path": "plan"}
    flags["build_command"] = f"make -B 'CXX={helpers.LAUNCHER} clang++-22'"
    (copied.plan / "rules/other.csv").write_text("elsewhere,function-inline-cost=100000\n")
    other = '{"binary": "other", "lto": "full", '
    other += '"passes": "forceattrs,lto<O2>", "rules": "rules/other.csv"},'
    helpers.edit(copied.plan / "plan.json", '"links": [', f'"links": [{other}')
    env, before = {"COMPILER_OPT_PLAN": copied.plan}, copied.plan_files()
    status, found = check(copied.root, env, **flags)
    assert (status, found["plan"]["stale_rules"], found["plan"]["broken_guards"]) == (0, [], [])
    assert found["plan"]["rules"] > 0
    assert copied.plan_files() == before
    assert check(copied.root, **flags)[0] == 3

    helpers.edit(copied.plan / "plan.json", '"keep": []', '"keep": ["."]')
    status, found = check(copied.root, env, **flags)
    assert (status, found["plan"]["broken_guards"][0]["guard"]) == (3, "keep")


def test_a_file_that_bypasses_the_plan_is_named_and_an_edit_is_no_fault(copied):
    helpers.edit(copied.root / "src/stage.h", "emit(total); }", "emit(total); emit(1); }")
    copied.make(copied.plan)
    assert check(copied.root, binary="app", plan_path="plan")[0] == 0
    helpers.run(["make", "-B", "src/a/util.o"], cwd=copied.root)
    launched = ["make", f"CXX={helpers.LAUNCHER} clang++-22"]
    helpers.run(launched, cwd=copied.root, env={"COMPILER_OPT_PLAN": copied.plan})
    status, found = check(copied.root, binary="app", plan_path="plan")
    assert (status, found["plan"]["used"]) == (3, False)
    assert {part.rpartition(" ")[2] for part in found["plan"]["not_applied"]} == {"src/a/util.cc"}


@pytest.mark.slow
def test_an_edit_that_breaks_a_guard_or_a_rule_is_found_by_building(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    project.build()
    project.extract()
    flags = {"binary": project.binary, "output_path": tmp_path / "plan"}
    helpers.tool("tune", data_path=project.corpus, max_compiles_per_module=12, **flags)
    flags = {"binary": project.binary, "plan_path": tmp_path / "plan"}
    assert check(tmp_path, **flags)[0] == 3
    project.build(plan=tmp_path / "plan")
    assert check(tmp_path, **flags)[0] == 0
    helpers.edit(
        tmp_path / "plan/rules/b/util.cc.csv", "\n", "\ngone,function-inline-cost=100000\n"
    )
    assert check(tmp_path, **flags)[1]["plan"]["not_applied"] == ["the rules for b/util.cc"]

    helpers.edit(
        tmp_path / "src/a/util.cc", "int second", '__attribute__((section(".ram"))) int second'
    )
    flags["build_command"] = " && ".join(map(shlex.join, project.commands()))
    status, found = check(project.build_dir, {"COMPILER_OPT_PLAN": tmp_path / "plan"}, **flags)
    assert (status, found["plan"]["stale_rules"]) == (3, ["gone"])
    assert "second(int)" in {row["function"] for row in found["plan"]["broken_guards"]}


def test_too_large_is_the_verdict_where_the_plan_is_broken_too(shrunk):
    status, found = check(shrunk.root, binary="shipped", plan_path="plan", max_size=1)
    assert (status, found["verdict"], len(found["problems"])) == (1, "too large", 2)


def test_a_binary_as_large_as_its_baseline_passes(shrunk):
    assert check(shrunk.root, binary="app", baseline="app")[0] == 0


def test_a_plan_with_no_marks_is_known_only_by_its_very_size(shrunk, copied):
    shutil.rmtree(copied.plan / "marks")
    helpers.edit(copied.plan / "plan.json", '"marks": true', '"marks": false')
    assert check(copied.root, binary=shrunk.binary, plan_path="plan")[0] == 0
    status, found = check(copied.root, binary=shrunk.root / "shipped", plan_path="plan")
    assert (status, found["plan"]["used"]) == (2, None)
    assert "Did every compile go through compiler-opt-cc" in found["problems"][0]


@pytest.mark.parametrize("how", ["--strip-sections", "--only-keep-debug"])
def test_a_copy_that_cannot_be_weighed_passes_no_limit(shrunk, tmp_path, how):
    helpers.run([helpers.need("llvm-objcopy-22"), how, shrunk.binary, tmp_path / "copy"])
    assert check(tmp_path, binary="copy", max_size=1000)[0] == 2


def test_a_renamed_binary_is_noted_by_its_link_and_fails_but_a_copy_passes(copied):
    copied.make(copied.plan)
    shutil.copy(copied.binary, copied.root / "copy")
    assert check(copied.root, binary="copy", plan_path="plan")[0] == 0
    helpers.edit(copied.root / "Makefile", "app:", "renamed:")
    words = ["make", f"CXX={helpers.LAUNCHER} clang++-22"]
    done = helpers.run(words, cwd=copied.root, env={"COMPILER_OPT_PLAN": copied.plan})
    assert "the plan is for app, so the link of renamed gets none of it" in done.stderr
    status, found = check(copied.root, binary="renamed", plan_path="plan")
    assert (status, "the plan is for app" in found["problems"][0]) == (3, True)


def test_only_check_itself_can_turn_its_guards_off_and_it_builds_twice(copied):
    helpers.edit(copied.plan / "plan.json", '"keep"', '"guards": {"enabled": false}, "keep"')
    flags = {"binary": "app", "plan_path": "plan", "cwd": copied.root}
    flags["build_command"] = f"echo >>builds; make -B 'CXX={helpers.LAUNCHER} clang++-22'"
    flags["env"] = {"COMPILER_OPT_PLAN": copied.plan}
    assert "Broken guards: none.\n" in helpers.tool("check", **flags).stdout
    assert (copied.root / "builds").read_text() == "\n\n"
    printed = helpers.tool("check", gin=["Guards.enabled=False"], **flags).stdout
    assert "The guards did not run" in printed and "Broken" not in printed


def test_the_markdown_has_no_output_or_path_of_the_build(copied):
    flags = {"binary": copied.binary, "plan_path": "plan", "markdown": "size.md"}
    _, found = check(copied.root, build_command="echo TOKEN=7c2e; false", **flags)
    assert "7c2e" in found["problems"][0]
    assert (copied.root / "size.md").read_text() == (
        "### `app`: could not check\n\n- `--build_command exited with status 1.`\n"
    )


def test_the_markdown_fits_a_comment():
    record = {"binary": "app", "verdict": "plan broken", "problems": ["x" * 5000] * 5000}
    assert len(markdown.render(record, None)) < 10_000
