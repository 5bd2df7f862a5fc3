"""Flips: changes to the decisions for one callee, and which of them can share a compile."""

from __future__ import annotations

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, rules
from compiler_opt.compiling.setting import ON, Setting, Settings
from compiler_opt.llvm import llvm_options
from compiler_opt.llvm.objects.parts import Piece

_THRESHOLDS = 3  # For one callee, at the widest gaps between its calls' costs.
_Sites = list[tuple[str, compiled.Call]]  # (caller, call)


@dataclasses.dataclass
class Flip:
    """A value for a setting that could be tried. One with no sites is judged by a whole compile."""

    setting: Setting
    value: int = ON
    sites: _Sites = dataclasses.field(default_factory=list)  # The decisions that it would change.
    footprint: set[str] = dataclasses.field(default_factory=set)  # The functions it can change.
    copies: int = 0  # How many copies of the call reach the binary.
    expected_gain: float = 0.0

    def __str__(self) -> str:
        return f"{self.value} {self.setting}"

    @property
    def answer(self) -> int:
        return int(self.value != rules.NEVER)

    @property
    def is_for_callee(self) -> bool:
        """Whether it covers every call to its callee."""
        return self.setting == self.sites[0][1].callee_rule and abs(self.value) == rules.ALWAYS

    @property
    def depends_on(self) -> set[str]:
        """Functions that no other flip may change, though others may depend on them too."""
        return {name for caller, call in self.sites for name in (caller, call.callee)}

    def apply(self, settings: dict[Setting, int]) -> None:
        """Sets its value, or hands the callee back to the heuristic if it had the opposite one."""
        if settings.get(self.setting) == -self.value:
            del settings[self.setting]
            return
        if option := self.setting.llvm_option:
            for key in [k for k in settings if llvm_options.are_rivals(k.llvm_option, option)]:
                if key.scope is self.setting.scope:
                    del settings[key]
        settings[self.setting] = self.value

    def neighbourhood(self, pieces: Mapping[str, Piece]) -> str:
        """Names this flip among its present neighbours. If they change, it is worth another try."""
        sizes = sorted((name, pieces[name].size) for name in self.footprint if name in pieces)
        return f"{zlib.crc32(repr(sizes).encode(errors='replace')):x}"


def applied(chosen: Iterable[Flip], settings: Settings) -> dict[Setting, int]:
    """Some settings with flips on top."""
    changed = dict(settings)
    for flip in chosen:
        flip.apply(changed)
    return changed


def possible(code: compiled.CompiledModule, breakdown: link_model.SizeBreakdown) -> list[Flip]:
    """Every flip that can change live code."""
    hosts, live, result = compiled.hosts(code), breakdown.live, []
    for key, rule, sites in _groups(code):
        footprint = {host for caller, _ in sites for host in hosts.get(caller, ())}
        if any(live.get(host) for host in footprint):
            copies = _copies(code, sites, {host for host in footprint if live.get(host)}, hosts)
            # A function that the linker must keep has the same size wherever it is inlined.
            footprint |= {call.callee for _, call in sites} - breakdown.pinned
            result.append(Flip(key, rule, sites, footprint, copies))
    return result


def _groups(code: compiled.CompiledModule) -> Iterator[tuple[Setting, int, _Sites]]:
    """For each callee, its calls together, and those parts of them that a rule can pick out."""
    groups: dict[tuple[Setting, int], _Sites] = {}
    for caller, calls in code.calls.items():
        for call in calls:
            for key in dict.fromkeys((call.callee_rule, call.site_rule)):
                groups.setdefault((key, call.inlined), []).append((caller, call))
    for (key, inlined), sites in groups.items():
        call, rule = sites[0][1], rules.NEVER if inlined else rules.ALWAYS
        if key != call.callee_rule:
            if len(sites) < len(groups[call.callee_rule, inlined]):
                yield key, rule, sites
        elif rules.can_name(call.callee):
            yield key, rule, sites
            # Constant arguments make some calls cheaper, and a threshold takes only those.
            costs = sorted({call.cost for _, call in sites})
            gaps = sorted(
                itertools.pairwise(costs), key=lambda p: (abs(p[0]) + 20) / (p[1] + 20 or 1)
            )
            for low, _ in gaps[:_THRESHOLDS] if not inlined and key == call.site_rule else ():
                if 0 <= low < rules.ALWAYS // 10:
                    yield key, low + 1, [site for site in sites if site[1].cost <= low]


def independent(candidates: Iterable[Flip], limit: float = math.inf) -> list[Flip]:
    """Takes flips in turn, leaving out each that could change what an earlier one measures."""
    chosen: dict[Setting, Flip] = {}
    taken: set[str] = set()
    relied_on: set[str] = set()
    for flip in candidates:
        if taken.isdisjoint(flip.footprint) and relied_on.isdisjoint(flip.footprint):
            if (
                len(chosen) < limit
                and taken.isdisjoint(flip.depends_on)
                and flip.setting not in chosen
            ):
                chosen[flip.setting] = flip
                taken |= flip.footprint
                relied_on |= flip.depends_on
    return list(chosen.values())


def _copies(
    code: compiled.CompiledModule, sites: _Sites, live: set[str], hosts: Mapping[str, set[str]]
) -> int:
    if sites[0][1].inlined:
        return sum(len(live & hosts.get(caller, set())) for caller, _ in sites)
    # A refused call is asked again in each function that it is copied to, and once more in each
    # if anything else was inlined there. The object's references are the better count.
    callees = {call.callee for _, call in sites}
    return max(1, sum(t in callees for host in live for t in code.pieces[host].references))
