import pytest

from compiler_opt.compiling import compiled
from compiler_opt.data import corpus
from compiler_opt.data.tf_import import tf
from compiler_opt.rl import function_rewards, inlining_runner
from tests import helpers


def test_a_decision_gets_the_bytes_of_its_own_functions(project, tmp_path):
    runner = inlining_runner.InliningRunner(project.compiler.path, None)
    (module,) = corpus.load(str(project.corpus), "a_util").modules
    policy = helpers.threshold_policy(tmp_path, 9999)
    trace, plain = function_rewards.collect(runner, module.file_paths, policy, module.name, None)
    rewards = helpers.column(tf.train.SequenceExample.FromString(trace), "reward")
    unit = runner.channel_unit(module.file_paths, policy)
    unit.measure({})
    observed = unit.last
    differing = [call.inlined != call.heuristic for _, call in observed.order]
    assert [reward != 0 for reward in rewards] == differing and 0 < sum(differing) < len(differing)


def test_shares_add_up_and_a_callee_that_goes_pays_its_own_calls():
    def call(callee, inlined, cost):
        return compiled.Call(callee, inlined, 0, cost)

    order = [("f", call("gone", 1, 75)), ("f", call("stays", 1, 275)), ("f", call("other", 0, 9))]
    before, after = {"f": 100, "gone": 50, "stays": 90}, {"f": 180, "stays": 90}
    assert list(function_rewards._shares(order, {}, before, after)) == pytest.approx([30, -60, 0])


def test_ppo_trains_on_them(project, tmp_path):
    quick = ["Train.agent='ppo'", "Ppo.steps_per_round=20", "Train.rounds=2"]
    warm = helpers.threshold_policy(tmp_path / "warm", 40)
    helpers.invoke(
        "train", root_dir=tmp_path / "run", data_path=project.corpus, policy_path=warm, gin=quick
    )
    traces = helpers.examples(tmp_path / "run/rounds/round-00002").values()
    assert any(len(set(helpers.column(trace, "reward"))) > 1 for trace in traces)
    assert helpers.read_json(tmp_path / "run/training.json")["curve"][-1]["kl"] > 0
