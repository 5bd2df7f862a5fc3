import re

import pytest

from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
# Each loop is vectorised at -O2, and not for size.
LOOP = """{}unsigned {}(unsigned *p, int n) {{ unsigned s = 0;
  for (int i = 0; i < n; i++) s += p[i] * 31 ^ p[i] >> 3; return s; }}
"""
SOURCES = {
    "main.c": "#include <stdio.h>\nunsigned data[4096], rare(unsigned *, int);\n"
    + LOOP.format("static ", "busy")
    + LOOP.format("__attribute__((noinline)) ", "once")
    + "__attribute__((optnone)) int plain(int n) { return n; }"
    + """int main(int n, char **v) { unsigned s = once(data, plain(n)) + rare(data, n);
      for (int i = 0; i < 200; i++) data[i] = s += busy(data, 4095 + n) + i;
      printf("%u\\n", s); }""",
    "rare.c": LOOP.format("__attribute__((noinline)) ", "rare"),
}
COUNT = (
    "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null ./app 2>&1"
    " | sed -n 's/.*I *refs: */cost: /p'"
)


def vectorised(project):
    parts = re.split(r"^\w+ <(\w+)>:$", project.disassembly(), flags=re.M)
    return {name for name, code in zip(parts[1::2], parts[2::2], strict=True) if "paddd" in code}


@pytest.fixture
def project(tmp_path):
    made = projects.Project(tmp_path / "a b", SOURCES, flags="-O2 --target=x86_64-linux-gnu")
    made.make()
    return made


@pytest.mark.slow
def test_the_profile_keeps_the_busy_function_fast_and_the_cost_within_the_limit(project):
    def cost():
        printed = helpers.run(["sh", "-c", COUNT], cwd=project.root).stdout
        return int(printed.split()[1].replace(",", ""))

    helpers.need("valgrind")
    before, size, output = cost(), project.size(), project.output()
    printed = project.shrink(benchmark_command=COUNT, max_slowdown="2%").stdout
    speed = helpers.read_json(project.plan / "result.json")["speed"]
    assert vectorised(project) == {"busy"} and project.output() == output
    assert project.size() == speed["plan"]["size"] < size
    assert speed["plan"]["cost"]["middle"] == pytest.approx(cost() / before, abs=0.005)
    assert speed["plan"]["verdict"] == "met" and "within the limit of 2%" in printed
    page = (project.plan / "report.html").read_text()
    assert all(f">{label}<" in page for label in ("shipped", "smallest", "the plan", "busy"))
    stored = (path.read_text() for path in project.plan.glob("[!.]*.*"))
    assert not any("cachegrind" in text for text in stored)
    assert not list(project.root.glob("*.profraw"))


def test_named_functions_stay_fast_by_every_route_and_in_later_runs(project):
    printed = project.shrink(hot="^busy$").stdout
    assert vectorised(project) == {"busy"} and "Speed was not measured" in printed
    assert "busy" in index.read(str(project.plan)).scope.hot_functions
    tested = project.binary.read_bytes()
    project.make(project.plan)
    assert project.binary.read_bytes() == tested
    (project.root / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(app C)\n"
        "add_executable(app main.c rare.c spare.c)"
    )
    defines = ["C_COMPILER=clang-22", "C_FLAGS=-O2 --target=x86_64-linux-gnu"]
    defines += [f"PROJECT_INCLUDE={project.plan}/plan.cmake"]
    for words in (["-B", "b", *(f"-DCMAKE_{d}" for d in defines)], ["--build", "b"]):
        helpers.run([helpers.need("cmake"), *words], cwd=project.root)
    assert (project.root / "b/app").read_bytes() == tested
    project.shrink(time_budget="1s")
    assert vectorised(project) == {"busy"}


@pytest.mark.slow
def test_a_renamed_hot_function_fails_check_until_it_is_shrunk_again(project):
    project.shrink(hot="^once", time_budget="8s")
    flags = {"binary": "app", "plan_path": "plan", "cwd": project.root}
    build = {"build_command": f"make -sB 'CC={helpers.LAUNCHER} clang-22'"}
    build["env"] = {"COMPILER_OPT_PLAN": project.plan}
    helpers.tool("check", **flags, **build)
    (project.root / "main.c").write_text(SOURCES["main.c"].replace("once", "once_more"))
    for more in (build, {}):
        assert "hot list no longer fits the code, at once" in helpers.error_of(
            "check", **flags, **more
        )
    project.shrink(time_budget="8s")
    assert "once_more" in vectorised(project)
    helpers.tool("check", **flags)


def test_a_build_for_speed_is_not_made_one_for_size_in_silence(project):
    assert "the build was for speed (-O2)" in project.shrink(time_budget="8s").stdout
    assert not vectorised(project)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_slowdown": 2}, "--max_slowdown needs --benchmark_command"),
        ({"max_slowdown": "2,5"}, "a percentage reads like"),
        ({"hot": "("}, "--hot ( is not a regular expression"),
        ({"hot": "bussy"}, "--hot bussy matches no function"),
        ({"benchmark_command": "echo cost: 7"}, "runs nothing of app"),
    ],
)
def test_bad_requests_name_their_cause(project, flags, message):
    assert message in project.shrink(ok=False, **flags).stderr
