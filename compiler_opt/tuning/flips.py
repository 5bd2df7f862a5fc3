"""Flips: rules that overrule the heuristic or a policy, and the compile that applies them."""

from __future__ import annotations

import dataclasses
import math
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler_opt.llvm import channel, objects, protocol, remarks
from compiler_opt.llvm.objects.parts import STRONG, Piece
from compiler_opt.rl import inlining_runner, network
from compiler_opt.tuning import plan

# A rule's key is "CALLEE" for every call to a function, or "CALLEE CALLER" for those in one
# caller. Where names are not known in time (see llvm/remarks.py), hashes of the features of each
# side stand in for them.
Rules = Mapping[str, int]
# Features that a flip elsewhere in the module changes, and those that describe the caller.
_UNSTABLE = ("node_count", "edge_count", "callee_users", "caller_users")
_OF_CALLER = ("caller", "callsite_height")
_SHARED_BYTES = ".shared"


class Call(NamedTuple):
    """One decision."""

    callee: str
    inlined: int
    callee_key: str
    call_key: str
    heuristic: int
    cost: int  # LLVM's estimate of the growth, at about 5 an instruction.
    preference: float  # The ranking policy's logit for inlining.


@dataclasses.dataclass
class Build:
    """What one compile of a module gave."""

    calls: dict[str, list[Call]]  # By caller.
    pieces: dict[str, Piece]
    answers: plan.Answers | None = None

    @property
    def object_size(self) -> int:
        return sum(piece.size for piece in self.pieces.values())


class Observed(NamedTuple):
    build: Build
    episode: channel.Episode
    order: list[tuple[str, Call]]  # (caller, call) of each decision.


class _Overruler(channel.Advisor):
    def __init__(self, rules: Rules, base: channel.Advisor, ranker: channel.Advisor | None) -> None:
        self._rules, self._base, self._ranker = rules, base, ranker
        self.keys: list[tuple[str, str]] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._stderr = stderr
        for advisor in filter(None, (self._base, self._ranker)):
            advisor.start(header, stderr)
        self._callee_mask = self._caller_mask = 0
        for name, span in header.spans.items():
            bits = (1 << 8 * span.stop) - (1 << 8 * span.start)
            if name not in _UNSTABLE:
                if any(word in name for word in _OF_CALLER):
                    self._caller_mask |= bits
                else:
                    self._callee_mask |= bits

    def advise(self, observation: bytes) -> int | bytes:
        names = remarks.take_refusal(self._stderr) if self._stderr else None
        if names is None:
            bits, size = int.from_bytes(observation, "little"), len(observation)
            caller, callee = (
                f"#{zlib.crc32((bits & mask).to_bytes(size, 'little')):x}"
                for mask in (self._caller_mask, self._callee_mask)
            )
        else:
            caller, callee = names
        key = f"{callee} {caller}"
        self.keys.append((callee, key))
        if self._ranker is not None:
            self._ranker.advise(observation)
        return self._rules.get(key, self._rules.get(callee, self._base.advise(observation)))


def read_pieces(object_path: str) -> dict[str, Piece]:
    """An object's pieces, whose sizes add up to the object's."""
    pieces = objects.pieces(object_path)
    rest = objects.text_size(object_path) - sum(piece.size for piece in pieces.values())
    return {**pieces, _SHARED_BYTES: Piece(rest, "local", ())}


def compile_plainly(runner: inlining_runner.InliningRunner, file_paths: Sequence[str]) -> Build:
    with runner.compile(file_paths, None) as compilation:
        return Build({}, read_pieces(compilation.object_path))


def compile_with(
    runner: inlining_runner.InliningRunner,
    file_paths: Sequence[str],
    rules: Rules,
    policy_path: str,
    follow_policy: bool,
    seconds: float | None = None,
) -> Observed:
    """Compiles under the rules, and otherwise under the policy or the heuristic."""
    advisor = runner.advisor(file_paths, policy_path) if policy_path else None
    ranks = advisor if isinstance(advisor, network.NetworkAdvisor) else None
    if advisor is not None and follow_policy:
        overruler = _Overruler(rules, advisor, None)
    else:
        overruler = _Overruler(rules, channel.Heuristic(), ranks)
    with runner.compile(file_paths, overruler, with_names=True, seconds=seconds) as compilation:
        pieces = read_pieces(compilation.object_path)
    episode = compilation.episode
    heuristic, cost = (
        episode.header.spans.get(name, slice(0))
        for name in (channel.HEURISTIC_FEATURE, "cost_estimate")
    )
    build, order = Build({}, pieces, plan.Answers.of(episode)), []
    for index, (caller, callee) in enumerate(compilation.names):
        observation = episode.observations[index]
        call = Call(
            callee,
            int(episode.decisions[index]),
            *overruler.keys[index],
            any(observation[heuristic]),
            int.from_bytes(observation[cost], sys.byteorder, signed=True),
            ranks.preferences[index] if ranks else 0.0,
        )
        build.calls.setdefault(caller, []).append(call)
        order.append((caller, call))
    return Observed(build, episode, order)


