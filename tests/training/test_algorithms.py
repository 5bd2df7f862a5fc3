"""The parts of each algorithm, against values worked out by hand."""

import dataclasses
import math
import random

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import trace
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.policies import network
from compiler_opt.problems.inlining import INLINING
from compiler_opt.training import (
    corpora,
    dataset,
    distillation,
    importance,
    initialisation,
    learner,
    settings,
    strategy,
)
from compiler_opt.training.algorithms import cloning, dqn, es, imitation, judging, ppo
from compiler_opt.training.context import Context, FitContext

FEATURES = tuple(protocol.TensorSpec(n, "int64_t", (1,)) for n in ("inlining_default", "a", "b"))


@pytest.fixture(scope="module")
def placement():
    return strategy.create()


def lanes(placement, **columns):
    count = len(next(iter(columns.values())))
    columns = {"weight": np.ones(count, np.float32), **columns}
    return dataset.Lanes(
        placement, {n: {k: np.array(v)[n::8] for k, v in columns.items()} for n in range(8)}
    )


def linear(weights, **more):
    """A policy whose score is its inputs times `weights`."""
    kernel = np.stack([np.zeros(3), weights], 1).astype(np.float32)
    layers = ((kernel, np.zeros(2, np.float32)),)
    return network.Network(FEATURES, np.zeros(3, "f4"), np.ones(3, "f4"), layers, **more)


@pytest.fixture(scope="module")
def rows():
    values = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    values[:, 0] = values[:, 1] > 0  # The heuristic goes by `a`.
    return values


def test_a_distilled_policy_decides_as_its_teacher_without_the_default(placement, rows):
    teacher = linear([0, 0, 1], refusal_margin=9)  # It inlines if `b` or the heuristic says so.
    quick = settings.RunSettings(
        settings.Train(hidden_units=(16,), jit_compile=False), settings.Cloning(15, 0.05)
    )
    context = FitContext(placement, quick, INLINING, FEATURES)
    student = distillation.distil(context, teacher, lanes(placement, inputs=rows))
    assert student.features == FEATURES[1:]
    expected = (rows[:, 1] > 0) | (rows[:, 2] > 0)
    assert (student.logits(rows[:, 1:]).argmax(1) == expected).mean() > 0.97


def test_a_policy_leans_only_on_the_features_that_it_reads(placement, rows):
    found = importance.of_features(linear([0, 0, 1]), lanes(placement, inputs=rows))
    assert found == {"inlining_default": 0, "a": 0, "b": pytest.approx(0.5, abs=0.1)}


def test_agreement_and_loss_are_weighted_means(placement):
    inputs = [[0, 0, math.log(3)]] * 2  # It inlines with a probability of 3/4.
    data = lanes(placement, inputs=inputs, decision=[1, 0], weight=[4.0, 1.0])
    loss = -(4 * math.log(3 / 4) + math.log(1 / 4)) / 5
    score, figures = judging.by_agreement(linear([0, 0, 1]), data)
    assert figures == pytest.approx({"held_out_loss": loss, "held_out_agreement": 0.8})
    assert score == pytest.approx(loss)


def test_imitation_takes_the_better_side_of_a_flip_weighted_by_its_bytes():
    flips = {
        INLINING.decision: np.array([[1], [1], [0], [0], [1]]),
        trace.REWARD: np.array([[40], [-80], [-1000], [0], [100]]),
        trace.OBJECT_REWARD: np.array([[40], [-80], [-1000], [0], [-100]]),
        trace.HISTORY: np.zeros((5, 1)),
    }
    how = settings.Imitation(object_share=0.7)
    table = imitation.examples(how, flips, INLINING)
    assert table["decision"].tolist() == [1, 0, 1, 0, 0]
    assert 40 * table["weight"] == pytest.approx([40, 80, 200, 1, 40])
    flips[trace.SHARED_REWARD] = np.array([[0], [200], [0], [0], [0]])
    table = imitation.examples(dataclasses.replace(how, shared_share=0.5), flips, INLINING)
    assert (table["decision"][1], 40 * table["weight"][1]) == (1, pytest.approx(20))


def test_a_transition_leads_to_the_next_step_and_the_last_to_none():
    steps = {INLINING.decision: np.array([[1], [0], [1]]), trace.REWARD: np.ones((3, 1))}
    table = dqn.examples(0.5, steps, INLINING)
    assert (table["next_step"].tolist(), table["discount"].tolist()) == ([1, 2, 2], [0.5, 0.5, 0])
    assert not dqn.examples(0.5, {**steps, trace.HISTORY: None}, INLINING)["discount"].any()


