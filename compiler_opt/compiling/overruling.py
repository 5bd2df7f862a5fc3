"""Compiles over the channel, with rules in place of some of a policy's decisions."""

from __future__ import annotations

import collections
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from compiler_opt.compiling import compiled, rules
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.compiling.setting import Setting, Settings
from compiler_opt.llvm import protocol, remarks, session
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.policies import network
from compiler_opt.problems import inlining

HEURISTIC = 0  # A rule that leaves its calls to the heuristic.
# Features that a flip elsewhere in the module changes, and those that describe the caller.
_UNSTABLE = ("node_count", "edge_count", "callee_users", "caller_users")
_OF_CALLER = ("caller", "callsite_height")


class Observed(NamedTuple):
    """A compile over the channel, and the (caller, call) of each of its decisions in turn."""

    code: compiled.CompiledModule
    episode: session.Episode
    order: list[tuple[str, compiled.Call]]


class Overruler(session.Advisor):
    """Answers by the rules, and otherwise as `base` does.

    A question names no function, and the records that do are written later. So a call is known by
    a hash of its features, and `names` learns from each compile which callee a hash stands for.
    """

    def __init__(self, base: session.Advisor, settings: Settings, names: dict[int, str]) -> None:
        self._base, self._names = base, names
        self._rules = {key.name: rule for key, rule in settings.items()}
        self._heuristic = inlining.INLINING.default_advisor()
        self._hashes: list[tuple[int, int]] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._base.start(header, stderr)
        self._heuristic.start(header, stderr)
        self._masks = [0, 0]  # For the callee's side and the caller's.
        for name, span in header.spans.items():
            if name not in _UNSTABLE:
                bits = (1 << 8 * span.stop) - (1 << 8 * span.start)
                self._masks[any(word in name for word in _OF_CALLER)] |= bits

    def advise(self, question: session.Question) -> int:
        bits, size = int.from_bytes(question.observation, "little"), len(question.observation)
        callee, caller = (zlib.crc32((bits & m).to_bytes(size, "little")) for m in self._masks)
        self._hashes.append((callee, caller))
        advice, key = self._base.advise(question), self._names.get(callee, "")
        rule = self._rules.get(f"{key} {caller:x}", self._rules.get(key))
        if rule == HEURISTIC:
            return self._heuristic.advise(question)
        return advice if rule is None else int(rule > 0)

    def observed(
        self, episode: session.Episode, pieces: dict[str, Piece], records: bytes
    ) -> Observed:
        """Describes the compile that this answered."""
        heuristic, cost = (
            episode.header.spans.get(name, slice(0))
            for name in (inlining.INLINING.default_feature, "cost_estimate")
        )
        scores = self._base.scores if isinstance(self._base, network.NetworkAdvisor) else None
        code, order = compiled.CompiledModule({}, pieces, remarks.frames(records)), []
        names = remarks.name_decisions(records, episode) if episode.decisions else []
        for index, (caller, callee) in enumerate(names):
            observation, hashes = episode.observations[index], self._hashes[index]
            call = compiled.Call(
                callee,
                int(episode.decisions[index]),
                int(any(observation[heuristic])),
                int.from_bytes(observation[cost], sys.byteorder, signed=True),
                alias=self._names.setdefault(hashes[0], callee),
                site=f"{hashes[1]:x}",
                preference=scores[index] if scores else 0.0,
            )
            code.calls.setdefault(caller, []).append(call)
            order.append((caller, call))
        return Observed(code, episode, order)


class ChannelUnit:
    """A module under an advisor, whose decisions a flip can overrule one caller at a time."""

    def __init__(
        self, compile: Callable[..., Any], new_advisor: Callable[[], session.Advisor]
    ) -> None:
        """`compile` compiles the module, as `PolicyModule.compile` does."""
        self._compile, self._new_advisor, self._names = compile, new_advisor, dict[int, str]()
        self.last: Observed

    def measure(self, settings: Settings, seconds: float | None = None) -> compiled.CompiledModule:
        overruler = Overruler(self._new_advisor(), settings, self._names)
        with self._compile(overruler, remarks.PASSES, seconds) as done:
            self.last = overruler.observed(done.episode, done.pieces(), done.records())
        return self.last.code


def as_rules(code: compiled.CompiledModule) -> dict[Setting, int]:
    """The rules by name that come closest to a compile's decisions."""
    by_callee = collections.defaultdict(list)
    for calls in code.calls.values():
        for call in calls:
            by_callee[call.callee].append(call)
    settings = dict[Setting, int]()
    for callee, calls in by_callee.items():
        inlined, usual = sum(c.inlined for c in calls), sum(c.heuristic for c in calls)
        if rules.can_name(callee):
            if inlined > usual and 2 * inlined >= len(calls):
                settings[InliningRule(callee)] = rules.ALWAYS
            elif usual and not inlined:
                settings[InliningRule(callee)] = rules.NEVER
    return settings
