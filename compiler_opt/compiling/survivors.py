"""Finds where a policy bet that a callee would go, and lost.

Most of what a policy saves comes from inlining every call to a function, so that the function goes.
No feature says whether it can: that depends on its linkage and on calls not yet decided. A compile
shows it, and the next can leave those calls alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable

from compiler_opt.compiling import compiled
from compiler_opt.policies import interface, network

_BOLDNESS = 2.0  # In logits. With more, the calls that lose hide those that win.
_LEAST_BYTES, _CALL_BYTES, _UNKNOWN_BYTES = 4, 8, 28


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
    """A policy that inlines more, for use where `gains` shows what did not pay."""
    margin, refusal_margin = policy.margin - _BOLDNESS, policy.refusal_margin + 2 * _BOLDNESS
    return dataclasses.replace(policy, margin=margin, refusal_margin=refusal_margin)


def gains(
    plain: compiled.CompiledModule,
    code: compiled.CompiledModule,
    inlined: Iterable[tuple[str, compiled.Call]],
    before: Callable[[str], float],
    after: Callable[[str], float],
) -> dict[str, float]:
    """About what inlining each callee saved. `inlined` has each (caller, call) that `plain` left.

    `before` and `after` give a function's bytes in each binary. A function's growth is shared among
    its new callees by their sizes. That needs a whole program, in which one that goes is gone.
    """
    hosts = compiled.hosts(code)
    copies = collections.defaultdict[str, dict[str, int]](dict)
    for caller, call in inlined:
        for host in hosts.get(caller, ()):
            copies[host][call.callee] = _weight(plain, host, call.callee)
    callees = (callee for weights in copies.values() for callee in weights)
    saved = {callee: before(callee) - after(callee) for callee in callees}
    saved = {callee: 0 if callee in code.pieces else gain for callee, gain in saved.items()}
    for host, weights in copies.items():
        growth = (after(host) - before(host)) / sum(weights.values())
        for callee, weight in weights.items():
            saved[callee] -= growth * weight
    return saved


def _weight(plain: compiled.CompiledModule, host: str, callee: str) -> int:
    calls = plain.pieces[host].references.count(callee) if host in plain.pieces else 0
    size = plain.pieces[callee].symbol_size if callee in plain.pieces else _UNKNOWN_BYTES
    return max(calls, 1) * max(size - _CALL_BYTES, _LEAST_BYTES)
