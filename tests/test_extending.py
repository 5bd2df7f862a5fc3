"""Follows docs/extending.md, in a copy of the package."""

import os
import pathlib
import re
import shutil
import sys

from compiler_opt.data.snapshot import manifest
from tests import helpers

ROOT = pathlib.Path(__file__).parents[1]
GYMNASIUM = """
import gymnasium
env = gymnasium.make("compiler_opt.rl.gym_env:Urgency-v0", data_path="corpus")
env.reset()
print(env.action_space, env.step(1)[2])
"""


def test_the_examples_work_with_no_other_edit(tmp_path, compiler):
    page = (ROOT / "docs/extending.md").read_text()
    for name in ("compiler_opt", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for text, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.S):
        assert not (tmp_path / name).exists()
        (tmp_path / name).write_text(text)
    helpers.crowded_corpus(tmp_path, compiler)
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": tmp_path, "PATH": path}}
    helpers.run(["sh", "-ec", "".join(re.findall(r"```sh\n(.*?)```", page, re.S))], **options)

    log = helpers.read_json(tmp_path / "weighted/training.json")
    assert (log["settings"]["agent"], log["settings"]["problem"]) == ("weighted", "urgency")
    assert "Weighted.sharpness = 20" in (tmp_path / "weighted/operative_config.gin").read_text()
    assert b"urgency" in (tmp_path / "weighted/policy/output_spec.json").read_bytes()
    notes = manifest.load(str(tmp_path / "urgent")).notes()
    result = helpers.read_json(tmp_path / "result.json")
    assert result["policy_size"] == sum(note[2] for note in notes) != result["default_size"]
    assert helpers.run([sys.executable, "-c", GYMNASIUM], **options).stdout == "Discrete(2) False\n"
    assert helpers.column(helpers.examples(tmp_path / "custom")["m.o"], "my_feature") == [1, 2]
