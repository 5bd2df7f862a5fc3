"""tests/released/2 has policy 3, corpus 2 and plan 2, and the other formats as they then were."""

import os
import pathlib
import shutil

import numpy as np
import pytest

from compiler_opt.base import results
from compiler_opt.compiling import setting
from compiler_opt.llvm import objects
from compiler_opt.policies import loading, storage
from compiler_opt.shrink.search import migration
from compiler_opt.tools.report import page
from tests import helpers

RELEASED = pathlib.Path(__file__).parent / "released"
SECOND = RELEASED / "2"
GIN = ["clang_path='./clang'"]


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """A copy, with its sources, and the compiler as the release saw it."""
    helpers.need("clang-22"), helpers.need("ld.lld-22")
    shutil.copytree(SECOND, tmp_path, dirs_exist_ok=True)
    shutil.copytree(RELEASED / "1/src", tmp_path / "src")
    os.utime(shutil.copy(RELEASED / "1/clang", tmp_path), (1700000000, 1700000000))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("plan", "build", "size"),
    [
        ("plan", ["app"], 577),
        ("lto-plan", ["lto-app", "-flto"], 387),
        ("shrunk", ["shrunk-app"], 377),
    ],
)
def test_a_plan_gives_the_size_that_it_did(sample, plan, build, size):
    env = {"LAUNCHER": helpers.LAUNCHER, "COMPILER_OPT_PLAN": sample / plan}
    helpers.run(["sh", "build.sh", *build], env=env)
    assert objects.text_size(build[0]) == size
    if results.PlanResult.read(plan).measured:
        helpers.invoke("check", binary=build[0], plan_path=plan)


@pytest.mark.parametrize(
    ("plan", "flags"),
    [("plan", {"data_path": "corpus", "binary": "app"}), ("lto-plan", {"data_path": "lto-corpus"})],
)
def test_a_search_resumes_with_all_that_it_had_tried(sample, plan, flags, capsys):
    def tried():
        paths = sorted(sample.glob(f"{plan}/.search/module-*"))
        records = [helpers.read_json(path) for path in paths]
        return [sorted(record.get("state", record)["trials"].values()) for record in records]

    before, history = results.PlanResult.read(plan), tried()
    helpers.invoke("tune", output_path=plan, max_compiles_per_module=1, gin=GIN, **flags)
    after = results.PlanResult.read(plan)
    assert f"Resuming after {before.compiles} compiles" in capsys.readouterr().err
    for name in ("policy_size", "compiles", "curve", "decisions", "options", "functions"):
        assert getattr(after, name) == getattr(before, name)
    assert tried() == history
    assert any(history)


def test_a_search_state_names_its_trials_as_the_search_now_does(sample):
    path = max(sample.glob("lto-plan/.search/module-*"))
    state = migration.search_state(helpers.read_json(path), "")["state"]
    settings = {setting.Setting.parse(key.rpartition(" ")[2]) for key in state["trials"]}
    assert {key.scope for key in settings} == {setting.Scope.UNIT, setting.Scope.BEFORE_LINK}
    assert {bool(key.llvm_option) for key in settings} == {True, False}


@pytest.mark.slow
def test_shrink_goes_on_from_its_plan_and_its_draft(sample):
    before = results.PlanResult.read("shrunk").policy_size
    flags = {"build_command": "sh build.sh shrunk-app", "binary": "shrunk-app", "num_workers": 1}
    helpers.invoke("shrink", output_path="shrunk", test_command="true", **flags)
    assert results.PlanResult.read("shrunk").policy_size <= before


def test_a_snapshot_is_reused_and_its_training_resumes(sample, capsys):
    helpers.invoke("collect", data_path="corpus", output_path="snapshot", gin=GIN)
    assert "Reusing 2 traces" in capsys.readouterr().out
    flags = {"gin_files": "run/operative_config.gin", "gin": ["Train.rounds=2"]}
    helpers.invoke("train", snapshot_path="snapshot", root_dir="run", **flags)
    assert "Resuming after round 1" in capsys.readouterr().err
    assert helpers.read_json(sample / "run/training.json")["rounds"] == 2


def test_a_policy_decides_as_it_did():
    policy = storage.load(str(SECOND / "policy"))
    assert policy.problem is loading.load(loading.BUILTIN_PRIORITY).problem
    logits = policy.logits(np.ones((1, *policy.inputs.shape)))
    assert logits[0, 14:18] == pytest.approx([-3.74031, -0.48127, 0, -2.29651], abs=1e-4)


@pytest.mark.parametrize("name", ["plan", "shrunk", "evaluation.json"])
def test_a_result_is_reported(name):
    assert f"{results.load(str(SECOND / name))['policy_size']:,}" in page.render(str(SECOND / name))
