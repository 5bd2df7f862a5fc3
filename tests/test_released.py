"""tests/released/N holds files as the release that brought format version N wrote them."""

import os
import pathlib
import re
import shutil

import numpy as np
import pytest

from compiler_opt.llvm import objects
from compiler_opt.policies import storage
from compiler_opt.shrink.plan import placement
from compiler_opt.shrink.search import migration
from compiler_opt.tools import config, train
from compiler_opt.tools.report import page
from tests import helpers

FIRST = pathlib.Path(__file__).parent / "released/1"


def test_a_policy_decides_as_it_did():
    logits = storage.load(str(FIRST / "run/earlier/round-00001")).logits(
        np.arcsinh([[5, 1], [20, 0], [80, 0]])
    )
    assert logits[:, 1] - logits[:, 0] == pytest.approx([5.20954, 0.51242, -2.75946], abs=1e-4)


def test_a_plan_gives_its_answers():
    modules = {"a": placement.Paths("/moved/src/a.cc", "a.o")}
    answers = migration.Version1Plan(str(FIRST / "plan"), modules).answers["a"]
    assert ("".join(answers.decisions), answers.checksum) == ("0110", "0123abcd")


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


def test_a_runs_settings_load_once_tf_agents_own_are_taken_out(tmp_path):
    text = (FIRST / "run/operative_config.gin").read_text()
    (tmp_path / "run.gin").write_text(re.sub(r"^\w*(Policy|Agent)\..*", "", text, flags=re.M))
    config.apply([str(tmp_path / "run.gin")], [])
    assert train.run_settings().imitation.margin == 0.5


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


def test_a_plan_of_answers_becomes_rules_with_its_saving(tmp_path, sample):
    done = helpers.tool("tune", output_path="tuned", max_compiles_per_module=1, **sample)
    assert "1,352 -> 643 bytes" in done.stdout
    assert helpers.read_json(tmp_path / "tuned/plan.json")["format_version"] == 4
    assert not (tmp_path / "tuned/modules").exists()
    assert built_size(tmp_path, "tuned") == 643
    assert (tmp_path / "tuned/version-1/modules/util.cc.json").exists()


def test_the_launcher_says_how_to_carry_a_plan_of_answers_forward(tmp_path, sample):
    words = [helpers.LAUNCHER, "./clang", "-Oz", "-c", "src/a/util.cc"]
    done = helpers.run(words, cwd=tmp_path, env={"COMPILER_OPT_PLAN": "tuned"})
    assert "is a version 1 plan. Carry it forward with `compiler-opt tune`" in done.stderr


def test_a_snapshot_is_reused_for_its_corpus(tmp_path, sample):
    assert "Reusing 2 traces" in helpers.tool("collect", output_path="snapshot", **sample).stdout
    assert set(helpers.examples(tmp_path / "snapshot")) == {"a.o", "b.o"}


@pytest.mark.parametrize(("name", "saved"), [("result.json", 663), ("tuned", 709)])
def test_a_result_is_reported(name, saved):
    assert f"{saved} bytes saved" in page.render(str(FIRST / name))
