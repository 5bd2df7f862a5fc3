"""Priority: the order in which live ranges get their registers, the highest first.

Action k stands for the priority 2**k. A network's score is the centre of a bell curve over the
actions, and its best advice is that centre itself, so it can order ranges finely.
"""

from __future__ import annotations

import bisect
import itertools
import math

from compiler_opt.llvm import protocol, session
from compiler_opt.problems import eviction, problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HIGHEST = 31  # LLVM truncates a priority to an unsigned int.
_MIDDLE, _ACTIONS_PER_SCORE, _DEVIATION = 16, 4, 0.6
# The bell's logarithm, less a term that all actions share, is linear in the score.
_OFFSETS = [action - _MIDDLE for action in range(_HIGHEST + 1)]
_SLOPES = [offset * _ACTIONS_PER_SCORE / _DEVIATION**2 for offset in _OFFSETS]
_INTERCEPTS = [-((offset / _DEVIATION) ** 2) / 2 for offset in _OFFSETS]
_SPLIT_STAGE = 2


class Priority(problem.Problem):
    name = "priority"
    decision = "priority"
    logits_name = "priority_logits"
    probe_module = eviction.CROWDED_MODULE
    is_per_function = True
    magnified = {"weight": 1e5}
    score_weights = (1.0,)

    def options(self, base: str, is_learned: bool) -> list[str]:
        return [
            "-regalloc-enable-priority-advisor=release",
            f"-regalloc-priority-interactive-channel-base={base}",
        ]

    def default_advisor(self) -> session.Advisor:
        return _LargestFirst()

    def advice(self, action: float) -> float:
        return 2.0**action

    def actions(self, decisions: Any) -> Any:
        import numpy as np

        return np.log2(np.nan_to_num(decisions).clip(1, 2.0**_HIGHEST)).round()

    def logits(self, outputs: Any) -> Any:
        return outputs * _SLOPES + _INTERCEPTS

    def choose(self, score: float, draw: float | None) -> float:
        if draw is None:
            return 2.0 ** min(max(_MIDDLE + _ACTIONS_PER_SCORE * score, 0), _HIGHEST)
        logits = [score * a + b for a, b in zip(_SLOPES, _INTERCEPTS, strict=True)]
        top = max(logits)
        sums = list(itertools.accumulate(math.exp(logit - top) for logit in logits))
        return self.advice(bisect.bisect(sums, draw * sums[-1], hi=_HIGHEST))

    def exported(self, outputs: Any, tf: Any) -> Any:
        centre = tf.clip_by_value(_MIDDLE + _ACTIONS_PER_SCORE * outputs[:, 0], 0, _HIGHEST)
        return tf.exp(centre * math.log(2))


PROBLEM = Priority()


class _LargestFirst(session.Advisor):
    """The outline of LLVM's rule, whose hints and register classes no feature shows."""

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._read = header.reader("li_size", "stage")

    def advise(self, question: session.Question) -> float:
        (size,), (stage,) = self._read(question.observation)
        # A range that waits to be split goes after the others.
        return float(size if stage == _SPLIT_STAGE else min(size << 12, 1 << _HIGHEST))
