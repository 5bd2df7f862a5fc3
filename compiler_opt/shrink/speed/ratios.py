"""A ratio of two costs, with an interval that assumes nothing of how the noise is spread."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from compiler_opt.base.results import Ratio

LEAST_PAIRS = 6  # With fewer, not even the whole range is such an interval.
_TAIL = 0.025


def of_pairs(pairs: Sequence[tuple[float, float]]) -> Ratio:
    """The median of each second cost over its first, with the sign test's 95% interval."""
    ratios, count = sorted(new / old for old, new in pairs), len(pairs)
    cut, chance = 0, 1 + count
    while chance <= _TAIL * 2**count:
        cut += 1
        chance += math.comb(count, cut + 1)
    return Ratio(statistics.median(ratios), ratios[cut], ratios[-1 - cut])


def of_steady(old: Sequence[float], new: Sequence[float]) -> Ratio:
    """For costs that hardly differ from run to run. The interval covers every run."""
    middle = statistics.median(new) / statistics.median(old)
    return Ratio(middle, min(new) / max(old), max(new) / min(old))
