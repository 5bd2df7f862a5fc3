"""A policy of ours: a small network of plain arrays, which NumPy runs."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import graph as graphs
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import interface
from compiler_opt.problems import inlining
from compiler_opt.problems import problem as problems

_ZERO = np.zeros((), np.float32)  # An array, which NumPy need not convert at each use.
_FORBIDDEN = -1e30  # A logit. With infinity, losses would be NaN.


def _affine(values: Any, layer: Any) -> Any:
    return values @ layer[0] + layer[1]


def forward(
    values: Any,
    layers: Sequence[Any],
    maximum: Callable[[Any, Any], Any] = np.maximum,
    affine: Callable[[Any, Any], Any] = _affine,
) -> Any:
    """Runs (kernel, bias) layers with a ReLU between them. For tensors, give `tf.maximum`."""
    for layer in layers[:-1]:
        values = maximum(affine(values, layer), _ZERO)
    return affine(values, layers[-1])


def as_logits(problem: problems.Problem, outputs: Any, rows: Any) -> Any:
    """Each action's, from a network's outputs for some rows. Arrays and tensors both work."""
    if not problem.mask_feature:
        return problem.logits(outputs)
    legal = rows[..., -1]  # Never normalised.
    return outputs[..., 0] * legal + (1 - legal) * _FORBIDDEN


@dataclasses.dataclass(frozen=True)
class Network:
    """A problem's logits from ReLU layers over normalised, squashed features."""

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
    problem: problems.Problem = inlining.INLINING
    # In an LTO link nearly every function is local, and its users are all in sight.
    uses_link: bool = False
    max_survivor_cost: float | None = None
    graph: graphs.Graph = ()  # The user's own design, in place of a ReLU after each layer.

    @property
    def inputs(self) -> network_inputs.Inputs:
        return network_inputs.Inputs(
            self.features, self.uses_history, self.uses_language, self.uses_link, self.problem
        )

    @property
    def uses_default(self) -> bool:
        return any(spec.name == self.problem.default_feature for spec in self.features)

    @property
    def is_embeddable(self) -> bool:
        """LLVM gives an embedded model one observation, without the language or the default."""
        return not (self.uses_history or self.uses_language or self.uses_link or self.uses_default)

    @property
    def leanings(self) -> tuple[float, float]:
        """What the margins add to the score, where the default is 0 and where it is 1."""
        return -self.margin, self.margin + self.refusal_margin

    def outputs(self, rows: Any, tf: Any = None) -> Any:
        """For rows laid out as `inputs` says. For tensors, give `tf`."""
        values = (rows - self.mean) / self.scale
        if self.graph:
            return graphs.run(self.graph, values, self.layers, tf)
        return forward(values, self.layers, (tf or np).maximum)

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """For rows laid out as `inputs` says."""
        values = self.outputs(rows)
        if any(self.leanings):
            default = rows[:, self.inputs.columns(self.problem.default_feature)[0]] > 0
            values[:, -1] += np.where(default, self.leanings[1], self.leanings[0])
        return np.asarray(as_logits(self.problem, values, rows))

    def advisor(
        self, seed: int | None = None, *, is_c: bool = False, is_link: bool = False
    ) -> interface.PolicyAdvisor:
        """Answers one compile: greedily, or by sampling if there is a seed."""
        if self.problem.mask_feature or self.problem.choices:
            return _LogitsAdvisor(self, seed)
        given = {traces.IS_C: is_c} if self.uses_language else {}
        return NetworkAdvisor(
            self, seed, given | ({traces.IS_LINK: is_link} if self.uses_link else {})
        )


class _LogitsAdvisor(interface.PolicyAdvisor):
    """For a problem with no single score: it picks among all the actions' logits."""

    def __init__(self, network: Network, seed: int | None) -> None:
        self._network, self._inputs = network, network.inputs
        self._random = None if seed is None else random.Random(seed).random
        self._logits: list[np.ndarray] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        interface.check_features(
            self._network.features, header.features, self._network.problem.asker
        )
        self._record = np.dtype([(spec.name, spec.dtype, (spec.size,)) for spec in header.features])

    def advise(self, question: session.Question) -> protocol.Advice:
        features: Any = np.frombuffer(question.observation, self._record)
        rows = self._inputs.rows(features)
        self._logits.append(self._network.logits(rows)[0])
        draw = self._random() if self._random else None
        mask = rows[0, :, -1] if self._inputs.candidates else np.ones_like(self._logits[-1])
        return self._network.problem.advice(interface.pick(self._logits[-1], mask, draw))

    def sampling_lists(self) -> traces.Trace:
        return {self._network.problem.logits_name: np.array(self._logits)}


