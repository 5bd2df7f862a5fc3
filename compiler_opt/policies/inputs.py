"""How a compiler's features become a network's inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol
from compiler_opt.problems import inlining
from compiler_opt.problems import problem as problems

LARGEST = 1e10


def squash(raw: np.ndarray) -> np.ndarray:
    """Tames features that span orders of magnitude, keeping their sign.

    LLVM's NaNs come from dividing an infinity by itself, so they too count as the largest value.
    """
    return np.arcsinh(np.maximum(np.fmin(raw, LARGEST, dtype=np.float64), -LARGEST))


def running_mean(rows: np.ndarray) -> np.ndarray:
    """The `history` input of each step of one compile: the mean of the steps up to it."""
    return np.cumsum(rows, axis=0) / np.arange(1, len(rows) + 1)[:, None]


class Inputs(NamedTuple):
    """A network's row: squashed features, their history, 1 for a C source, and 1 in a link.

    With a mask there is a row for each candidate instead: its squashed features, those less the
    last candidate's, 1 if it is the last, and 1 if it is legal.
    """

    features: tuple[protocol.TensorSpec, ...]
    uses_history: bool = False
    uses_language: bool = False
    uses_link: bool = False
    problem: problems.Problem = inlining.INLINING

    @property
    def candidates(self) -> int:
        """0 if the problem has no mask."""
        if not self.problem.mask_feature:
            return 0
        return {spec.name: spec.size for spec in self.features}[self.problem.mask_feature]

    @property
    def actions(self) -> int:
        """How many a decision has, and so how many logits."""
        return self.candidates or self.problem.logits(np.zeros((1, self.problem.outputs))).shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one decision's inputs."""
        if self.candidates:
            return self.candidates, 2 * len(self.features) + 2
        features = sum(spec.size for spec in self.features)
        return (features * (1 + self.uses_history) + self.uses_language + self.uses_link,)

    @property
    def factors(self) -> list[float]:
        """By which each feature is magnified."""
        return [self.problem.magnified.get(spec.name, 1.0) for spec in self.features]

    def columns(self, name: str) -> list[int]:
        """Where a feature is in a row."""
        index = [spec.name for spec in self.features].index(name)
        if self.candidates:
            return [index, index + len(self.features)]
        start = sum(spec.size for spec in self.features[:index])
        return list(range(start, start + self.features[index].size))

    def rows(self, trace: traces.Trace, history: np.ndarray | None = None) -> np.ndarray:
        """For each step of a trace. One whose steps are not consecutive brings its `history`."""
        raw = [trace[spec.name] for spec in self.features]
        if self.candidates:
            return self._candidate_rows(raw, trace[self.problem.mask_feature])
        factors = np.repeat(self.factors, [spec.size for spec in self.features])
        columns = [squash(np.hstack(raw) * factors)]
        if self.uses_history:
            columns.append(running_mean(columns[0]) if history is None else history)
        for name, is_used in ((traces.IS_C, self.uses_language), (traces.IS_LINK, self.uses_link)):
            if is_used:
                columns.append(trace.get(name, np.zeros((len(columns[0]), 1))))
        return np.hstack(columns)

    def _candidate_rows(self, raw: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
        rows, count = np.zeros((len(mask), *self.shape)), len(raw)
        for index, values in enumerate(raw):
            rows[..., index] = values
        rows[..., :count] = own = squash(rows[..., :count] * self.factors)
        rows[..., count:-2] = own - own[:, -1:]
        rows[:, -1, -2], rows[..., -1] = 1, mask != 0
        return rows
