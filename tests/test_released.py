"""tests/released/N holds files as the release that brought format version N wrote them."""

import pathlib
import shutil

import numpy as np
import pytest

from compiler_opt.rl import network
from compiler_opt.tuning import plan
from tests import helpers

FIRST = pathlib.Path(__file__).parent / "released/1"


def test_a_policy_decides_as_it_did():
    logits = network.Network.load(str(FIRST / "run/earlier/round-00001")).logits(
        np.arcsinh([[5, 1], [20, 0], [80, 0]])
    )
    assert logits[:, 1] - logits[:, 0] == pytest.approx([5.20954, 0.51242, -2.75946], abs=1e-4)


def test_a_plan_gives_its_answers():
    compiler, entry = plan.look_up(str(FIRST / "plan"), "/moved/src/a.cc", "a.o")
    assert (compiler, entry.answers) == ("clang version 22.1.8", ("0110", "0123abcd"))


@pytest.mark.parametrize("root", ["run", "new"])
def test_flips_with_no_language_resume_their_run_or_start_another(tmp_path, root):
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    quick = ["Train.rounds=2", "Imitation.steps_per_round=5", "Cloning.steps_per_round=1"]
    done = helpers.tool("train", root_dir=root, snapshot_path="flips", gin=quick, cwd=tmp_path)
    assert ("Resuming after round 1" in done.stderr) == (root == "run")
    assert helpers.read_json(tmp_path / root / "training.json")["rounds"] == 2
    assert network.Network.load(str(tmp_path / root / "policy")).uses_language == (root == "new")
