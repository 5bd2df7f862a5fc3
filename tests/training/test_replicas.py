import functools
import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data.snapshot import options
from compiler_opt.data.tf_import import tf
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network, storage
from compiler_opt.training import (
    contents,
    dataset,
    initialisation,
    learner,
    replicas,
    settings,
    strategy,
)
from compiler_opt.training.algorithms import cloning, ppo
from tests import helpers

from tensorflow.python.tpu import tpu_function  # isort: skip


def test_outside_any_context_there_is_one_replica():
    assert (replicas.num_replicas(), int(replicas.replica_id())) == (1, 0)
    assert int(replicas.pack([{"a": 7}])["a"]) == 7


def test_in_a_tpu_shard_context_the_id_has_no_control_inputs():
    with tf.Graph().as_default(), tpu_function.tpu_shard_context(4):
        with tf.control_dependencies([tf.no_op()]):
            operation = replicas.replica_id().op
        assert replicas.num_replicas() == len(operation.inputs) == 4
        assert (operation.type, operation.control_inputs) == ("TPUReplicatedInput", [])
        with pytest.raises(ValueError, match="each of 0 to 3 once"):
            replicas.replica_id([0, 1, 1, 2])


def test_mirrored_replicas_get_their_ids_and_their_values():
    # A process has one MirroredStrategy, so this one has a process of its own.
    program = """if True:
        import pytest
        from compiler_opt.training import replicas, strategy
        mirrored = strategy.create(3).strategy
        packed = replicas.pack([{"a": (n, [n + 0.5])} for n in (10, 20, 30)], mirrored)
        own = replicas.replica_id
        step = lambda v: (own(), own([2, 0, 1]), v["a"][0], v["a"][1][0])
        rows = mirrored.experimental_local_results(mirrored.run(step, (packed,)))
        print([[float(value) for value in row] for row in rows])
        pytest.raises(ValueError, replicas.pack, [1, 2], mirrored).match("2 values for 3 replicas")
        pytest.raises(ValueError, replicas.pack, [[1], [2], {"a": 3}], mirrored).match("replica 2")
    """
    rows = json.loads(helpers.run([sys.executable, "-c", program]).stdout)
    assert rows == [[0, 2, 10, 10.5], [1, 0, 20, 20.5], [2, 1, 30, 30.5]]


def test_composite_tensors_and_variables_reach_their_replicas():
    program = """if True:
        from compiler_opt.data.tf_import import tf
        from compiler_opt.training import replicas, strategy
        mirrored = strategy.create(2).strategy
        values = [
            {"ragged": tf.ragged.range([n, 1]), "more": (tf.sparse.from_dense([0, n]), [total])}
            for n, total in ((3, tf.Variable(100)), (5, tf.Variable(200)))
        ]
        def step(value):
            sparse, (total,) = value["more"]
            total.assign_add(tf.reduce_sum(value["ragged"]) + tf.sparse.reduce_sum(sparse))
        packed = replicas.pack(values, mirrored)
        mirrored.run(step, (packed,))
        tf.function(lambda value: mirrored.run(step, (value,)))(packed)
        print([int(value["more"][1][0]) for value in values])
    """
    assert json.loads(helpers.run([sys.executable, "-c", program]).stdout) == [112, 230]


WORKERS = {"worker": ["127.0.0.1:23451", "127.0.0.1:23452"]}


@pytest.mark.parametrize("config", ["", "{}", '{"cluster": {}}', '{"environment": "cloud"}'])
def test_a_tf_config_with_no_cluster_trains_on_this_machine(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config)
    placement = strategy.create()
    assert (placement.is_chief, placement.spans_processes) == (True, False)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "not usable: Expecting property name"),
        ("3", "not usable"),
        ({"cluster": WORKERS}, "no task"),
        ({"cluster": WORKERS, "task": {"type": "worker", "index": 2}}, "No task with index 2"),
        ({"cluster": WORKERS, "task": {"type": "chief", "index": 0}}, "No such job"),
        ({"cluster": WORKERS, "task": {"type": "evaluator", "index": 0}}, "type is 'evaluator'"),
        ({"task": {"type": "evaluator", "index": 0}}, "type is 'evaluator'"),
        (
            {"cluster": {**WORKERS, "master": ["127.0.0.1:1"]}, "task": {"type": "master"}},
            "type is 'master'",
        ),
    ],
)
def test_a_tf_config_that_cannot_train_is_refused(monkeypatch, config, cause):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    monkeypatch.delattr(tf.distribute, "MultiWorkerMirroredStrategy")  # It would start a server.
    with pytest.raises(errors.TrainingError, match=cause):
        strategy.create()


class Alone(strategy.Placement):
    """One of four replicas."""

    def __init__(self, replica):
        self.local_ids, self.num_replicas, self.spans_processes = [replica], 4, False


def load(placement, path):
    features = contents.Contents.of(str(path), options.Snapshot()).features
    inputs = network_inputs.Inputs(features)
    return dataset.load(placement, [str(path)], options.Snapshot(), inputs, ppo.examples)


def test_an_epoch_gives_each_decision_to_exactly_one_replica(sampled):
    parts, seen = [load(Alone(replica), sampled) for replica in range(4)], []
    sizes = sum(part.sizes for part in parts)
    for part in parts:
        part.sizes = sizes
        for step in range(part.steps_per_epoch(24)):
            (batch,) = part.batches(step, 24, [0])
            assert batch["inputs"].shape == (6, 3)
            seen += batch["return"][batch["weight"] > 0].tolist()
    stored = [
        100 * r for e in helpers.examples(sampled).values() for r in helpers.column(e, "reward")
    ]
    assert sorted(seen) == pytest.approx(sorted(stored))


