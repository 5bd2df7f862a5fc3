"""A plan is never lost, half written, or replaced by a worse one in silence."""

import json
import shutil
import subprocess
import sys

import pytest

from compiler_opt import errors
from compiler_opt.builds import user_build
from compiler_opt.shrink.plan import index, plan
from tests import helpers
from tests.shrink import projects
from tests.shrink.guards.projects import Project
from tests.shrink.search.test_tuner import build_command

pytestmark = projects.linux_only
MAIN = {"main.c": '#include "a b$.h"\nint main(int n, char **v) { return table[n]; }'}
SOURCES = {**MAIN, "a b$.h": "const char table[900] = {0, 0, 7};"}


def published(path):
    paths = (each.relative_to(path) for each in path.rglob("*") if each.is_file())
    return {each: (path / each).read_bytes() for each in paths if "/." not in f"/{each}"}


def assert_whole_wherever_stopped(root, name, **flags):
    before, states = published(root / "plan"), root / "states"
    states.mkdir()
    words = helpers.command(name, **flags)[3:]
    script = helpers.ROOT / "tests/shrink/stopping.py"
    helpers.run([sys.executable, script, root / "plan", states, name, *words], cwd=root)
    after, seen = published(root / "plan"), set()
    assert sum(before.get(each) != after[each] for each in after) > 2

    def which(state):
        found = published(state).items()
        return {(False, True)[each is after] for each in (before, after) if each.items() <= found}

    for state in sorted(states.iterdir()):
        if (state / ".publishing").exists():
            copy = shutil.copytree(state, root / "for cmake" / state.name)
            # As a script it stops where it would need a project, which is after it has read itself.
            subprocess.run([helpers.need("cmake"), "-P", copy / "plan.cmake"], capture_output=True)
            assert which(copy), state
        plan.read(str(state)), plan.read(str(state / ".search/draft"))
        assert which(state), state
        seen |= {(state.name[4:], is_new) for is_new in which(state)}
    assert seen == {("kill", False), ("kill", True), ("full", False)}
    said = (root / "states.log").read_text()
    assert "Traceback" not in said
    assert said.count("error: No space left") == len(list(states.glob("*-full")))


@pytest.mark.slow
def test_shrink_leaves_a_whole_plan_wherever_it_is_killed_or_the_disk_fills(copied):
    assert_whole_wherever_stopped(copied.root, "shrink", **copied.flags(num_workers=1))


@pytest.fixture
def tuned(tmp_path, compiler):
    """A project whose plan has only a few rules, and the flags that would find more."""
    project = helpers.Project(tmp_path, compiler)
    project.build(), project.extract()
    flags = {"data_path": project.corpus, "output_path": tmp_path / "plan", "num_workers": 1}
    flags |= {"binary": project.binary, "gin": helpers.QUICK_SHRINK}
    helpers.tool("tune", module_filter="b_util", max_compiles_per_module=4, **flags)
    return flags | {"build_command": build_command(project), "max_compiles_per_module": 4}


@pytest.mark.slow
def test_tune_leaves_a_whole_plan_wherever_it_is_killed_or_the_disk_fills(tmp_path, tuned):
    assert_whole_wherever_stopped(tmp_path, "tune", **tuned)


@pytest.mark.slow
def test_tests_that_stop_passing_cost_no_rule(tmp_path, tuned):
    before = published(tmp_path / "plan")
    error = helpers.error_of("tune", test_command=f"mkdir {tmp_path}/once", **tuned)
    assert "no flag or rule is to blame" in error
    assert published(tmp_path / "plan") == before
    assert not index.read(str(tmp_path / "plan/.search/draft")).dropped


@pytest.mark.parametrize("step", ["test_command", "build_command"])
def test_an_outage_is_blamed_on_no_flag_and_is_not_remembered(tmp_path, step):
    project, flags = (
        Project(tmp_path, SOURCES),
        {"build_command": "make -sB", "test_command": "./app"},
    )
    # It passes as shipped, and then fails under any plan until it is mended.
    flags[step] += ' && { test -z "$COMPILER_OPT_PLAN" || test -e mended; }'
    assert "no flag or rule is to blame" in project.shrink(ok=False, **flags).stderr
    assert not (project.plan / "plan.json").exists()
    (tmp_path / "mended").touch()
    project.shrink(**flags)
    assert "gc-sections" in index.read(str(project.plan)).flags


