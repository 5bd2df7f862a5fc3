"""What every kind of policy offers, and the names of its files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from compiler_opt import errors
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.problems import problem as problems

DESCRIPTION, WEIGHTS, VOCABULARY = "policy.json", "weights.npz", "vocabulary.json"
# As LLVM and MLGO name them.
TFLITE_MODEL, OUTPUT_SPEC, SAVED_MODEL = "model.tflite", "output_spec.json", "saved_model.pb"
EMBEDDED = "embedded"  # Beside a policy that LLVM cannot embed, the one distilled from it.


class PolicyAdvisor(session.Advisor):
    """Answers one compile under a policy."""

    is_learned = True

    def sampling_lists(self) -> traces.Trace:
        """What a trace needs besides, to be learned from: each decision's logits, if known."""
        raise NotImplementedError


class Policy(Protocol):
    """A model that answers one problem's questions from the features that it names."""

    @property
    def problem(self) -> problems.Problem: ...

    @property
    def features(self) -> tuple[protocol.TensorSpec, ...]: ...

    @property
    def max_survivor_cost(self) -> float | None:
        """If set, the launcher checks the policy's work: see compiling/survivors.py."""

    def advisor(
        self, seed: int | None = None, *, is_c: bool = False, is_link: bool = False
    ) -> PolicyAdvisor:
        """Answers one compile: greedily, or by sampling if there is a seed."""


def check_features(
    needed: Sequence[protocol.TensorSpec], given: Sequence[protocol.TensorSpec], giver: str
) -> None:
    """Raises unless each needed feature is given, with the same type and size."""
    specs = {spec.name: spec for spec in given}
    for spec in needed:
        if not (offered := specs.get(spec.name)) or offered.format != spec.format:
            state = f"has it as {offered.type}{list(offered.shape)}" if offered else "lacks it"
            raise errors.PolicyError(
                f"the policy needs the feature {spec.name} as {spec.type}{list(spec.shape)}, and "
                f"{giver} {state}. Use the compiler, and any Collect.runner, that the policy was "
                "trained with, or retrain. A runner's own features must come from its "
                "`extra_features` or its `decider`."
            )


def feature_reader(header: protocol.Header) -> Callable[[bytes], dict[str, Any]]:
    """Gives a raw observation's features by name, each as a number or an array."""
    read = header.reader(*header.spans)
    return lambda observation: {
        name: values[0] if len(values) == 1 else np.array(values)
        for name, values in zip(header.spans, read(observation), strict=True)
    }


def pick(logits: np.ndarray, mask: np.ndarray, draw: float | None) -> int:
    """A legal action: the best, or a sample if `draw` is a uniform random number."""
    legal = np.flatnonzero(mask)
    if draw is None:
        return int(legal[logits[legal].argmax()])
    sums = np.exp(logits[legal] - logits[legal].max()).cumsum()
    return int(legal[sums[:-1].searchsorted(draw * sums[-1], "right")])
