"""plan.cmake, with real CMake and neither this package nor Python."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from compiler_opt.llvm import objects, toolchain
from tests import helpers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="runs the program")
LISTS = """cmake_minimum_required(VERSION 3.10)
project(app CXX)
{launcher}
add_subdirectory(src/a)
add_library(passed_on INTERFACE)
target_sources(passed_on INTERFACE ${{CMAKE_SOURCE_DIR}}/src/b/util.cc)
configure_file(src/unused.cc generated.cc COPYONLY)
add_executable(app src/main.cc ${{CMAKE_BINARY_DIR}}/generated.cc)
target_include_directories(app PRIVATE src)
target_link_libraries(app one two passed_on)
"""
# One source in two targets, which need different rules.
TWICE = """project(inner CXX)
add_library(one STATIC util.cc)
add_library(two STATIC util.cc)
target_compile_definitions(two PRIVATE Stage=Other first=first2 second=second2 never_called=n2)
"""


class Checkout:
    def __init__(self, root, launcher=""):
        self.root, self.env = root, {"CCACHE_DIR": root / "cache"}
        compiler = toolchain.inspect(helpers.need("clang++-22"))
        helpers.Project(root, compiler, f"{platform.machine()}-linux-gnu")
        (root / "CMakeLists.txt").write_text(LISTS.format(launcher=launcher))
        (root / "src/a/CMakeLists.txt").write_text(TWICE)

    def configure(self, name, *defines, generator="Ninja", compiler="clang++-22", ok=True):
        defines = [f"-DCMAKE_{d}" for d in (f"CXX_COMPILER={compiler}", "CXX_FLAGS=-Oz", *defines)]
        words = [helpers.need("cmake"), "-G", generator, "-B", name, *defines]
        done = helpers.run(words, cwd=self.root, ok=ok)
        return done.stdout + done.stderr

    def planned(self, name, **options):
        return self.configure(name, f"PROJECT_INCLUDE={self.root}/the plan/plan.cmake", **options)

    def build(self, name, *arguments, **env):
        done = helpers.run(
            ["cmake", "--build", name, *arguments], cwd=self.root, env=self.env | env
        )
        return done.stdout + done.stderr

    def objects(self, name):
        top = self.root / name
        return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*.cc.o")}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("tuned"))
    checkout.configure("out", "EXPORT_COMPILE_COMMANDS=ON")
    checkout.build("out")
    helpers.tool("extract", input="out", output_dir="corpus", cwd=checkout.root)
    gin = ["Tune.attributes=False"]
    helpers.tool("tune", data_path="corpus", output_path="plan", cwd=checkout.root, gin=gin)
    return checkout


def colleague(tuned, tmp_path, launcher=""):
    checkout = Checkout(tmp_path / "elsewhere", launcher)
    ignored = shutil.ignore_patterns(".search")
    shutil.copytree(tuned.root / "plan", checkout.root / "the plan", ignore=ignored)
    return checkout


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_it_gives_the_launchers_objects_and_a_changed_rule_rebuilds(tuned, tmp_path, generator):
    checkout = colleague(tuned, tmp_path)
    checkout.planned("a", generator=generator)
    checkout.build("a")
    checkout.configure("b", f"CXX_COMPILER_LAUNCHER={helpers.LAUNCHER}", generator=generator)
    checkout.build("b", COMPILER_OPT_PLAN=checkout.root / "the plan", COMPILER_OPT_STRICT=1)
    before = checkout.objects("a")
    assert before == checkout.objects("b")
    for row in helpers.read_json(tuned.root / "plan/result.json")["modules"]:
        assert objects.text_size(str(checkout.root / "a" / row["name"])) == row["policy_size"]
        assert (row["policy_size"] < row["default_size"]) != ("main" in row["name"])
    assert subprocess.call([checkout.root / "a/app"]) == subprocess.call([tuned.root / "out/app"])

    (checkout.root / "the plan/rules/b/util.cc.csv").write_text("gone,function-inline-cost=100000")
    printed = checkout.build("a")
    assert "CSV" not in printed
    assert generator != "Ninja" or printed.count("Building") == 1
    changed = [name for name, content in checkout.objects("a").items() if content != before[name]]
    assert changed == ["CMakeFiles/app.dir/src/b/util.cc.o"]


@pytest.mark.parametrize(
    "launcher",
    [
        "set(CMAKE_CXX_COMPILER_LAUNCHER ccache)",
        "set_property(GLOBAL PROPERTY RULE_LAUNCH_COMPILE ccache)",
    ],
)
def test_a_projects_own_ccache_hits_and_is_never_stale(tuned, tmp_path, launcher):
    helpers.need("ccache")
    checkout = colleague(tuned, tmp_path, launcher)
    for name in "ab":
        checkout.planned(name)
        checkout.build(name)
    stats = helpers.run(["ccache", "--print-stats"], env=checkout.env).stdout
    assert "direct_cache_hit\t4\n" in stats, "all but the generated source, whose path differs"
    before = checkout.objects("b")
    helpers.edit(checkout.root / "the plan/rules/b/util.cc.csv", "=-100000", "=100000")
    checkout.build("b")
    assert checkout.objects("b") != before != tuned.objects("out")


def test_a_build_that_has_the_plan_is_extracted_without_it(tuned, tmp_path):
    checkout = colleague(tuned, tmp_path)
    checkout.planned("out")
    checkout.configure("out", "EXPORT_COMPILE_COMMANDS=ON")
    helpers.tool("extract", input="out", output_dir="corpus", cwd=checkout.root)
    flags = {"data_path": "corpus", "output_path": "the plan", "max_compiles_per_module": 1}
    helpers.tool("tune", cwd=checkout.root, **flags)
    old, new = (
        helpers.read_json(p / "result.json")
        for p in (tuned.root / "plan", checkout.root / "the plan")
    )
    assert (old["default_size"], old["policy_size"]) == (new["default_size"], new["policy_size"])


@pytest.mark.parametrize(
    "content", [b"f,alwaysinline\n", b"f,function-inline-cost=100000 \n#\r", "f,".encode("utf-16")]
)
def test_a_rule_that_clang_would_misread_stops_the_configuration(tuned, tmp_path, content):
    checkout = colleague(tuned, tmp_path)
    (checkout.root / "the plan/rules/b/util.cc.csv").write_bytes(content)
    assert "util.cc.csv" in checkout.planned("out", ok=False)


def test_another_compiler_is_named_once(tuned, tmp_path):
    checkout = colleague(tuned, tmp_path)
    assert checkout.planned("old", compiler=helpers.need("clang++-19")).count("using a plan") == 1
    assert "compiler-opt" not in checkout.build("old")
    assert "needs clang 18" in checkout.planned("gcc", compiler=helpers.need("g++"))
    checkout.build("gcc")
    assert os.path.exists(checkout.root / "gcc/app")
