import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from compiler_opt.base import files
from compiler_opt.llvm import objects, toolchain
from compiler_opt.testing import fakes
from tests import helpers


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
    assert "ILi11E" not in "".join(p.read_text() for p in tmp_path.glob("plan/rules/*/*"))
    assert max(row["compiles"] for row in result["modules"]) <= 12
    first = files.digest(str(project.binary))
    assert project.build(plan=tmp_path / "plan", strict=1) == ""
    assert files.digest(str(project.binary)) == first


def test_without_a_binary_it_counts_object_bytes_and_says_so(project, tmp_path):
    result = tune(project, tmp_path / "plan", snapshot_path=tmp_path / "flips")
    assert "These are object bytes" in result["shown"]
    built = sum(objects.text_size(str(project.build_dir / name)) for name in project.objects)
    assert built == result["default_size"] > result["policy_size"]
    assert sum(row["policy_size"] for row in result["modules"]) == result["policy_size"]
    assert b"object_reward" in helpers.stored_tensors(tmp_path / "flips")[0]


@pytest.mark.slow
def test_a_seed_gives_one_plan_for_any_workers(project, tmp_path):
    for workers in (1, 2):
        tune(
            project,
            tmp_path / str(workers),
            binary=project.binary,
            num_workers=workers,
            env={"PYTHONHASHSEED": workers},
        )
    one, two = ([p.read_text() for p in sorted(tmp_path.glob(f"{n}/rules/*/*"))] for n in (1, 2))
    assert one == two
    assert "function-inline-cost" in "".join(one)


def test_it_starts_from_the_better_of_the_heuristic_and_the_policy(project, tmp_path):
    for name, threshold in (("good", 9999), ("bad", -9999)):
        policy = helpers.threshold_policy(tmp_path / name, threshold)
        gin = ["Tune.attributes=False"]
        result = tune(project, tmp_path / f"{name}-plan", 3, policy_path=policy, gin=gin)
        assert (result["policy_size"] < result["default_size"]) == (name == "good")
        assert result["policy_size"] <= result["default_size"]


@pytest.mark.slow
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


def test_another_policy_keeps_what_a_search_found(project, tmp_path):
    first = tune(project, tmp_path / "plan", 4)
    other = helpers.threshold_policy(tmp_path / "other", -9999)
    second = tune(project, tmp_path / "plan", 4, policy_path=other)
    assert f"Resuming after {first['compiles']} compiles" in second["shown"]
    assert second["policy_size"] == first["policy_size"] < first["default_size"]