def test_evolution_moves_by_each_noise_times_the_root_of_its_gain():
    found = es.direction([9, -16], [np.array([1, 0]), np.array([0, 1])], 2)
    assert found == pytest.approx([0.6, -0.8])
    assert es.direction([], [], 2).tolist() == [0, 0]


def test_evolution_raises_its_noise_only_until_that_changes_enough_decisions(placement, rows):
    policy, data = linear([0, 0, 1]), lanes(placement, inputs=rows)
    noises = [es.enough_noise(policy, data, 0.05, share) for share in (0, 0.1, 0.2)]
    assert 0.05 == noises[0] < noises[1] < noises[2]


def test_a_warm_start_is_softened_until_it_just_explores_enough(placement):
    data = lanes(placement, logits=[[-5.0, 5.0], [5.0, -5.0]])
    score = ppo.softened(linear([0, 0, 10]), data, 0.1).layers[0][0][2, 1]
    # One sample in ten differs at a score of log(9), and each try takes a tenth off.
    assert 0.9 * math.log(9) < score <= math.log(9)


def test_weight_decay_adds_half_the_squared_kernels_and_not_the_biases():
    layers = [(np.full((3, 2), 2, np.float32), np.full(2, 5, np.float32))]
    start = dataclasses.replace(linear([0, 0, 0]), layers=layers)
    batch = {"inputs": tf.ones([4, 3]), "decision": tf.ones(4, tf.int32), "weight": tf.ones(4)}
    loss, _ = cloning.CloningAgent(start, None, weight_decay=0.1).loss(batch)
    assert float(loss) == pytest.approx(math.log(2) + 0.1 * 6 * 2**2 / 2)


def test_the_learning_rate_decays_to_a_floor():
    assert [learner.decayed(8, 0.5, n) for n in (0, 2, 99)] == pytest.approx([8, 2, 0.24])


def test_held_out_modules_are_kept_out_of_training(placement):
    data = lanes(placement, lottery=[0.1, 0.1, 0.3, 0.6, 0.9])
    assert [tuple(map(len, data.split(share))) for share in (0, 0.01, 0.5, 0.95)] == [
        (5, 0),
        (3, 2),
        (2, 3),
        (1, 4),
    ]
    split = data.split(0.01)
    assert split.for_judging is split.held_out


def test_a_round_takes_evenly_from_each_bucket_of_sizes():
    for seed in range(5):
        chosen = corpora.sample_by_size(range(1, 41), 8, 4, random.Random(seed))
        assert [(rank - 1) // 10 for rank in chosen] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_margins_are_on_the_published_policy_only_if_it_takes_the_default(placement):
    how = settings.RunSettings(imitation=settings.Imitation(margin=1, refusal_margin=2))
    context = Context(placement, how, INLINING, FEATURES, directory=None, snapshot_paths=["unread"])
    algorithm, margins = imitation.ImitationAlgorithm(context), []
    for first in (FEATURES[0], FEATURES[0]._replace(name="c")):
        algorithm.set_up(dataclasses.replace(linear([1, 1, 1]), features=(first, *FEATURES[1:])))
        margins.append((algorithm.policy.margin, algorithm.policy.refusal_margin))
    assert margins == [(1, 2), (0, 0)]


def test_gradients_are_clipped_before_they_reach_the_optimizer(placement, rows):
    data = lanes(placement, inputs=rows, decision=np.ones(len(rows), np.int32))
    how = settings.Train(gradient_clipping=1e-6, jit_compile=False)
    student = learner.GradientLearner(placement, how, linear([0, 0, 0]), cloning.CloningAgent)
    student.train(data, range(1), 1, [0])
    # Adam's first step is about the learning rate, unless the gradient is far below its epsilon.
    assert 0 < student.policy.layers[0][1][1] < 0.01


def test_inputs_are_normalised_and_a_constant_one_cannot_explode(placement):
    mean, scale = lanes(placement, inputs=[[1.0, 5.0], [7.0, 5.0]]).moments()
    assert [*mean, *scale] == pytest.approx([4, 5, 3, 0.1**0.5])


def test_excluded_features_are_left_out_and_must_exist(placement):
    def names(*excluded):
        how = settings.RunSettings(settings.Train(excluded_features=excluded))
        inputs = initialisation.embeddable_inputs(FitContext(placement, how, INLINING, FEATURES))
        return [spec.name for spec in inputs.features]

    assert names("a") == ["b"]
    with pytest.raises(errors.TrainingError, match="unknown features: ..c"):
        names("c")
