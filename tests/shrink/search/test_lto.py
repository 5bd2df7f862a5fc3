"""Plans for builds with -flto, with real clang and lld."""

import shutil
import subprocess
import sys

import pytest

from compiler_opt.compiling.kinds import InliningRule, LlvmOption
from compiler_opt.compiling.setting import ON
from compiler_opt.compiling.workers import executors
from compiler_opt.llvm import llvm_options, objects
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import index, plan
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import link_program
from compiler_opt.tools import setup
from tests import helpers
from tests.shrink.search.lto_project import LtoProject

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="links with ld.lld")


@pytest.mark.parametrize(
    ("lto", "target"), [("full", "thumbv7em-none-eabi"), ("thin", "x86_64-linux-gnu")]
)
@pytest.mark.slow
def test_a_link_that_calls_lld_itself_gets_the_size_that_tune_measured(tmp_path, lto, target):
    project = LtoProject(tmp_path, lto, target)
    project.extract()
    plain = objects.text_size(str(project.binary))
    result = project.tune(build_command=project.script())
    assert project.build(plan=project.plan, strict=1) == ""
    assert (
        objects.text_size(str(project.binary))
        == result["policy_size"]
        < plain
        == result["default_size"]
    )
    assert result["compiles"] <= 24

    resumed = project.tune(24, build_command=project.script())
    assert (resumed["policy_size"], resumed["compiles"]) == (
        result["policy_size"],
        result["compiles"],
    )
    shutil.rmtree(project.plan / ".search")
    assert project.tune(1)["policy_size"] == result["policy_size"]


def test_guards_keep_and_tests_hold_in_a_link(tmp_path):
    project = LtoProject(tmp_path, "full", "thumbv7em-none-eabi")
    helpers.edit(
        tmp_path / "src/b/util.cc", "int mode", '__attribute__((section(".ram"))) int mode'
    )
    project.extract()
    plain = set(objects.symbol_table(str(project.binary)).symbols)
    check = f"grep -q _Z6neededii {project.binary}"
    result = project.tune(40, keep="^kept", build_command=project.script(), test_command=check)
    kept = {name for name in plain if name in ("_Z4modeii", "_Z4keptii", "_Z6neededii")}
    assert len(kept) == 3
    assert kept <= set(objects.symbol_table(str(project.binary)).symbols)
    assert result["policy_size"] < result["default_size"]
    assert {"keep", "section"} <= {row["guard"] for row in result["refusals"]}
    assert result["dropped_by_tests"] == ["_Z6neededii"]


@pytest.mark.slow
def test_plan_cmake_and_the_launcher_give_one_program_and_another_linker_a_message(tmp_path):
    project = LtoProject(tmp_path, "full")
    sources = " ".join(name for name in helpers.SOURCES if name.endswith(".cc"))
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(app CXX)\nadd_executable(app {sources})"
    )

    def build(name, *defines, **env):
        defines = [
            "CXX_COMPILER=clang++-22",
            "CXX_FLAGS=-Oz -flto",
            "EXE_LINKER_FLAGS=-fuse-ld=lld",
            *defines,
        ]
        words = [helpers.need("cmake"), "-GNinja", "-B", name, *(f"-DCMAKE_{d}" for d in defines)]
        helpers.run(words, cwd=tmp_path)
        done = helpers.run(["ninja", "-C", name], cwd=tmp_path, env=env)
        return done.stdout + done.stderr

    build("plain")
    flags = {"binary": "plain/app", "output_dir": project.corpus, "cwd": tmp_path}
    helpers.tool("extract", build_command="cmake --build plain --clean-first", **flags)
    result = project.tune(50)
    with (project.plan / "rules/app.csv").open("a") as file:
        file.write("gone,function-inline-cost=100000\n")
    assert "CSV" not in build("a", f"PROJECT_INCLUDE={project.plan}/plan.cmake")
    launchers = [f"CXX_{kind}_LAUNCHER={helpers.LAUNCHER}" for kind in ("COMPILER", "LINKER")]
    assert "CSV" not in build(
        "b", *launchers, COMPILER_OPT_PLAN=project.plan, COMPILER_OPT_STRICT=1
    )
    assert (tmp_path / "a/app").read_bytes() == (tmp_path / "b/app").read_bytes()
    assert (
        objects.text_size(str(tmp_path / "a/app")) == result["policy_size"] < result["default_size"]
    )
    assert subprocess.call([tmp_path / "a/app"]) == subprocess.call([tmp_path / "plain/app"])

    parts = plan.read(path := str(project.plan)).parts
    endings = {**parts[-1].settings, **dict.fromkeys(map(LlvmOption, llvm_options.ENDINGS), ON)}
    changed = [*parts[:-1], plan.ModulePlan(parts[-1].entry, endings)]
    plan.write(path, plan.Plan(index.read(path), changed))
    (tmp_path / "b/app").unlink()
    build("a"), build("b", COMPILER_OPT_PLAN=project.plan, COMPILER_OPT_STRICT=1)
    assert "function(sink)" in (tmp_path / "a/build.ninja").read_text()
    assert (tmp_path / "a/app").read_bytes() == (tmp_path / "b/app").read_bytes()

    (tmp_path / "m.c").write_text("int main(void) { return 0; }")
    env = {"COMPILER_OPT_PLAN": project.plan}
    words = [helpers.LAUNCHER, "clang-22", "-fuse-ld=bfd", "m.c", "-o", "app"]
    assert "Link it with -fuse-ld=lld" in helpers.run(words, cwd=tmp_path, env=env).stderr


