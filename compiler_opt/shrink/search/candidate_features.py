"""Describes what could be tried in a unit, as the numbers that the ranking has learned from."""

from __future__ import annotations

import collections
import re
import statistics
from collections.abc import Set

from compiler_opt.compiling import compiled
from compiler_opt.compiling.setting import Scope, Settings
from compiler_opt.llvm.objects.parts import LOCAL, STRONG, WEAK, Piece
from compiler_opt.shrink.search import flips, ranking
from compiler_opt.shrink.search.unit_climb import UnitClimb

Description = dict[str, float]
_NO_PIECE = Piece(0, "", ())
_NAMES = {
    "is C++": re.compile("_Z"),
    "is of the standard library": re.compile("_ZN?K?(S[tasiod]|9__gnu_cxx)"),
    "is a constructor": re.compile("_Z.*C[12][EIB]"),
    "is a destructor": re.compile("_Z.*D[012](Ev|B)"),
}


class CandidateFeatures:
    """For some code, and the settings that gave it. Sizes are for one binary, however many."""

    def __init__(self, climb: UnitClimb, settings: Settings, code: compiled.CompiledModule) -> None:
        self._climb, self._job, self._settings, self._code = climb, climb.job, settings, code
        job, self._traits = climb.job, {"in a link": 0, **climb.job.traits}
        self.breakdown = breakdown = job.size_model.weigh(code.pieces)
        self._frames = climb.measurement.frames  # Of a real compile, since an estimate has none.
        self.binaries = len(job.size_model.binaries or [None])
        self._live = {name: piece for name, piece in code.pieces.items() if breakdown.live[name]}
        self._uses = collections.Counter(t for p in self._live.values() for t in p.references)
        self._recursive: Set[str] = job.guards.recursive if job.guards else frozenset()

    def describe(self, flip: flips.Flip) -> Description:
        own = self._of_flip(flip) if flip.sites else self._of_option(flip.setting.name)
        return own | self._traits

    def gains(self, kind: str, candidates: list[flips.Flip]) -> list[float]:
        """What the ranking of a kind expects of each."""
        if not candidates or not self._climb.tuning.ranked:
            return [1.0] * len(candidates)
        guesses = ranking.expected_gains(kind, list(map(self.describe, candidates)))
        return [self.binaries * gain for gain in guesses]

    def best_first(self, kind: str, candidates: list[flips.Flip]) -> list[flips.Flip]:
        """Each with its expected gain set."""
        for flip, gain in zip(candidates, self.gains(kind, candidates), strict=True):
            flip.expected_gain = gain
        return sorted(candidates, key=lambda flip: -flip.expected_gain)

    def _of_option(self, option: str) -> Description:
        functions = [self._live[name] for name in self._live.keys() & self._frames]
        sizes = [piece.symbol_size or piece.size for piece in functions] or [1]
        return {
            option: 1,
            "has C++": any(name.startswith("_Z") for name in self._live),
            "bytes": sum(sizes),
            "functions": len(sizes),
            "largest function": max(sizes),
            "function of the typical byte": sum(size * size for size in sizes) / (sum(sizes) or 1),
        }

    def _of_flip(self, flip: flips.Flip) -> Description:
        calls = [call for _, call in flip.sites]
        callee, costs = calls[0].callee, [call.cost for call in calls]
        hosts = sorted(flip.footprint - {callee}) or [callee]
        host_sizes = [self._code.pieces.get(host, _NO_PIECE).size for host in hosts]
        preferences = self._climb.state.preferences or {}
        return {
            "inlines": flip.answer,
            "is for every call": flip.is_for_callee,
            "undoes a rule": flip.setting in self._settings,
            "before the link": flip.setting.scope is Scope.BEFORE_LINK,
            "has a policy's score": callee in preferences,
            "policy's score": preferences.get(callee, 0.0),
            "calls": len(calls),
            "copies": flip.copies,
            "least cost": min(costs),
            "greatest cost": max(costs),
            "cost of all copies": flip.copies * statistics.fmean(costs),
            "hosts": len(hosts),
            "smallest host": min(host_sizes),
            "largest host": max(host_sizes),
            "hosts that are folded": sum(self._twins(host) > 0 for host in hosts),
            "hosts that are recursive": len(self._recursive & flip.footprint),
            **self._of_callee(callee, flip.copies),
        }

    def _of_callee(self, name: str, copies: int) -> Description:
        piece, own_calls = self._code.pieces.get(name, _NO_PIECE), self._code.calls.get(name, ())
        return {
            **{linkage: piece.linkage == linkage for linkage in (LOCAL, WEAK, STRONG)},
            "is this module's copy": name in self._live,
            "is pinned": name in self.breakdown.pinned,
            "other modules that call it": self._job.size_model.other_users.get(name, 0),
            "other uses": self._uses[name] - copies,
            "twins": self._twins(name),
            "bytes": piece.symbol_size,
            "bytes of all copies": copies * piece.symbol_size,
            "overhead": piece.size + piece.link_overhead - piece.symbol_size,
            "account": self.breakdown.accounts[name] / self.binaries,
            "references": len(piece.references),
            "frame": self._frames.get(name, 0),
            "own calls inlined": sum(call.inlined for call in own_calls),
            "own calls refused": sum(not call.inlined for call in own_calls),
            **{label: bool(pattern.match(name)) for label, pattern in _NAMES.items()},
        }

    def _twins(self, name: str) -> int:
        """How many other functions the linker folds into one with this."""
        accounts = self.breakdown.folds.get(name, ())
        return max((self.breakdown.members[account] for account in accounts), default=1) - 1
