"""`Collect.exploration`, `--episodes`, and the warnings for traces that can teach nothing."""

import collections

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import snapshot
from compiler_opt.problems.inlining import INLINING
from compiler_opt.rl.exploration import Exploration, Explorer
from compiler_opt.testing import fakes
from tests import helpers, own_parts


@pytest.fixture
def data(tmp_path, fake_clang):
    modules = {f"m{index}": ("ok", fakes.calls(index)) for index in range(4)}
    return fakes.write_corpus(tmp_path / "corpus", fake_clang, {**modules, "idle": ("ok", [])})


def collect(data, path, *bindings, **flags):
    gin = ["Compile.inline=True", *bindings]
    helpers.invoke("collect", data_path=data, output_path=path, gin=gin, **flags)
    return list(snapshot.arrays(str(path)))


@pytest.mark.parametrize(
    ("chance", "cost", "heuristic", "expected"),
    [(0.3, 50, 0, 0.3), (0.3, 400, 0, 0.075 / 0.775), (0.8, 0, 1, 0.04 / 0.24), (1, 0, 1, 1)],
)
def test_exploration_is_spent_where_it_may_pay(chance, cost, heuristic, expected):
    explorers = [Explorer(INLINING, Exploration(chance, seed)) for seed in range(1000)]
    features = {"cost_estimate": cost, "inlining_default": heuristic}
    actions = [each.choose(features, heuristic, heuristic, np.ones(2)) for each in explorers]
    assert np.mean(np.array(actions) != heuristic) == pytest.approx(expected, rel=0.25)
    logits = explorers[0].lists()[INLINING.logits_name]
    assert np.exp(logits[0, 1 - heuristic]) == pytest.approx(expected)


def test_calls_of_one_kind_are_changed_together():
    seen = set()
    for seed in range(40):
        choose = Explorer(INLINING, Exploration(0.5, seed)).choose
        seen.add(tuple(choose({"cost_estimate": c}, 0, 0, np.ones(2)) for c in (50, 55, 100)))
    assert seen == {(0, 0, 0), (0, 0, 1), (1, 1, 0), (1, 1, 1)}


@pytest.mark.parametrize("threshold", [None, 30])
def test_a_trace_says_what_was_tried_and_what_that_cost(tmp_path, data, threshold):
    policy = {"policy_path": helpers.threshold_policy(tmp_path / "p", 30)} if threshold else {}
    traces = collect(data, tmp_path / "s", gin_files="configs/explore.gin", episodes=3, **policy)
    averages, tried = {}, collections.defaultdict(set)
    for trace in traces:
        name, taken = trace["module_name"].item(), trace["inlining_decision"]
        calls = fakes.calls(int(name[1:]))
        assert (trace["explored"] == (taken != (trace["cost_estimate"] < (threshold or 10)))).all()
        assert (trace["default_action"] == trace["inlining_default"]).all()
        size = 1000 + sum(
            fakes.clang.growth(*c) for c, yes in zip(calls, taken, strict=True) if yes
        )
        default = fakes.size(calls, fakes.heuristic)
        assert (trace["default_size"], trace["policy_size"]) == (default, size)
        average = averages.get(name, default)
        assert trace["reward"][0] == pytest.approx(1 - size / average, abs=1e-6)
        averages[name] = 0.8 * average + 0.2 * size
        tried[name].add(taken.tobytes())
    assert len(traces) == 12 and max(map(len, tried.values())) == 3


def test_an_interrupted_collection_goes_on_with_the_episodes_that_it_lacks(
    tmp_path, data, monkeypatch
):
    flags = {"gin_files": "configs/explore.gin", "episodes": 3}
    whole = collect(data, tmp_path / "whole", **flags)
    add, added = snapshot.writer.Writer.add_all, []

    def add_seven(self, *arguments):
        if len(added) == 7:
            raise KeyboardInterrupt
        added.append(add(self, *arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(snapshot.writer.Writer, "add_all", add_seven)
        collect(data, tmp_path / "cut", **flags)
    resumed = collect(data, tmp_path / "cut", **flags)
    assert sorted(t["reward"][0] for t in resumed) == sorted(t["reward"][0] for t in whole)


def test_a_runner_of_the_users_explores_and_its_default_cost_does_not(tmp_path, data, own_code):
    mine = [own_code(own_parts.CHOOSER), "Collect.runner=@Chooser", "Collect.exploration=1"]
    traces = collect(data, tmp_path / "s", *mine)
    assert {action for trace in traces for action in trace["users"]} == {0, 2}
    assert {trace["default_cost"].item() for trace in traces} == {8.5}


@pytest.mark.parametrize("problem", ["eviction", "priority"])
def test_register_allocation_explores_only_legal_actions(tmp_path, compiler, problem):
    data = helpers.crowded_corpus(tmp_path, compiler)
    traces = collect(
        data, tmp_path / "s", f"Collect.problem='{problem}'", "Collect.exploration=0.5"
    )
    assert any(trace["explored"].any() for trace in traces)
    for trace in traces if problem == "eviction" else ():
        assert np.take_along_axis(trace["mask"], trace["index_to_evict"][:, None], 1).all()


def test_collect_and_train_say_when_there_is_nothing_to_learn(tmp_path, data, own_code, capsys):
    collect(data, tmp_path / "plain", episodes=2)
    assert "warning: nothing was explored in 8 traces, and every reward" in capsys.readouterr().err
    quick = ["Train.agent='dqn'", "Train.rounds=1", "Dqn.steps_per_round=1"]
    quick.append("Train.jit_compile=False")
    helpers.invoke("train", snapshot_path=tmp_path / "plain", root_dir=tmp_path / "r", gin=quick)
    assert "warning: nothing was explored" in capsys.readouterr().err
    deaf = own_code(own_parts.CHOOSER.replace("decider.trace(), cost", "decider.trace(), 5"))
    collect(data, tmp_path / "deaf", deaf, "Collect.runner=@Chooser", "Collect.exploration=0.5")
    assert "warning: every reward in 4 traces is 0" in capsys.readouterr().err
    collect(data, tmp_path / "sound", gin_files="configs/explore.gin")
    assert "warning" not in capsys.readouterr().err


def test_tune_does_not_replace_collected_traces(tmp_path, data):
    count = len(collect(data, tmp_path / "s"))
    with pytest.raises(errors.SnapshotError, match="holds other traces"):
        flags = {"output_path": tmp_path / "plan", "snapshot_path": tmp_path / "s"}
        helpers.invoke("tune", data_path=data, **flags)
    assert len(list(snapshot.arrays(str(tmp_path / "s")))) == count