def test_rules_that_tune_may_no_longer_use_are_set_aside(tmp_path, tuned):
    before = plan.read(str(tmp_path / "plan")).settings
    del tuned["build_command"]
    assert "warning: the earlier plan has" in helpers.tool("tune", keep=".", **tuned).stderr
    assert plan.read(str(tmp_path / "plan/.search/earlier")).settings == before
    assert before and not plan.read(str(tmp_path / "plan")).settings


def test_a_smaller_plan_that_may_not_stay_is_named_and_set_aside(copied):
    before = plan.read(str(copied.plan))
    said = copied.shrink(time_budget="0.1s", keep="main", gin=[]).stderr
    assert "bytes smaller, but it does not keep main" in said
    assert plan.read(str(copied.plan / ".search/earlier")).effect == before.effect


@pytest.mark.parametrize("name", ["main.c", "a b$.h", "Makefile"])
def test_an_edit_during_the_run_is_named_and_credited_to_no_flag(tmp_path, name):
    project = Project(tmp_path, SOURCES)
    command = f"! test -e app || echo >>'{name}'; make -sB"
    assert f"error: {name} changed" in project.shrink(ok=False, build_command=command).stderr
    assert not (project.plan / "plan.json").exists()


def test_a_file_that_is_only_touched_or_that_the_build_writes_is_no_edit(tmp_path):
    project = Project(tmp_path, SOURCES)
    header = 'echo "const char table[9]; // $$" >"a b\\$.h"'
    project.shrink(
        build_command=f"! test -e app || touch main.c; {header}; make -sB", time_budget=1
    )


def test_a_second_run_is_kept_out_of_the_tree(tmp_path):
    project = Project(tmp_path, SOURCES)
    with user_build.UserBuild("make other", None, [str(tmp_path / "other")], 1).claim_tree():
        assert "another run is building in" in project.shrink(ok=False).stderr
    assert not project.binary.exists()


def with_one_null(value, key=None):
    """Each way to put a null in a record, with the key that it is then under."""
    yield key, None
    if isinstance(value, dict):
        for name, item in value.items():
            yield from ((k, {**value, name: new}) for k, new in with_one_null(item, name))
    elif isinstance(value, list) and value:
        yield from ((k, [new, *value[1:]]) for k, new in with_one_null(value[0], key))


def test_a_null_anywhere_in_plan_json_is_named(copied):
    cases = list(with_one_null(helpers.read_json(copied.plan / "plan.json")))[1:]
    assert len(cases) > 30
    for key, record in cases:
        (copied.plan / "plan.json").write_text(json.dumps(record))
        with pytest.raises(errors.PlanError) as caught:
            index.read(str(copied.plan))
        assert f'"{key}" is null' in str(caught.value) or key == "format_version"


@pytest.mark.slow
def test_a_static_library_still_links_with_gcc_under_our_lto(tmp_path):
    sources = {
        "main.c": "int twice(int), half(int); int main(void) { return half(twice(0)); }",
        "twice.c": "int twice(int x) { return 2 * x; }",
        "half.c": "int half(int x) { return x / 2; }",
    }
    # No link takes the second library.
    more = (
        "libtwice.a: twice.o half.o\n\tar rcs $@ $< && mkdir -p out && ar rcs out/libhalf.a half.o"
    )
    project = Project(tmp_path, sources, "-Os", inputs="main.o half.o libtwice.a", more=more)
    project.shrink("--allow=lto", test_command="./app")
    project.make(project.plan)
    assert project.address("twice") is project.address("half") is None
    libraries = ["libtwice.a", "out/libhalf.a"]
    helpers.run([helpers.need("gcc"), "-fno-use-linker-plugin", "main.c", *libraries], cwd=tmp_path)
    helpers.run([tmp_path / "a.out"])
