import pytest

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
    ((index, call),) = (
        (index, call)
        for index, (caller, call) in enumerate(observed.order)
        if caller == "_Z6secondi" and "finish" in call.callee
    )
    saved = plain["_Z6secondi"] + plain[call.callee] - observed.code.pieces["_Z6secondi"].size
    assert rewards[index] == pytest.approx(saved / 4000)
    assert len(set(rewards)) > 1


def test_ppo_trains_on_them(project, tmp_path):
    quick = ["Train.agent='ppo'", "Ppo.reward='function'", "Train.rounds=2"]
    warm = helpers.threshold_policy(tmp_path / "warm", 40)
    helpers.invoke(
        "train", root_dir=tmp_path / "run", data_path=project.corpus, policy_path=warm, gin=quick
    )
    traces = helpers.examples(tmp_path / "run/rounds/round-00002").values()
    assert any(len(set(helpers.column(trace, "reward"))) > 1 for trace in traces)
    assert helpers.read_json(tmp_path / "run/training.json")["curve"][-1]["kl"] > 0
