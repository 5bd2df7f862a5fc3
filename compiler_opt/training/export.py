"""Writes a policy as the SavedModel and TFLite model that LLVM's own builds read."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler_opt.base import files
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.llvm import protocol
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import interface, network, storage, tflite
from compiler_opt.training import host

# LLVM's training builds feed a whole tf-agents time step.
_TIME_STEP = (
    protocol.TensorSpec("discount", "float", (1,)),
    protocol.TensorSpec("reward", "float", (1,)),
    protocol.TensorSpec("step_type", "int32_t", (1,)),
)


@host.on_host()
def write(policy: network.Network, path: str) -> None:
    """Adds both models to a directory."""
    if not policy.is_embeddable:
        raise ValueError("this policy needs inputs that LLVM's embedded model does not get")
    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as temporary:
        with quietly():
            _save(policy, policy.features, path)
            _save(policy, (*policy.features, *_TIME_STEP), temporary)
        tflite.convert(temporary, path, policy.problem)
    if policy.problem.vocabulary:
        files.write_atomically(os.path.join(path, interface.VOCABULARY), policy.problem.vocabulary)


def write_for(policy: network.Network, embedded: network.Network, path: str) -> None:
    """Exports `embedded`, which is `policy` or was distilled from it, and is then kept too."""
    write(embedded, path)
    if embedded is not policy:
        storage.save(embedded, os.path.join(path, interface.EMBEDDED))


def _squash(raw: Any) -> Any:
    """As `inputs.squash`, from operations that TFLite has. A NaN fails every comparison."""
    largest = network_inputs.LARGEST
    raw = tf.maximum(tf.where(raw < largest, raw, largest), -largest)
    size = tf.math.log(tf.abs(raw) + tf.sqrt(raw * raw + 1))
    return tf.where(raw < 0, -size, size)


def _rows(inputs: network_inputs.Inputs, tensors: dict[str, Any]) -> Any:
    """As `inputs.rows`, for one decision: one row, or one for each candidate."""
    count = inputs.candidates
    raw = [
        tf.cast(tf.reshape(tensors[spec.name], [spec.size]), tf.float32) * factor
        for spec, factor in zip(inputs.features, inputs.factors, strict=True)
    ]
    if not count:
        return _squash(tf.concat(raw, 0))[None]
    own = _squash(tf.stack([tf.tile(values, [count // values.shape[0]]) for values in raw], 1))
    legal = tf.cast(tf.reshape(tensors[inputs.problem.mask_feature], [count, 1]) > 0, tf.float32)
    return tf.concat([own, own - own[-1:], np.eye(count, dtype="f4")[:, -1:], legal], 1)


def _save(policy: network.Network, inputs: Sequence[protocol.TensorSpec], path: str) -> None:
    def action(**tensors: Any) -> dict[str, Any]:
        rows, problem = _rows(policy.inputs, tensors), policy.problem
        outputs = policy.outputs(rows, tf)
        if problem.mask_feature:
            outputs = network.as_logits(problem, outputs, rows)[None]
        return {problem.decision: problem.exported(outputs, tf)}

    specs = {
        spec.name: tf.TensorSpec(spec.shape, tf.as_dtype(np.dtype(spec.dtype)), spec.name)
        for spec in inputs
    }
    module = tf.Module()
    module.action = tf.function(action, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(module, path, {tflite.SIGNATURE: module.action})