@dataclasses.dataclass
class Flip:
    """A rule that could be tried."""

    key: str
    answer: int
    sites: list[tuple[str, Call]]
    footprint: set[str]  # The functions whose size it can change.
    copies: int  # How many copies of the call reach the binary.
    promise: float = 0.0

    @property
    def is_for_callee(self) -> bool:
        return self.key == self.sites[0][1].callee_key

    @property
    def depends_on(self) -> set[str]:
        """Functions that no other flip may change, though others may depend on them too."""
        return {name for caller, call in self.sites for name in (caller, call.callee)}

    def apply(self, rules: dict[str, int]) -> None:
        for _, call in self.sites:
            rules.pop(call.call_key, None)
        rules[self.key] = self.answer

    def situation(self, pieces: Mapping[str, Piece]) -> str:
        """Names this flip among its present neighbours. If they change, it is worth another try."""
        sizes = sorted((name, pieces[name].size) for name in self.footprint if name in pieces)
        return f"{zlib.crc32(repr(sizes).encode(errors='replace')):x}"


def possible(build: Build, live: Mapping[str, int]) -> list[Flip]:
    """Every flip that can change live code: for each callee, and for each of its callers."""
    hosts_of = hosts(build)
    groups: dict[tuple[str, int], list[tuple[str, Call]]] = {}
    for caller, calls in build.calls.items():
        for call in calls:
            for key in (call.callee_key, call.call_key):
                groups.setdefault((key, 1 - call.inlined), []).append((caller, call))
    result = []
    for (key, answer), sites in groups.items():
        call = sites[0][1]
        if key == call.call_key and len(sites) == len(groups[call.callee_key, answer]):
            continue
        footprint = {host for caller, _ in sites for host in hosts_of.get(caller, ())}
        copies = _copies(build, sites, hosts_of, live, answer)
        if any(live.get(host) for host in footprint):
            # A function that the linker must keep has the same size wherever it is inlined.
            footprint |= {
                call.callee
                for _, call in sites
                if call.callee not in build.pieces or build.pieces[call.callee].linkage != STRONG
            }
            result.append(Flip(key, answer, sites, footprint, copies))
    return result


def independent(candidates: Iterable[Flip], limit: float = math.inf) -> list[Flip]:
    """Takes flips in turn, leaving out each that could change what an earlier one measures."""
    chosen: list[Flip] = []
    taken: set[str] = set()
    relied_on: set[str] = set()
    for flip in candidates:
        if taken.isdisjoint(flip.footprint) and relied_on.isdisjoint(flip.footprint):
            if len(chosen) < limit and taken.isdisjoint(flip.depends_on):
                chosen.append(flip)
                taken |= flip.footprint
                relied_on |= flip.depends_on
    return chosen


def _copies(
    build: Build,
    sites: list[tuple[str, Call]],
    hosts: Mapping[str, set[str]],
    live: Mapping[str, int],
    answer: int,
) -> int:
    if not answer:
        return sum(bool(live.get(host)) for caller, _ in sites for host in hosts.get(caller, ()))
    # A refused call is asked again in each function that it is copied to, and once more in each
    # if anything else was inlined there. The object's references are the better count.
    callees = {call.callee for _, call in sites}
    found = {host for caller, _ in sites for host in hosts.get(caller, ()) if live.get(host)}
    return max(1, sum(t in callees for host in found for t in build.pieces[host].references))


def hosts(build: Build) -> dict[str, set[str]]:
    """For each caller, the functions in the object that hold a copy of its body."""
    result: dict[str, set[str]] = {}
    for host in build.calls.keys() & build.pieces.keys():
        pending, seen = [host], {host}
        while pending:
            function = pending.pop()
            result.setdefault(function, set()).add(host)
            for call in build.calls[function]:
                if call.inlined and call.callee in build.calls and call.callee not in seen:
                    seen.add(call.callee)
                    pending.append(call.callee)
    return result
