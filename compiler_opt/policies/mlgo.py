"""Runs a policy that MLGO trained, from its model.tflite, without TensorFlow."""

from __future__ import annotations

import os
import random
import re
from typing import Any

import numpy as np
from ai_edge_litert import interpreter

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.base.quiet import quietly
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import interface
from compiler_opt.policies.interface import OUTPUT_SPEC, TFLITE_MODEL, PolicyAdvisor
from compiler_opt.problems import catalogue, inlining

_TIME_STEP_INPUTS = ("discount", "reward", "step_type")
_TYPES = {dtype: name for name, dtype in protocol.DTYPES.items()}


class MlgoPolicy:
    """A TFLite model, with the inputs and the output that MLGO gives one."""

    max_survivor_cost = None

    def __init__(self, path: str) -> None:
        self._path = path
        spec = files.read_json(os.path.join(path, OUTPUT_SPEC), errors.PolicyError)
        try:
            with quietly():  # It warns about its own buffers, into the log of a user's build.
                self.model = interpreter.Interpreter(
                    os.path.join(path, TFLITE_MODEL),
                    experimental_op_resolver_type=(
                        interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
                    ),
                )
                self.model.allocate_tensors()
            outputs = {
                tensor["name"]: tensor["index"] for tensor in self.model.get_output_details()
            }

            def output(entry: dict[str, Any]) -> int:
                name, port = entry["tensor_spec"]["name"], entry["tensor_spec"]["port"]
                return int(outputs[f"{name}:{port}" if f"{name}:{port}" in outputs else name])

            self.decision_output = output(spec[0])
            self.problem = catalogue.deciding([spec[0].get("logging_name")]) or inlining.INLINING
            if os.path.exists(vocabulary := os.path.join(path, interface.VOCABULARY)):
                self.problem = inlining.with_vocabulary(vocabulary)
            logits = [
                entry for entry in spec[1:] if entry["logging_name"] == self.problem.logits_name
            ]
            self.logits_output = output(logits[0]) if logits else None
        except (ValueError, RuntimeError, LookupError, TypeError) as error:
            raise errors.PolicyError(
                f"{TFLITE_MODEL} or {OUTPUT_SPEC} in {path} is damaged, or they disagree: {error}"
            ) from None
        self.inputs: dict[protocol.TensorSpec, int] = {}
        for tensor in self.model.get_input_details():
            name = re.sub(r"^action_|:\d+$", "", tensor["name"])
            dtype, shape = np.dtype(tensor["dtype"]), tuple(tensor["shape"].tolist())
            self.model.set_tensor(tensor["index"], np.zeros(shape, dtype))
            if name not in _TIME_STEP_INPUTS:
                feature = protocol.TensorSpec(name, _TYPES[dtype.str[1:]], shape)
                self.inputs[feature] = tensor["index"]
        self.features = tuple(self.inputs)

    def advisor(
        self, seed: int | None = None, *, is_c: bool = False, is_link: bool = False
    ) -> PolicyAdvisor:
        """A model that samples does so from a stream of its own, so we choose from its logits.

        One that gives no logits decides by itself, whatever the seed.
        """
        return _Advisor(MlgoPolicy(self._path), seed)  # An interpreter serves one thread.


class _Advisor(PolicyAdvisor):
    def __init__(self, policy: MlgoPolicy, seed: int | None) -> None:
        self._policy = policy
        self._random = None if seed is None else random.Random(seed).random
        self._logits: list[np.ndarray] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        interface.check_features(self._policy.features, header.features, self._policy.problem.asker)
        mask = self._policy.problem.mask_feature
        self._read_mask = mask and header.reader(mask)
        self._inputs = [
            (index, header.spans[spec.name], spec.dtype, spec.shape)
            for spec, index in self._policy.inputs.items()
        ]

    def advise(self, question: session.Question) -> protocol.Advice:
        policy, model = self._policy, self._policy.model
        for index, span, dtype, shape in self._inputs:
            model.set_tensor(index, np.frombuffer(question.observation[span], dtype).reshape(shape))
        model.invoke()
        if policy.logits_output is None:
            advice = model.get_tensor(policy.decision_output).flat[0].item()
            return int(advice != 0) if policy.problem.default_feature else advice
        self._logits.append(logits := model.get_tensor(policy.logits_output).ravel())
        draw = self._random() if self._random else None
        if self._read_mask:
            return interface.pick(logits, np.array(self._read_mask(question.observation)), draw)
        return policy.problem.choose(float(logits @ policy.problem.score_weights), draw)

    def sampling_lists(self) -> traces.Trace:
        return {self._policy.problem.logits_name: np.array(self._logits)} if self._logits else {}
