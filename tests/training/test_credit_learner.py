"""Credit, and the other learners that start from a clone, learn with their default settings."""

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.problems import inlining
from compiler_opt.testing import fakes
from compiler_opt.training import dataset, strategy
from compiler_opt.training.algorithms import credit
from tests import helpers, own_parts

INLINE = ["Compile.inline=True"]
SHORT_CLONING = "Cloning.steps_per_round=20"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return fakes.fake_corpus(tmp_path_factory.mktemp("credit"), 48)


def total(decide):
    return sum(fakes.size(fakes.calls(index), decide) for index in range(48))


def cost_under(data, root, *bindings):
    flags = {"data_path": data, "policy_path": root / "policy", "output_path": root / "e.json"}
    helpers.invoke("evaluate", gin=[*INLINE, *bindings], **flags)
    return helpers.read_json(root / "e.json")["policy_size"]


@pytest.mark.slow
@pytest.mark.parametrize("is_contrary", [False, True])
def test_explore_then_train_finds_the_optimum(tmp_path, data, own_code, is_contrary):
    mine = [own_code(own_parts.CONTRARY), "Collect.runner=@Contrary"] if is_contrary else []
    flags = {"gin_files": "configs/explore.gin", "episodes": 4, "gin": [*INLINE, *mine]}
    helpers.invoke("collect", data_path=data, output_path=tmp_path / "s", **flags)
    helpers.invoke(
        "train",
        snapshot_path=tmp_path / "s",
        root_dir=(run := tmp_path / "run"),
        gin=[SHORT_CLONING],
    )
    assert helpers.read_json(run / "training.json")["settings"]["agent"] == "credit"
    if is_contrary:  # It must then refuse calls that the heuristic inlines.
        worst = total(lambda cost, users: not fakes.optimum(cost, users))
        share = (48 * 3000.5 - cost_under(data, run, *mine) - total(fakes.heuristic)) / (
            worst - total(fakes.heuristic)
        )
        assert share > 0.95
    else:
        assert cost_under(data, run) == total(fakes.optimum)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "rounds"), [("dqn", 4), ("es", 15)])
def test_a_clone_is_improved_on(tmp_path, data, agent, rounds):
    gin = [*INLINE, SHORT_CLONING, f"Train.agent='{agent}'", f"Train.rounds={rounds}"]
    helpers.invoke("train", data_path=data, root_dir=tmp_path, gin=gin)
    assert cost_under(data, tmp_path) < (total(fakes.heuristic) + total(fakes.optimum)) / 2


def test_traces_that_never_explored_are_refused(tmp_path):
    data = fakes.fake_corpus(tmp_path, 2)
    helpers.invoke("collect", data_path=data, output_path=tmp_path / "s", gin=INLINE)
    with pytest.raises(errors.TrainingError, match="configs/explore.gin"):
        flags = {"snapshot_path": tmp_path / "s", "root_dir": tmp_path / "run"}
        helpers.invoke("train", gin_files="configs/credit.gin", **flags)


def test_no_row_splits_a_compile():
    compiles = np.array([1, 1, 1, 0, 2, 2, 3, 4, 4, 4, 4])  # 0 is a decision that was left alone.
    is_first = np.array([1, 0, 0, 0, 1, 0, 1, 1, 0, 0, 0])
    table = {"weight": np.sign(compiles), "is_first": is_first, "compile": compiles}
    tables = {lane: {k: v[: 0 if lane else None] for k, v in table.items()} for lane in range(8)}
    rows = credit.packed(dataset.Lanes(strategy.create(), tables), 8).tables[0]["compile"]
    assert rows.tolist() == [[1, 1, 1, 0], [2, 2, 3, 0], [4, 4, 4, 4]]


def test_large_callees_are_doubted_though_none_was_tried():
    def column(*values):
        return np.array(values)[:, None]

    trace = {
        "cost_estimate": column(10, 10, 9000, 9000, 9000),
        "callee_users": column(2, 2, 9, 9, 9),
        "inlining_default": column(0, 0, 0, 0, 1),
        "inlining_decision": column(1, 1, 0, 0, 1),
        "reward": column(*[0.1] * 5),
    }
    table = credit.examples(trace, inlining.INLINING)
    assert table["doubted_step"][:2].tolist() == [1, 3]
    assert table["doubt"].tolist() == pytest.approx([0, 1, 0, 0, 0], abs=1e-3)
