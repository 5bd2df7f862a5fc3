"""A policy of ours: a small network stored as plain arrays, which NumPy runs."""

from __future__ import annotations

import dataclasses
import io
import math
import os
import random
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler_opt import errors, files
from compiler_opt.data import trace as traces
from compiler_opt.llvm import channel, protocol

DESCRIPTION = "policy.json"
WEIGHTS = "weights.npz"
FORMAT_VERSION = 2
# An untrained policy can inline without end. LLVM stops asking past this growth of the IR.
GROWTH_LIMIT = 4


def squash(raw: np.ndarray) -> np.ndarray:
    """Tames features that span orders of magnitude, keeping their sign."""
    return np.arcsinh(raw, dtype=np.float64)


def running_mean(rows: np.ndarray) -> np.ndarray:
    """The `history` input of each step of one compile: the mean of the steps up to it."""
    return np.cumsum(rows, axis=0) / np.arange(1, len(rows) + 1)[:, None]


def check_features(
    needed: Sequence[protocol.TensorSpec], given: Sequence[protocol.TensorSpec], giver: str
) -> None:
    specs = {spec.name: spec for spec in given}
    for spec in needed:
        if (found := specs.get(spec.name)) != spec:
            state = f"has it as {found.type}{list(found.shape)}" if found else "lacks it"
            raise errors.PolicyError(
                f"the policy needs the feature {spec.name} as {spec.type}{list(spec.shape)}, and "
                f"{giver} {state}. Use the compiler that the policy was trained with, or retrain."
            )


class Inputs(NamedTuple):
    """A network's row: squashed features, then their history, then 1 for a C source."""

    features: tuple[protocol.TensorSpec, ...]
    uses_history: bool = False
    uses_language: bool = False

    @property
    def width(self) -> int:
        features = sum(spec.size for spec in self.features)
        return features * (1 + self.uses_history) + self.uses_language

    def rows(self, trace: traces.Trace, history: np.ndarray | None = None) -> np.ndarray:
        """For each step of a trace. One whose steps are not consecutive brings its `history`."""
        columns = [squash(np.hstack([trace[spec.name] for spec in self.features]))]
        if self.uses_history:
            columns.append(running_mean(columns[0]) if history is None else history)
        if self.uses_language:
            columns.append(trace.get(traces.IS_C, np.zeros((len(columns[0]), 1))))
        return np.hstack(columns)


@dataclasses.dataclass(frozen=True)
class Network:
    """Logits of (refuse, inline) from ReLU layers over normalised, squashed features."""

    features: tuple[protocol.TensorSpec, ...]
    mean: np.ndarray
    scale: np.ndarray
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]  # (kernel, bias)
    uses_history: bool = False
    margin: float = 0.0  # By how much the logits must disagree with the heuristic to overrule it.
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # A callee with one call usually goes once it is inlined in C++, and usually stays in C. No
    # feature of LLVM's tells the two apart.
    uses_language: bool = False
    refusal_margin: float = 0.0  # What refusing a call that the heuristic inlines needs besides.

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.features, self.uses_history, self.uses_language)

    @property
    def leanings(self) -> tuple[float, float]:
        """What is added for inlining where the heuristic refuses, and where it inlines."""
        return -self.margin, self.margin + self.refusal_margin

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """For rows laid out as `Inputs` says."""
        values = (inputs - self.mean) / self.scale
        for kernel, bias in self.layers[:-1]:
            values = np.maximum(values @ kernel + bias, 0)
        values = values @ self.layers[-1][0] + self.layers[-1][1]
        if any(self.leanings):
            heuristic = inputs[:, self.column(channel.HEURISTIC_FEATURE)] > 0
            values[:, 1] += np.where(heuristic, self.leanings[1], self.leanings[0])
        return values

    def column(self, name: str) -> int:
        names = [spec.name for spec in self.features]
        return sum(spec.size for spec in self.features[: names.index(name)])

    def advisor(self, seed: int | None = None, *, is_c: bool = False) -> NetworkAdvisor:
        """Answers one compile: greedily, or by sampling if there is a seed."""
        return NetworkAdvisor(self, seed, is_c)

    def save(self, path: str) -> None:
        arrays: dict[str, Any] = {"mean": self.mean, "scale": self.scale}
        for index, (kernel, bias) in enumerate(self.layers):
            arrays |= {f"kernel_{index}": kernel, f"bias_{index}": bias}
        content = io.BytesIO()
        np.savez(content, **{name: array.astype(np.float32) for name, array in arrays.items()})
        files.write_atomically(os.path.join(path, WEIGHTS), content.getvalue())
        description = {
            "format_version": FORMAT_VERSION,
            "features": [spec.to_json() for spec in self.features],
            "num_layers": len(self.layers),
            "uses_history": self.uses_history,
            "uses_language": self.uses_language,
            "margin": self.margin,
            "refusal_margin": self.refusal_margin,
            "provenance": self.provenance,
        }
        files.write_json(os.path.join(path, DESCRIPTION), description)

    @classmethod
    def load(cls, path: str) -> Network:
        description_path = os.path.join(path, DESCRIPTION)
        description = files.read_json(description_path, errors.PolicyError)
        files.check_version(description, FORMAT_VERSION, description_path, errors.PolicyError)
        if description["format_version"] == 1:
            description |= {"uses_language": False, "refusal_margin": 0}
        try:
            with np.load(os.path.join(path, WEIGHTS), allow_pickle=False) as arrays:
                network = cls(
                    tuple(map(protocol.TensorSpec.from_json, description["features"])),
                    arrays["mean"],
                    arrays["scale"],
                    tuple(
                        (arrays[f"kernel_{index}"], arrays[f"bias_{index}"])
                        for index in range(description["num_layers"])
                    ),
                    bool(description["uses_history"]),
                    float(description["margin"]),
                    description.get("provenance", {}),
                    bool(description["uses_language"]),
                    float(description["refusal_margin"]),
                )
            with np.errstate(all="ignore"):
                sample = network.logits(np.ones((1, network.inputs.width)))
            if sample.shape != (1, 2) or not np.isfinite(sample).all():
                raise ValueError("the network does not give two finite logits")
        except _DAMAGE as error:
            raise errors.PolicyError(
                f"the policy in {path} is damaged ({DESCRIPTION} or {WEIGHTS}): {error}"
            ) from None
        return network