class NetworkAdvisor(interface.PolicyAdvisor):
    """Runs a network on one observation at a time, and keeps each one's score."""

    def __init__(self, network: Network, seed: int | None, given: Mapping[str, bool]) -> None:
        self.network, self._given = network, given  # The inputs that are not features.
        self._random = None if seed is None else random.Random(seed).random
        self.scores: list[float] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        network = self.network
        interface.check_features(network.features, header.features, network.problem.asker)
        self._read = header.reader(*(spec.name for spec in network.features))
        self._factors = network.inputs.factors
        self._columns: Any = None
        if {spec.dtype for spec in header.features} == {"i8"} and not network.problem.magnified:
            starts = (header.spans[spec.name].start // 8 for spec in network.features)
            self._columns = np.concatenate(
                [np.arange(s.size) + next(starts) for s in network.features]
            )
            if (np.diff(self._columns) == 1).all():
                self._columns = slice(self._columns[0], self._columns[-1] + 1)
        self._leanings, self._choose = network.leanings, network.problem.choose
        self._default = any(self._leanings) and header.spans[network.problem.default_feature]
        self._kernels = [] if network.graph else _folded(network)
        self._row = np.ones(len(network.mean) + 1, "f4")
        width = sum(spec.size for spec in network.features)
        self._current, self._history = self._row[:width], self._row[width : 2 * width]
        self._row[-1 - len(self._given) : -1] = list(self._given.values())
        self._sum = np.zeros(width)
        # A live range has so few features that most of a module's have been seen before.
        repeats = network.problem.is_per_function and not network.uses_history
        self._score = functools.cache(self._compute) if repeats else self._compute

    def advise(self, question: session.Question) -> protocol.Advice:
        score = self._score(question.observation)
        self.scores.append(score)
        return self._choose(score, self._random() if self._random else None)

    def _compute(self, observation: bytes) -> float:
        if self._columns is not None:
            self._current[:] = np.frombuffer(observation, np.int64)[self._columns]
        else:
            largest = network_inputs.LARGEST  # As in `squash`, which is slow on so few numbers.
            self._current[:] = [
                max(min(largest, value * factor), -largest)
                for values, factor in zip(self._read(observation), self._factors, strict=True)
                for value in values
            ]
        np.arcsinh(self._current, self._current)
        if self.network.uses_history:
            self._sum += self._current
            np.divide(self._sum, len(self.scores) + 1, out=self._history)
        if self._kernels:
            score = float(forward(self._row, self._kernels, np.maximum, np.ndarray.dot))
        else:
            score = float(self.network.outputs(self._row[:-1]) @ self.network.problem.score_weights)
        if self._default:
            score += self._leanings[any(observation[self._default])]
        return score

    def sampling_lists(self) -> traces.Trace:
        lists = traces.logits(self.scores, self.network.problem)
        return lists | {name: np.full(len(self.scores), v) for name, v in self._given.items()}


def _folded(network: Network) -> list[np.ndarray]:
    """Kernels that hold the normalisation, the biases and the score's weights.

    Each layer's input ends in a constant 1, so that a layer is one product. They are in single
    precision, because the compiler has emptied the processor's caches before each question.
    """
    kernels = [np.vstack(layer).astype(np.float64) for layer in network.layers]
    kernels[0][:-1] /= network.scale[:, None]
    kernels[0][-1] -= network.mean @ kernels[0][:-1]
    hidden = [np.hstack([kernel, np.eye(len(kernel))[:, -1:]]) for kernel in kernels[:-1]]
    return [k.astype("f4") for k in (*hidden, kernels[-1] @ network.problem.score_weights)]
