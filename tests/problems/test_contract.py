"""One contract for register allocation's problems, on the fake compiler and two real ones.

tests/rl/test_inlining_runner.py has inlining's.
"""

import collections

import numpy as np
import pytest

from compiler_opt.base import files
from compiler_opt.data import corpus, trace
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import objects, process, session, toolchain
from compiler_opt.policies import loading, storage
from compiler_opt.problems import catalogue, eviction, support
from compiler_opt.rl import function_traces, problem_runner, settings
from tests import helpers

Subject = collections.namedtuple("Subject", "compiler paths")


@pytest.fixture(scope="module", params=["fake", "installed", "bundled"])
def subject(request, tmp_path_factory, fake_ranges, crowded):
    path = {"fake": fake_ranges, "installed": crowded}.get(request.param)
    if path is None:
        bundled = toolchain.inspect(toolchain.bundled_clang())
        path = helpers.crowded_corpus(tmp_path_factory.mktemp("bundled"), bundled)
    data = corpus.load(str(path))
    return Subject(toolchain.inspect(data.origin["compiler"]), data.modules[0].file_paths)


@pytest.fixture(params=["eviction", "priority"])
def problem(request):
    return catalogue.named(request.param)


@pytest.fixture
def policy(tmp_path, subject, problem):
    return helpers.random_policy(tmp_path / "policy", subject.compiler, problem)


def runner_of(subject, problem, seed=None):
    return problem_runner.ProblemRunner(subject.compiler.path, None, problem=problem, seed=seed)


def compiled(subject, problem, advisor):
    with runner_of(subject, problem).compile(subject.paths, advisor) as done:
        return files.read_bytes(done.object_path), done.episode


def collected(subject, problem, policy="", seed=None, averages=()):
    runner, how = runner_of(subject, problem, seed), settings.Collect()
    found = function_traces.collect(runner, how, subject.paths, "m", policy, None, dict(averages))
    parsed = map(tf.train.SequenceExample.FromString, found.serialized)
    return found, {
        e.context.feature["function_name"].bytes_list.value[0].decode(): e for e in parsed
    }


def test_a_policy_changes_the_object_and_a_replay_repeats_it(subject, problem, policy):
    steered, episode = compiled(subject, problem, loading.load(policy).advisor(1))
    assert {"first", "second"} <= set(episode.contexts)
    assert steered != compiled(subject, problem, None)[0]
    assert steered == compiled(subject, problem, session.Replay(episode.decisions))[0]


def test_a_trace_has_the_compilers_features_and_no_guess_at_its_default(subject, problem):
    names = {spec.name for spec in support.of(subject.compiler, problem).features}
    decision = {"eviction": "index_to_evict", "priority": "priority"}[problem.name]
    lists = collected(subject, problem)[1]["second"].feature_lists.feature_list
    assert set(lists) == names | {decision, "reward"}
    assert not any("default" in name for name in lists)


def test_each_function_is_rewarded_against_its_own_average(subject, problem, policy, tmp_path):
    found, traces = collected(subject, problem, policy, 1, {"first": 5000})
    (tmp_path / "plain.o").write_bytes(compiled(subject, problem, None)[0])
    plain = objects.pieces(str(tmp_path / "plain.o"))
    assert found.plain.sizes["second"] == plain["second"].size
    for name, average in (("first", 5000), ("second", plain["second"].size)):
        size = traces[name].context.feature["policy_size"].int64_list.value[0]
        assert size == found.steered.sizes[name]
        (reward,) = set(helpers.column(traces[name], "reward"))
        assert reward == pytest.approx(1 - size / average, abs=1e-6)
        assert found.averages[name] == pytest.approx(0.8 * average + 0.2 * size)


def test_sampling_follows_the_seed_and_records_logits(subject, problem, policy):
    runs = [collected(subject, problem, policy, seed) for seed in (1, 1, 2)]
    assert runs[0][0].serialized == runs[1][0].serialized != runs[2][0].serialized
    example, actions = runs[0][1]["second"], {"eviction": 33, "priority": 32}[problem.name]
    logits = helpers.column(example, problem.logits_name)
    assert len(logits) == actions * len(helpers.column(example, "reward"))
    assert np.isfinite(logits).all()


def test_answering_one_at_a_time_agrees_with_the_whole_network(subject, problem, policy):
    network = storage.load(policy)
    episode = compiled(subject, problem, advisor := network.advisor())[1]
    steps = trace.from_observations(episode.header, episode.observations)
    assert not all(np.isfinite(values).all() for values in steps.values()), "as LLVM's are not"
    rows = network.inputs.rows(steps)
    assert np.isfinite(rows).all()
    logits = network.logits(rows)
    assert advisor.sampling_lists()[problem.logits_name] == pytest.approx(logits, abs=0.01)
    assert problem.actions(np.array(episode.decisions)).tolist() == logits.argmax(1).tolist()


def test_an_answer_that_the_mask_forbids_is_never_sent(subject):
    for answer in (31, 33, -1):
        with pytest.raises(process.ToolError, match=f"advice {answer}, which its mask forbids"):
            compiled(subject, eviction.PROBLEM, session.Replay([answer]))


def test_the_rebuilt_eviction_rule_gives_the_plain_object(subject):
    steered, episode = compiled(subject, eviction.PROBLEM, eviction.PROBLEM.default_advisor())
    assert len(set(episode.decisions)) > 2
    assert steered == compiled(subject, eviction.PROBLEM, None)[0]


def test_candidates_share_their_weights(subject, tmp_path):
    network = storage.load(helpers.random_policy(tmp_path, subject.compiler, eviction.PROBLEM))
    episode = compiled(subject, eviction.PROBLEM, network.advisor())[1]
    steps = trace.from_observations(episode.header, episode.observations)
    order = [*range(31, -1, -1), 32]
    turned = {name: v[:, order] if v.shape[1] == 33 else v for name, v in steps.items()}
    before, after = (network.logits(network.inputs.rows(each)) for each in (steps, turned))
    assert after == pytest.approx(before[:, order])
    assert not np.allclose(after, before)
