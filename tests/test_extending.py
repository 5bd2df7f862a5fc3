"""Follows docs/extending.md in a copy of examples/, outside the package."""

import ast
import os
import pathlib
import re
import shutil
import sys

import pytest

from compiler_opt.policies import storage
from tests import helpers

ROOT = pathlib.Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.S))


def follow(root, heading):
    """Runs a section's commands."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.S))
    return helpers.run(["sh", "-ec", script], cwd=root, env={"PATH": path}).stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    helpers.need("clang-22"), helpers.need("llvm-readobj-22")
    copy = shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("outside") / "examples")
    for name, text in FILES.items():
        if (copy / name).exists():
            assert text in (copy / name).read_text()
        else:
            (copy / name).write_text(text)
    follow(copy, "The examples")
    return copy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "heading", "name"),
    [("options", "A runner", "OptionRunner"), ("stack", "A cost and a network", "stack_kilobytes")],
)
def test_what_is_learned_beats_the_default_on_unseen_modules(root, project, heading, name):
    assert f"Cost by {name} of 16 modules" in follow(root, heading)
    result = helpers.read_json(root / f"{project}.json")
    assert result["policy_size"] < result["default_size"]
    assert not result["failures"]
    policy = storage.load(str(root / f"{project}-run/policy"))
    assert (policy.provenance["agent"], bool(policy.graph)) == ("credit", project == "stack")


@pytest.mark.slow
def test_the_smaller_parts_work(root):
    follow(root, "Features of your own")
    for example in helpers.examples(root / "sharing").values():
        names = "cost_estimate", "callee_users", "cost_of_all_calls"
        costs, users, products = (helpers.column(example, name) for name in names)
        assert products == [a * b for a, b in zip(costs, users, strict=True)]
    follow(root, "Testing yours")
    follow(root, "A problem and an algorithm")
    log = helpers.read_json(root / "urgent/training.json")
    assert (log["settings"]["agent"], log["settings"]["problem"]) == ("Weighted", "urgency")
    assert "Weighted.sharpness = 20" in (root / "urgent/operative_config.gin").read_text()
    assert b"urgency" in (root / "urgent/policy/output_spec.json").read_bytes()
    assert helpers.read_json(root / "urgent.json")["settings"]["problem"] == "urgency"


def test_the_examples_import_only_public_names():
    table = (ROOT / "docs/formats.md").read_text().partition("## Public Python API")[2]
    rows = dict(re.findall(r"^\| `(compiler_opt[\w.]+)` \| (.*)", table, re.M))
    texts = [path.read_text() for path in (ROOT / "examples").rglob("*.py")]
    texts += [text for name, text in FILES.items() if name.endswith(".py")]
    used = {
        (node.module, alias.name)
        for text in texts
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("compiler_opt")
        for alias in node.names
    }
    assert used
    for module, name in used:
        assert f"{module}.{name}" in rows or f"`{name}`" in rows[module]