_DAMAGE = (
    *(OSError, EOFError, LookupError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error, errors.ProtocolError),
)


class NetworkAdvisor(channel.Advisor):
    """The same sums as Network.logits, arranged for one observation at a time."""

    growth_limit = GROWTH_LIMIT

    def __init__(self, network: Network, seed: int | None, is_c: bool) -> None:
        self.network, self._is_c = network, is_c
        self._random = None if seed is None else random.Random(seed).random
        self.preferences: list[float] = []  # The logit of "inline" less that of "refuse".

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        network = self.network
        check_features(network.features, header.features, "the compiler")
        self._fields = [
            (spec.dtype, spec.size, header.spans[spec.name].start) for spec in network.features
        ]
        self._columns: Any = None
        if {spec.dtype for spec in header.features} == {"i8"}:
            spans = [np.arange(size) + start // 8 for _, size, start in self._fields]
            self._columns = np.concatenate(spans)
            if (np.diff(self._columns) == 1).all():
                self._columns = slice(self._columns[0], self._columns[-1] + 1)
        self._leanings = network.leanings
        self._heuristic = header.spans[channel.HEURISTIC_FEATURE] if any(self._leanings) else None
        # Each layer's input ends in a constant 1, so that a layer is one product.
        kernels = [np.vstack(layer).astype(np.float64) for layer in network.layers]
        kernels[0][:-1] /= network.scale[:, None]
        kernels[0][-1] -= network.mean @ kernels[0][:-1]
        # Single precision and fixed buffers, because the compiler has emptied the caches by now.
        widened = [np.hstack([k, np.eye(len(k))[:, -1:]]).astype("f4") for k in kernels[:-1]]
        self._hidden = [(k, *np.zeros((2, k.shape[1]), "f4")) for k in widened]
        self._output = (kernels[-1][:, 1] - kernels[-1][:, 0]).astype("f4")
        self._inputs = np.ones(len(network.mean) + 1, "f4")
        width = sum(spec.size for spec in network.features)
        self._current, self._history = self._inputs[:width], self._inputs[width : 2 * width]
        if network.uses_language:
            self._inputs[-2] = self._is_c
        self._sum = np.zeros(width)

    def advise(self, observation: bytes) -> int:
        if self._columns is not None:
            raw = np.frombuffer(observation, np.int64)[self._columns]
        else:
            raw = np.concatenate([np.frombuffer(observation, *field) for field in self._fields])
        self._current[:] = raw
        np.arcsinh(self._current, self._current)
        if self.network.uses_history:
            self._sum += self._current
            np.divide(self._sum, len(self.preferences) + 1, out=self._history)
        values = self._inputs
        for kernel, zeros, output in self._hidden:
            values = np.maximum(values.dot(kernel, output), zeros, out=output)
        preference = float(values.dot(self._output))
        if self._heuristic is not None:
            preference += self._leanings[any(observation[self._heuristic])]
        self.preferences.append(preference)
        if self._random is None:
            return int(preference > 0)
        return int(self._random() < 0.5 + 0.5 * math.tanh(preference / 2))