def train_flags(root, sampled, agent):
    short = [
        "Train.rounds=1",
        "Cloning.steps_per_round=30",
        "Ppo.steps_per_round=30",
        "Ppo.learning_rate=0.003",
    ]
    short += ["Train.batch_size=64", "Train.gradient_clipping=0.2"]
    short += ["Dqn.steps_per_round=30", "Dqn.learning_rate=0.003", "Dqn.discount=0.5"]
    short += ["Credit.steps_per_round=32"]
    config = f"configs/{agent}.gin"
    return {"root_dir": root, "snapshot_path": sampled, "gin_files": config, "gin": short}


def weights(path):
    return np.concatenate([a.ravel() for layer in storage.load(str(path)).layers for a in layer])


@pytest.fixture(scope="module", params=["bc", "ppo", "dqn", "credit"])
def single(request, tmp_path_factory, sampled):
    root = tmp_path_factory.mktemp("single")
    helpers.invoke("train", **train_flags(root, sampled, request.param))
    assert np.abs(weights(root / "policy") - weights(root / "start")).max() > 0.01
    return request.param, weights(root / "policy")


@pytest.mark.slow
def test_replicas_reach_the_same_weights(tmp_path, sampled, single):
    count = 2 if single[0] in ("dqn", "credit") else 4  # The next test has two for each.
    helpers.tool("train", num_replicas=count, **train_flags(tmp_path, sampled, single[0]))
    np.testing.assert_allclose(weights(tmp_path / "policy"), single[1], atol=1e-5, rtol=0)
    last = helpers.read_json(tmp_path / "training.json")["curve"][-1]
    assert all(last[f"decisions/replica_{index}"] > 0 for index in range(count))


@pytest.mark.slow
def test_two_worker_processes_reach_the_same_weights(tmp_path, sampled, single):
    # The workers listen on every interface, so they get a network with only a loopback.
    isolate = [helpers.need("unshare"), "--net", "--map-root-user"]
    if subprocess.run([*isolate, helpers.need("ip"), "link"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    # At a URL each process has a working copy, and shares nothing but what the chief uploads.
    root = f"file://{tmp_path}" if single[0] == "ppo" else tmp_path
    first, second = (
        shlex.join(
            [
                "env",
                "TF_CONFIG="
                + json.dumps({"cluster": WORKERS, "task": {"type": "worker", "index": index}}),
            ]
            + ["timeout", "200", *helpers.command("train", **train_flags(root, sampled, single[0]))]
        )
        for index in ("0", 1)  # Some schedulers write a string.
    )
    helpers.run([*isolate, "sh", "-c", f"ip link set lo up; {second} & {first} && wait $!"])
    np.testing.assert_allclose(weights(tmp_path / "policy"), single[1], atol=1e-5, rtol=0)
    assert helpers.read_json(tmp_path / "training.json")["settings"]["replicas"] == 2


@pytest.mark.parametrize(
    "agent",
    [cloning.CloningAgent, functools.partial(ppo.PpoAgent, how=ppo._PACES["module"], seed=0)],
)
def test_the_step_compiles_under_xla_and_traces_for_a_tpu(sampled, agent):
    placement = strategy.Placement(tf.distribute.get_strategy())
    data = load(placement, sampled)
    features = contents.Contents.of(str(sampled), options.Snapshot()).features
    start = network.Network(features, *data.moments(), initialisation.initial_layers([3, 4, 2], 0))
    student = learner.GradientLearner(placement, settings.Train(), start, agent)
    batch = tf.nest.map_structure(tf.constant, data.batches(0, 16, [0])[0])
    compiled = tf.function(student.replica_step, jit_compile=True)
    assert "HloModule" in compiled.experimental_get_compiler_ir(batch)()
    assert np.isfinite(compiled(batch)["loss"])

    @tf.function
    def replicated():
        def step(*columns):
            return student.replica_step(dict(zip(batch, columns, strict=True)))

        return tf.compat.v1.tpu.replicate(step, [list(batch.values())] * 2)

    operations = replicated.get_concrete_function().graph.get_operations()
    assert any(op.type == "TPUReplicatedInput" and "replica_id" in op.name for op in operations)


def test_a_tpu_is_looked_up_only_by_the_name_given(monkeypatch):
    def resolver(name):
        raise ValueError(f"no TPU called {name}")

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", resolver)
    with pytest.raises(errors.TrainingError, match="no TPU called mine"):
        strategy.create(tpu="mine")


def test_a_tpu_is_connected_and_initialised_before_its_strategy(monkeypatch):
    calls, default = [], tf.distribute.get_strategy()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", str.upper)
    monkeypatch.setattr(
        tf.config, "experimental_connect_to_cluster", lambda r: calls.append(("connect", r))
    )
    monkeypatch.setattr(
        tf.tpu.experimental, "initialize_tpu_system", lambda r: calls.append(("init", r))
    )
    monkeypatch.setattr(
        tf.distribute, "TPUStrategy", lambda r: calls.append(("make", r)) or default
    )
    assert strategy.create(tpu="mine").strategy is default
    assert calls == [("connect", "MINE"), ("init", "MINE"), ("make", "MINE")]
