"""Finds where a policy bet that a callee would go, and lost.

Most of what a policy saves comes from inlining every call to a function, so that the function goes.
No feature says whether it can: that depends on its linkage and on calls not yet decided. A compile
shows it, and the next can leave those calls alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

from compiler_opt.compiling import compiled
from compiler_opt.policies import interface, network

_BOLDNESS = 2.0  # In logits. With more, the calls that lose hide those that win.
_LEAST_SHARE_BYTES = 8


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


def bolder(policy: network.Network) -> network.Network:
    """A policy that inlines more, for use where `losers` can take back what did not pay."""
    margin, refusal_margin = policy.margin - _BOLDNESS, policy.refusal_margin + 2 * _BOLDNESS
    return dataclasses.replace(policy, margin=margin, refusal_margin=refusal_margin)


def losers(
    plain: compiled.CompiledModule,
    code: compiled.CompiledModule,
    inlined: Iterable[tuple[str, compiled.Call]],
) -> set[str]:
    """The callees whose inlining cost bytes. `inlined` has each (caller, call) that `plain` left.

    A function's growth is shared among its new callees by their sizes. That needs a whole program,
    in which a function that goes is really gone.
    """

    def size(module: compiled.CompiledModule, name: str) -> int:
        return module.pieces[name].size if name in module.pieces else 0

    hosts = compiled.hosts(code)
    shares = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for caller, call in inlined:
        for host in hosts.get(caller, ()):
            shares[host][call.callee] += max(size(plain, call.callee), _LEAST_SHARE_BYTES)
    costs = collections.defaultdict[str, float](float)
    for host, callees in shares.items():
        growth = (size(code, host) - size(plain, host)) / callees.total()
        for callee, share in callees.items():
            costs[callee] += growth * share
    return {
        callee
        for callee, cost in costs.items()
        if cost > (0 if callee in code.pieces else size(plain, callee))
    }