def test_dead_code_gets_no_compiles(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    (tmp_path / "src/b/util.cc").write_text(
        '#include "../stage.h"\nint third(int x) { return x; }\n'
        "int dead(int x) { Stage<5> s; s.finish(x); return s.total; }"
    )
    project.build(), project.extract()
    result = tune(project, tmp_path / "plan", binary=project.binary, gin=["Tune.default_policy=''"])
    compiles = {row["name"]: row["compiles"] for row in result["modules"]}
    assert compiles["b_util.cc.o"] == compiles["unused.cc.o"] == 1 < compiles["a_util.cc.o"]


def test_an_external_function_goes_with_its_only_call(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler, "thumbv7em-none-eabi")
    (tmp_path / "src/b/util.cc").write_text(
        'extern "C" void emit(int);\n'
        "void dump(int a, int b, int c) { emit(a * b); emit(c / a); emit(b ^ c); emit(a % b); }\n"
        "int third(int x) { dump(2, 3, 4); return x; }"
    )
    project.extract()
    flags = {"binary": project.binary, "build_command": build_command(project)}
    result = tune(project, tmp_path / "plan", **flags)
    assert "_Z4dumpiii" not in objects.symbol_table(str(project.binary)).symbols
    assert result["predicted_size"] == pytest.approx(result["policy_size"], abs=12)


def test_clang_19_tunes(tmp_path):
    project = helpers.Project(tmp_path, toolchain.inspect(helpers.need("clang-19")))
    project.extract()
    flags = {"binary": project.binary, "build_command": build_command(project)}
    result = tune(project, tmp_path / "plan", **flags)
    assert result["policy_size"] < result["default_size"]


@pytest.mark.skipif(sys.platform != "linux", reason="links a shared library")
def test_a_shared_library_keeps_its_strong_exports_and_names_the_weak(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler, flags=["-fPIC"])
    project.extract()
    flags = {"binary": project.binary, "build_command": build_command(project) + " -shared"}
    result = tune(project, tmp_path / "plan", **flags)
    assert "_ZN5StageILi2EE6finishEi" in result["exports"]["gone"]
    assert "Weak exported symbols changed" in result["shown"]
    assert {"_Z5firsti", "_Z12never_calledi"} <= objects.symbol_table(str(project.binary)).exported


@pytest.mark.slow
def test_rules_that_fail_the_tests_are_found_dropped_and_named(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    project.extract()
    needed = ["_ZN5StageILi3EE6finishEi", "_ZN5StageILi5EE3addEi"]
    check = " && ".join(f"grep -q {name} {project.binary}" for name in needed)
    flags = {"binary": project.binary, "build_command": build_command(project)}
    result = tune(project, tmp_path / "plan", test_command=check, **flags)
    assert sorted(result["dropped_by_tests"]) == needed
    assert "Stage<3>::finish(int) broke the build or its tests" in result["shown"]
    assert objects.text_size(str(project.binary)) == result["policy_size"] < result["default_size"]
    helpers.run(["sh", "-c", check])
    shutil.rmtree(tmp_path / "plan/.search")
    tune(project, tmp_path / "plan", **flags)
    helpers.run(["sh", "-c", check])


@pytest.mark.slow
def test_tests_that_fail_without_a_plan_or_by_chance_judge_nothing(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    project.extract()
    flags = {
        "data_path": project.corpus,
        "output_path": tmp_path / "plan",
        "binary": project.binary,
    }
    assert "needs --build_command" in helpers.error_of("tune", test_command="true", **flags)
    flags["build_command"] = build_command(project)
    error = helpers.error_of("tune", test_command="echo 3 failed; false", **flags)
    assert "without any plan, --test_command exited with status 1:\n3 failed" in error
    second_fails = f"echo >>{tmp_path}/runs; [ $(wc -l <{tmp_path}/runs) -ne 2 ]"
    assert "flaky" in helpers.error_of("tune", test_command=second_fails, **flags)
    assert not (tmp_path / "plan/plan.json").exists()


def test_a_plan_that_makes_the_binary_larger_is_emptied(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    project.extract()
    # A build that punishes any plan with rules.
    bloat = f"! grep -qs csv $COMPILER_OPT_PLAN/plan.json || cp {tmp_path}/large app"
    (large := helpers.Project(tmp_path / "other", compiler, flags=["-O0"])).build()
    shutil.copy(large.binary, tmp_path / "large")
    result = tune(
        project,
        tmp_path / "plan",
        binary=project.binary,
        build_command=f"{build_command(project)} && ({bloat})",
    )
    assert "so the plan has none" in result["shown"]
    assert result["policy_size"] == result["default_size"] == objects.text_size(str(project.binary))


def test_mistakes_name_their_cause(project, tmp_path):
    stripped = tmp_path / "stripped"
    helpers.run([*project.commands()[-1][:-1], stripped, "-s"], cwd=project.build_dir)
    flags = {"data_path": project.corpus, "output_path": tmp_path / "plan"}
    assert "is stripped" in helpers.error_of("tune", binary=stripped, **flags)
    assert "not an ELF" in helpers.error_of("tune", binary=__file__, **flags)
    assert "needs --binary" in helpers.error_of("tune", build_command="true", **flags)
    assert "not a regular expression" in helpers.error_of("tune", keep="(", **flags)
    flags["binary"] = project.binary
    assert "no space" in helpers.error_of("tune", build_command="echo no space; false", **flags)
    assert "as it was" in helpers.error_of("tune", build_command="true", **flags)
    link = shlex.join([*project.commands()[-1][:-1], str(tmp_path / "app")])
    flags |= {"binary": tmp_path / "app", "cwd": project.build_dir, "max_compiles_per_module": 4}
    assert "as its launcher" in helpers.error_of("tune", build_command=link, **flags)
    assert not os.path.exists(tmp_path / "plan/plan.json")
