import json

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.policies import graph, network, storage

ROWS = np.array([[1.0, -2.0, 4.0]], np.float32)


def all_operations(x):
    x = x - x.mean()
    x += np.maximum(x[..., :1], 0.5) / np.sqrt(np.square(x).mean() + 1)
    smooth = np.log(np.exp(-abs(x)) + 1) * np.minimum(np.sin(x), np.cos(2 * x))
    return np.concatenate([smooth, np.tanh(x[..., 1:])], -1)


def test_a_record_computes_what_its_function_does_in_numpy_and_tensorflow():
    design = graph.record(all_operations, 3)
    identity = [(np.eye(design.width, dtype="f4"), np.zeros(design.width, "f4"))]
    expected = all_operations(ROWS[0].copy())
    assert graph.run(design.graph, ROWS, identity)[0] == pytest.approx(expected, abs=1e-6)
    found = graph.run(design.graph, tf.constant(ROWS), identity, tf).numpy()
    assert found[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (np.arctan, "uses arctan"),
        (np.sum, "uses sum"),
        (lambda x: x + x.dense(2), "widths 2 and 3"),
        (lambda x: x * [1, 2, 3], "not one finite number"),
        (lambda x: x if x else x, "branches"),
        (lambda x: x[0], "takes the part"),
        (lambda x: x.dense(0), "layer of 0 units"),
        (lambda x: (x.dense(2).relu(), x)[1], "does not depend on"),
        (lambda x: None, "returns a NoneType"),
    ],
)
def test_what_cannot_be_recorded_is_refused(function, cause):
    with pytest.raises(errors.TrainingError, match=cause):
        graph.record(function, 3)


@pytest.mark.parametrize("step", [["load", 0], ["tanh", 0, 0], ["tanh", 9], ["dense", 0], 7])
def test_a_stored_graph_can_name_only_its_own_operations(tmp_path, step):
    design = graph.record(lambda x: x.dense(1).relu().sigmoid(), 1)
    layers = (np.ones((1, 1)), np.zeros(1)), (np.array([[0.0, 2.0]]), np.zeros(2))
    spec = protocol.TensorSpec("a", "float", (1,))
    policy = network.Network((spec,), np.zeros(1), np.ones(1), layers, graph=design.graph)
    storage.save(policy, str(tmp_path))
    assert storage.load(str(tmp_path)).logits(-np.ones((1, 1))).tolist() == [[0, 1]]
    description = json.loads((tmp_path / "policy.json").read_text())
    assert description["format_version"] == 4
    description["graph"][1] = step
    (tmp_path / "policy.json").write_text(json.dumps(description))
    with pytest.raises(errors.PolicyError, match="damaged"):
        storage.load(str(tmp_path))
