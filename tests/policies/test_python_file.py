"""A policy that is a Python file."""

import pytest

from compiler_opt import errors
from compiler_opt.data import snapshot
from compiler_opt.testing import fakes
from tests import helpers, own_parts

OPTIMUM = """
def decide(features):
    return features["cost_estimate"] < (40 if features["callee_users"] == 1 else 10)
"""


@pytest.fixture
def data(tmp_path):
    return fakes.fake_corpus(tmp_path, 3)


def evaluated(data, source, *bindings):
    policy, output = data.parent / "rule.py", data.parent / "result.json"
    policy.write_bytes(source if isinstance(source, bytes) else source.encode())
    gin = ["Compile.inline=True", *bindings]
    helpers.invoke("evaluate", data_path=data, policy_path=policy, output_path=output, gin=gin)
    return helpers.read_json(output)["policy_size"]


@pytest.mark.parametrize("saved", [OPTIMUM, OPTIMUM.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_rule_is_scored(data, saved):
    assert evaluated(data, saved) == sum(
        fakes.size(fakes.calls(n), fakes.optimum) for n in range(3)
    )


def test_a_changed_file_is_collected_again_by_workers(tmp_path, data):
    for answer in (0, 1):
        (policy := tmp_path / "rule.py").write_text(f"def decide(features): return {answer}")
        flags = {"policy_path": policy, "gin": ["Snapshot.mode='write'"], "num_workers": 1}
        helpers.tool("collect", data_path=data, output_path=tmp_path / "s", **flags)
        traces = snapshot.arrays(str(tmp_path / "s"))
        assert {decision for t in traces for decision in t["inlining_decision"]} == {answer}


def test_a_file_that_names_no_problem_takes_the_runners(data, own_code):
    mine = own_code(own_parts.CHOOSER), "Collect.runner=@Chooser"
    assert evaluated(data, "def decide(f): return f['count'] - 1", *mine) == 3 * 0.5


def test_a_file_may_name_its_problem(tmp_path):
    data = fakes.fake_corpus(tmp_path, 2, asks_about="registers")
    source = "PROBLEM = 'priority'\ndef decide(f): return {}"
    assert (
        len({evaluated(data, source.format(p)) for p in ("f['li_size']", "1 / f['li_size'] * 1e6")})
        == 2
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def decide(f):\n  return f['cost']", "line 2.*no feature 'cost'. There are: cost_estim"),
        ("def decide(f): pass", r"returned None. .* one of \[0, 1\]"),
        ("def decide(f): return 0.7", "returned 0.7"),
        ("def decide(f) return 1", "SyntaxError"),
        ("import missing_library", "line 1: ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("", "Give it a `def decide"),
    ],
)
def test_a_fault_is_named(data, source, message):
    with pytest.raises(errors.PolicyError, match=message):
        evaluated(data, source)
