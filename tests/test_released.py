"""tests/released/N holds files as the release that brought format version N wrote them."""

import os
import pathlib
import shutil
import sys

import numpy as np
import pytest

from compiler_opt.llvm import objects
from compiler_opt.plans import replay
from compiler_opt.policies import storage
from compiler_opt.report import page
from tests import helpers

FIRST = pathlib.Path(__file__).parent / "released/1"


def test_a_policy_decides_as_it_did():
    logits = storage.load(str(FIRST / "run/earlier/round-00001")).logits(
        np.arcsinh([[5, 1], [20, 0], [80, 0]])
    )
    assert logits[:, 1] - logits[:, 0] == pytest.approx([5.20954, 0.51242, -2.75946], abs=1e-4)


def test_a_plan_gives_its_answers():
    entry = replay.look_up(str(FIRST / "plan"), "/moved/src/a.cc", "a.o")
    assert entry.answers == ("0110", "0123abcd")


@pytest.mark.parametrize("root", ["run", "new"])
def test_flips_with_no_language_resume_their_run_or_start_another(
    tmp_path, root, monkeypatch, capsys
):
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    quick = ["Train.rounds=2", "Imitation.steps_per_round=5", "Cloning.steps_per_round=1"]
    monkeypatch.chdir(tmp_path)
    helpers.invoke("train", root_dir=root, snapshot_path="flips", gin=quick)
    assert ("Resuming after round 1" in capsys.readouterr().err) == (root == "run")
    assert helpers.read_json(tmp_path / root / "training.json")["rounds"] == 2
    assert storage.load(str(tmp_path / root / "policy")).uses_language == (root == "new")


def test_a_runs_settings_load_though_they_name_tf_agents_classes():
    program = """if True:
        import sys
        from compiler_opt.tools import config, train
        config.apply(sys.argv[1:], [])
        print(train.run_settings().imitation.margin)
    """
    done = helpers.run([sys.executable, "-c", program, FIRST / "run/operative_config.gin"])
    assert done.stdout == "0.5\n"
    assert "ignoring tf-agents' own settings for ActorPolicy" in done.stderr


@pytest.fixture
def sample(tmp_path):
    """A copy of the samples, and the gin that names their compiler as the release saw it."""
    helpers.need("clang-22")
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / "clang", (1700000000, 1700000000))
    return {"cwd": tmp_path, "data_path": "corpus", "gin": ["clang_path='./clang'"]}


def built_size(root, plan):
    """The sample's objects under a plan."""
    start = [helpers.LAUNCHER, "./clang", "--target=x86_64-linux-gnu", "-Oz", "-ffunction-sections"]
    env = {"COMPILER_OPT_PLAN": plan, "COMPILER_OPT_STRICT": 1}
    sources = {"a.o": "src/a/util.cc", "b.o": "src/b/util.cc", "main.o": "src/main.cc"}
    for name, source in sources.items():
        helpers.run([*start, "-fno-exceptions", "-c", source, "-o", name], cwd=root, env=env)
    return sum(objects.text_size(str(root / name)) for name in sources)


def test_a_plan_applies_and_its_search_resumes_with_its_saving(tmp_path, sample):
    assert built_size(tmp_path, "tuned") == 643
    done = helpers.tool("tune", output_path="tuned", max_compiles_per_module=1, **sample)
    assert "1,352 -> 643 bytes" in done.stdout
    assert helpers.read_json(tmp_path / "tuned/plan.json")["format_version"] == 2
    assert not (tmp_path / "tuned/modules").exists()
    assert built_size(tmp_path, "tuned") == built_size(tmp_path, "tuned/version-1") == 643


def test_a_plan_of_answers_that_no_longer_fit_says_so(tmp_path, sample):
    helpers.edit(tmp_path / "src/stage.h", "emit(total); }", "emit(total); emit(1); }")
    words = [helpers.LAUNCHER, "./clang", "-Oz", "-c", "src/a/util.cc"]
    done = helpers.run(words, cwd=tmp_path, env={"COMPILER_OPT_PLAN": "tuned"})
    assert "does not fit this code" in done.stderr


def test_a_snapshot_is_reused_for_its_corpus(tmp_path, sample):
    assert "Reusing 2 traces" in helpers.tool("collect", output_path="snapshot", **sample).stdout
    assert set(helpers.examples(tmp_path / "snapshot")) == {"a.o", "b.o"}


@pytest.mark.parametrize(("name", "saved"), [("result.json", 663), ("tuned", 709)])
def test_a_result_is_reported(name, saved):
    assert f"{saved} bytes saved" in page.render(str(FIRST / name))
