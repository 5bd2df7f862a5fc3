import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from compiler_opt import files
from compiler_opt.llvm import objects, toolchain
from tests import fakes, helpers


def tune(project, plan, compiles=12, **flags):
    done = helpers.tool(
        "tune",
        data_path=project.corpus,
        output_path=plan,
        max_compiles_per_module=compiles,
        **flags,
    )
    return {**helpers.read_json(plan / "result.json"), "shown": done.stdout + done.stderr}


def build_command(project):
    return " && ".join(map(shlex.join, [["cd", str(project.build_dir)], *project.commands()]))


@pytest.mark.parametrize(
    "target", ["x86_64-linux-gnu", "thumbv7em-none-eabi", "riscv32-none-elf", "arm64-apple-macos11"]
)
def test_a_build_gets_smaller_end_to_end(tmp_path, compiler, target):
    project = helpers.Project(tmp_path, compiler, target)
    project.extract()
    result = tune(
        project, tmp_path / "plan", binary=project.binary, build_command=build_command(project)
    )
    assert (result["counts"], result["measured"]) == ("linked", True)
    assert objects.text_size(str(project.binary)) == result["policy_size"] < result["default_size"]
    saved = result["default_size"] - result["policy_size"]
    assert result["default_size"] - result["predicted_size"] == pytest.approx(
        saved, rel=0.2, abs=12
    )
    assert not any("ILi11E" in row["callee"] for row in result["decisions"]), (
        "dead code is not tuned"
    )
    assert max(row["compiles"] for row in result["modules"]) <= 12
    first = files.digest(str(project.binary))
    assert project.build(plan=tmp_path / "plan", strict=1) == ""
    assert files.digest(str(project.binary)) == first


@pytest.mark.skipif(sys.platform != "linux", reason="runs the program")
def test_a_cmake_project_shrinks_and_behaves_the_same(tmp_path):
    helpers.need("cmake")
    compiler = helpers.need("clang++-22")
    helpers.Project(tmp_path, toolchain.inspect(compiler), f"{platform.machine()}-linux-gnu")
    sources = " ".join(name for name in helpers.SOURCES if name.endswith(".cc"))
    (tmp_path / "CMakeLists.txt").write_text(f"project(app CXX)\nadd_executable(app {sources})")
    defines = [
        "EXPORT_COMPILE_COMMANDS=ON",
        f"CXX_COMPILER_LAUNCHER={helpers.LAUNCHER}",
        "CXX_FLAGS=-Oz -g",
    ]
    helpers.run(
        ["cmake", "-B", "out", *(f"-DCMAKE_{d}" for d in defines)],
        cwd=tmp_path,
        env={"CXX": compiler},
    )
    helpers.run(["cmake", "--build", "out"], cwd=tmp_path)
    app = str(tmp_path / "out/app")
    size, status = objects.text_size(app), subprocess.call([app])
    helpers.tool("extract", input="out", output_dir="corpus", binary=app, cwd=tmp_path)
    helpers.tool("tune", data_path="corpus", output_path="plan", time_budget="1m", cwd=tmp_path)
    env = {"COMPILER_OPT_PLAN": tmp_path / "plan", "COMPILER_OPT_STRICT": 1}
    helpers.run(["cmake", "--build", "out", "--clean-first"], cwd=tmp_path, env=env)
    assert objects.text_size(app) < size
    assert subprocess.call([app]) == status


def test_without_a_binary_it_counts_object_bytes_and_says_so(project, tmp_path):
    result = tune(project, tmp_path / "plan", snapshot_path=tmp_path / "flips")
    assert "These are object bytes" in result["shown"]
    built = sum(objects.text_size(str(project.build_dir / name)) for name in project.objects)
    assert built == result["default_size"] > result["policy_size"]
    assert sum(row["policy_size"] for row in result["modules"]) == result["policy_size"]
    assert b"object_reward" in helpers.stored_tensors(tmp_path / "flips")[0]


