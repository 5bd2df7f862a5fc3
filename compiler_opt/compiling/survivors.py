"""Finds where a policy bet that a callee would go, and lost.

Most of what a policy saves comes from inlining every call to a function, so that the function goes.
No feature says whether it can: that depends on its linkage and on calls not yet decided. A compile
shows it, and the next can leave those calls alone.
"""

from __future__ import annotations

from compiler_opt.compiling import compiled
from compiler_opt.policies import interface


def calls(policy: interface.Policy, code: compiled.CompiledModule) -> list[compiled.Call]:
    """The dear calls that were inlined against the heuristic, though the callee is still there."""
    if (limit := policy.max_survivor_cost) is None:
        return []
    return [
        call
        for decided in code.calls.values()
        for call in decided
        if call.inlined and not call.heuristic and call.cost > limit and call.callee in code.pieces
    ]
