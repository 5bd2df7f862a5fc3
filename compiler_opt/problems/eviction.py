"""Eviction: when no register is free for a live range, which one to clear for it.

Each candidate is a register, in the order of allocation. The last is the live range itself, which
is then split or spilled.
"""

from __future__ import annotations

import math

from compiler_opt.llvm import protocol, session
from compiler_opt.problems import problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIVE = range(40)
# More values are live at once than any target has registers.
CROWDED_MODULE = "\n".join(
    [
        "define void @crowded(ptr %p) {",
        *(f"%v{number} = load volatile i32, ptr %p" for number in _LIVE),
        *(f"store volatile i32 %v{number}, ptr %p" for number in _LIVE),
        "ret void }",
    ]
)
_FEATURES = ("mask", "is_free", "is_hint", "is_local", "nr_urgent", "nr_broken_hints")
_WEIGHT = "use_def_density"


class Eviction(problem.Problem):
    name = "eviction"
    decision = "index_to_evict"
    probe_module = CROWDED_MODULE
    is_per_function = True
    mask_feature = "mask"
    magnified = {_WEIGHT: 1e3, "liverange_size": 1e2}
    score_weights = (1.0,)

    def options(self, base: str, is_learned: bool) -> list[str]:
        return [
            "-regalloc-enable-advisor=release",
            f"-regalloc-evict-interactive-channel-base={base}",
        ]

    def default_advisor(self) -> session.Advisor:
        return _Rebuilt()

    def actions(self, decisions: Any) -> Any:
        return decisions


PROBLEM = Eviction()


class _Rebuilt(session.Advisor):
    """LLVM's rule, as far as the features show it: evict the cheapest of the lighter ranges."""

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._read = header.reader(*_FEATURES, _WEIGHT)

    def advise(self, question: session.Question) -> int:
        mask, free, hint, local, urgent, broken, shares = self._read(question.observation)
        # A weight comes as a share of the largest, so an infinite one is NaN.
        weights = [math.inf if math.isnan(share) else share for share in shares]
        own = len(mask) - 1
        best, lowest = own, (math.inf, math.inf, math.inf)
        for index in filter(mask.__getitem__, range(own)):
            is_lighter = free[index] or not mask[own] or weights[index] < weights[own]
            cost = urgent[index], broken[index], weights[index]
            if is_lighter and cost < lowest and not (local[index] and best != own):
                best, lowest = index, cost
                if hint[index]:
                    break
        return best
