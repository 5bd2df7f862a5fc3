"""Converts a SavedModel's `action` signature to the model.tflite that LLVM's builds read.

Run as a module, it does so for a process that must not import TensorFlow itself.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any

from ai_edge_litert import interpreter

from compiler_opt.base import files
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import interface
from compiler_opt.problems import catalogue, inlining
from compiler_opt.problems import problem as problems

SIGNATURE = "action"


def convert(
    saved_model_path: str, output_path: str, problem: problems.Problem | None = None
) -> None:
    """Writes model.tflite and output_spec.json into `output_path`."""
    with quietly(), contextlib.redirect_stdout(io.StringIO()):
        import tensorflow_probability as tfp

        _ = tfp.distributions  # Registers the types that MLGO's models name.
        converter = tf.lite.TFLiteConverter.from_saved_model(saved_model_path, [SIGNATURE])
        model = converter.convert()
        runner = interpreter.Interpreter(model_content=model).get_signature_runner()
        outputs = runner.get_output_details()
    problem = problem or catalogue.deciding(outputs) or inlining.INLINING
    # LLVM takes the first for the decision, and logs the others.
    decision = outputs.get(problem.decision) or next(iter(outputs.values()))
    kind = "float" if isinstance(problem.advice(0), float) else "int64_t"
    specs = [_output_spec(problem.decision, kind, decision)]
    if logits := outputs.get(problem.logits_name):
        specs.append(_output_spec(problem.logits_name, "float", logits))
    files.write_atomically(os.path.join(output_path, interface.TFLITE_MODEL), model)
    files.write_json(os.path.join(output_path, interface.OUTPUT_SPEC), specs)


def _output_spec(logging_name: str, c_type: str, details: dict[str, Any]) -> dict[str, Any]:
    name, _, port = details["name"].partition(":")
    shape = details["shape"].tolist() or [1]
    spec = {"name": name, "port": int(port or 0), "type": c_type, "shape": shape}
    return {"logging_name": logging_name, "tensor_spec": spec}


if __name__ == "__main__":
    convert(sys.argv[1], sys.argv[2])