def test_a_seed_gives_one_plan_for_any_workers(project, tmp_path):
    for workers in (1, 2):
        tune(project, tmp_path / str(workers), binary=project.binary, num_workers=workers)
    one, two = ([p.read_text() for p in sorted(tmp_path.glob(f"{n}/modules/*"))] for n in (1, 2))
    assert one == two
    assert '"decisions"' in "".join(one)


def test_it_starts_from_the_better_of_the_heuristic_and_the_policy(project, tmp_path):
    for name, threshold in (("good", 9999), ("bad", -9999)):
        policy = helpers.threshold_policy(tmp_path / name, threshold)
        result = tune(project, tmp_path / f"{name}-plan", 3, policy_path=policy)
        assert (result["policy_size"] < result["default_size"]) == (name == "good")
        assert result["policy_size"] <= result["default_size"]


def test_an_interrupted_search_leaves_a_plan_and_resumes(project, tmp_path):
    log, plan = tmp_path / "log", tmp_path / "plan"
    slow = fakes.script(tmp_path / "slow", f'echo >>{log}; sleep 0.2; exec "$@"')
    flags = {"gin": [f"launcher_path='{slow}'", "Tune.compiles_per_round=4"], "num_workers": 1}
    with subprocess.Popen(
        helpers.command("tune", data_path=project.corpus, output_path=plan, **flags)
    ) as run:
        helpers.wait_for((plan / "result.json").exists)
        run.send_signal(signal.SIGINT)
    stopped = helpers.read_json(plan / "result.json")
    assert run.returncode != 0
    assert stopped["policy_size"] < stopped["default_size"]
    log.write_text("")
    resumed = tune(project, plan, 8, **flags)
    assert resumed["policy_size"] <= stopped["policy_size"]
    assert resumed["compiles"] - stopped["compiles"] == len(log.read_text())


def test_another_builtin_policy_keeps_what_a_search_found(project, tmp_path):
    first = tune(project, tmp_path / "plan", 4)
    for path in tmp_path.glob("plan/.search/*.json"):
        path.write_text(json.dumps(helpers.read_json(path) | {"policy_sha256": "another"}))
    second = tune(project, tmp_path / "plan", 6)
    assert f"Resuming after {first['compiles']} compiles" in second["shown"]
    assert second["policy_size"] <= first["policy_size"] < first["default_size"]
    assert '"follows_policy":true' not in "".join(
        path.read_text() for path in tmp_path.glob("plan/.search/*.json")
    )


def test_a_plan_that_makes_the_binary_larger_is_emptied(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    project.extract()
    # A build that punishes any plan with answers.
    bloat = f"! grep -qs checksum $COMPILER_OPT_PLAN/modules/* || cp {tmp_path}/large app"
    (large := helpers.Project(tmp_path / "other", compiler, flags=["-O0"])).build()
    shutil.copy(large.binary, tmp_path / "large")
    result = tune(
        project,
        tmp_path / "plan",
        binary=project.binary,
        build_command=f"{build_command(project)} && ({bloat})",
    )
    assert "so it was emptied" in result["shown"]
    assert result["policy_size"] == result["default_size"] == objects.text_size(str(project.binary))


def test_mistakes_name_their_cause(project, tmp_path):
    stripped = tmp_path / "stripped"
    helpers.run([*project.commands()[-1][:-1], stripped, "-s"], cwd=project.build_dir)
    flags = {"data_path": project.corpus, "output_path": tmp_path / "plan"}
    assert "is stripped" in helpers.error_of("tune", binary=stripped, **flags)
    assert "not an ELF" in helpers.error_of("tune", binary=__file__, **flags)
    assert "needs --binary" in helpers.error_of("tune", build_command="true", **flags)
    flags["binary"] = project.binary
    assert "no space" in helpers.error_of("tune", build_command="echo no space; false", **flags)
    assert "as its launcher" in helpers.error_of("tune", build_command="true", **flags)
    assert os.path.exists(tmp_path / "plan/plan.json")
