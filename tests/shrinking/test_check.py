import json
import os
import shutil
import subprocess

import pytest

from tests import helpers
from tests.shrinking import projects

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


@pytest.mark.parametrize("edit", ["section", "rename"])
def test_an_edit_that_breaks_a_guard_or_a_rule_is_found_from_the_database(tmp_path, compiler, edit):
    project = helpers.Project(tmp_path, compiler)
    project.build()
    project.extract()
    flags = {"binary": project.binary, "output_path": tmp_path / "plan"}
    helpers.tool("tune", data_path=project.corpus, max_compiles_per_module=12, **flags)
    flags = {"binary": project.binary, "plan_path": tmp_path / "plan"}
    assert check(tmp_path, **flags)[0] == 3
    project.build(plan=tmp_path / "plan")
    status, found = check(tmp_path, **flags)
    assert (status, found["plan"]["stale_rules"]) == (0, [])

    if edit == "section":
        helpers.edit(
            tmp_path / "src/a/util.cc", "int second", '__attribute__((section(".ram"))) int second'
        )
    else:
        helpers.edit(tmp_path / "src/a/util.cc", "Stage<3>", "Stage<4>")
    project.build(plan=tmp_path / "plan")
    status, found = check(tmp_path, **flags)
    if edit == "section":
        assert (status, found["plan"]["broken_guards"][0]["function"]) == (3, "second(int)")
    else:
        assert status == 0
        assert {name.partition("::")[0] for name in found["plan"]["stale_rules"]} == {"Stage<3>"}


def test_too_large_is_the_verdict_where_the_plan_is_broken_too(shrunk):
    status, found = check(shrunk.root, binary="shipped", plan_path="plan", max_size=1)
    assert (status, found["verdict"], len(found["problems"])) == (1, "too large", 2)


def test_a_binary_as_large_as_its_baseline_passes(shrunk):
    assert check(shrunk.root, binary="app", baseline="app")[0] == 0


def test_a_plan_that_changes_no_function_is_known_by_its_size(shrunk, tmp_path):
    shutil.copytree(shrunk.plan, tmp_path, dirs_exist_ok=True)
    (tmp_path / "result.json").write_text(json.dumps(shrunk.result() | {"witnesses": {}}))
    assert check(shrunk.root, binary="app", plan_path=tmp_path)[0] == 0
    assert check(shrunk.root, binary="shipped", plan_path=tmp_path)[0] == 3


def test_a_binary_that_is_like_neither_build_could_not_be_checked(shrunk, tmp_path):
    shutil.copytree(shrunk.plan, tmp_path, dirs_exist_ok=True)
    witnesses = {"witnesses": {"main": [1, 2]}}
    (tmp_path / "result.json").write_text(json.dumps(shrunk.result() | witnesses))
    status, found = check(shrunk.root, binary="app", plan_path=tmp_path)
    assert (status, found["plan"]["used"]) == (2, None)