def test_a_plan_for_one_way_of_linking_is_not_replaced_by_another(tmp_path, project):
    lto = LtoProject(tmp_path, "full")
    lto.extract()
    helpers.tool("tune", data_path=project.corpus, output_path=lto.plan, max_compiles_per_module=4)
    assert "a plan for a build without -flto" in lto.tune(ok=False)


@pytest.mark.slow
def test_a_time_budget_and_a_cluster_search_a_link_too(tmp_path, address):
    project = LtoProject(tmp_path, "full")
    project.extract()
    flags = {"data_path": project.corpus, "output_path": tmp_path / "timed"}
    helpers.tool("tune", time_budget="5m", **flags)
    timed = helpers.read_json(tmp_path / "timed/result.json")
    remote = project.tune(12, scheduler_address=address)
    assert timed["policy_size"] <= remote["policy_size"] < remote["default_size"]
    project.build(plan=project.plan, strict=1)
    assert objects.text_size(str(project.binary)) == remote["policy_size"]


@pytest.mark.parametrize("lto", ["full", "thin"])
@pytest.mark.slow
def test_a_policy_steers_the_link_and_collect_and_evaluate_take_it_as_a_module(tmp_path, lto):
    project = LtoProject(tmp_path, lto)
    project.extract()
    plain, size = project.binary.read_bytes(), objects.text_size(str(project.binary))
    eager = helpers.threshold_policy(tmp_path / "eager", 400)
    output = tmp_path / "evaluation.json"
    helpers.tool("evaluate", data_path=project.corpus, policy_path=eager, output_path=output)
    result = helpers.read_json(output)
    assert (result["counts"], [m["name"] for m in result["modules"]]) == ("linked", ["app"])
    assert result["policy_size"] < result["default_size"] == size

    assert project.build(policy=eager, strict=1, guards=0) == ""
    assert objects.text_size(str(project.binary)) == result["policy_size"]
    project.build(policy=eager, strict=1, keep="^needed")
    assert "_Z6neededii" in objects.symbol_table(str(project.binary)).symbols
    project.build(policy=helpers.threshold_policy(tmp_path / "never", -1e6), strict=1)
    assert objects.text_size(str(project.binary)) < size or project.binary.read_bytes() == plain

    helpers.tool("collect", data_path=project.corpus, output_path=tmp_path / "snapshot")
    (trace,) = helpers.examples(tmp_path / "snapshot").values()
    assert trace.context.feature["default_size"].int64_list.value == [size]
    assert helpers.column(trace, "inlining_decision")


def test_a_links_screen_knows_which_functions_are_recursive(tmp_path):
    project = LtoProject(tmp_path, "full")
    walk = "int walk(int n) { if (n < 2) return n; emit(n); return walk(n - 1) ^ walk(n - 2); }"
    helpers.edit(
        tmp_path / "src/b/util.cc", "int third(int x) {", walk + "int third(int x) { walk(x);"
    )
    project.extract()
    program = link_program.program_for(setup.open_corpus(str(project.corpus)), ())
    program.compile_plain(executors.InlineExecutor())
    program.install_guards(Guards(), (), screen.Known())
    assert program.targets["app"].guards.recursive == {"_Z4walki"}


def test_rules_for_lto_do_not_reach_a_compile_without_it(tmp_path):
    project = LtoProject(tmp_path, "full")
    rule = {InliningRule("_Z6sharedi"): 1}
    entries = index.Entry("b_util.cc.o", "b/util.cc"), index.Entry("app", "app", lto="full")
    head = index.Index(project.compiler.version, [])
    plan.write(
        str(project.plan), plan.Plan(head, [plan.ModulePlan(entry, rule) for entry in entries])
    )
    words = [helpers.LAUNCHER, *project.compile("b_util.cc.o"), "-fno-lto"]
    done = helpers.run(words, cwd=project.build_dir, env={"COMPILER_OPT_PLAN": project.plan})
    assert "for a build with -flto" in done.stderr
