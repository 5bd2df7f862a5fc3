"""Which functions stay built for speed: those that are named, and the busiest of a profile."""

from __future__ import annotations

import collections
import concurrent.futures
import os
from collections.abc import Collection, Mapping, Sequence, Set

from compiler_opt import errors
from compiler_opt.builds import front_end, gcc_front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import ir, process
from compiler_opt.shrink.plan import index, scope
from compiler_opt.shrink.screen import kept_names

# In lines of unoptimised IR. A hot caller inlines a smaller function, however that is built.
_SMALL = 30


class HotList:
    """The functions that a build defines, and how busy each is.

    `named` are hot whatever the profile says. `counts` is from `profile.counts`.
    """

    def __init__(self, compiles: Sequence[Compile], patterns: Sequence[str]) -> None:
        self.counts: Mapping[str, float] = {}
        self.units: dict[str, list[str]] = collections.defaultdict(list)  # Those that define each.
        self.unreadable = set[str]()
        self._functions: dict[str, ir.Definition] = {}
        self._callers: dict[str, set[str]] = collections.defaultdict(set)
        self._undecorated = set[str]()  # These must not get an attribute for size.
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            for step, functions in zip(compiles, pool.map(_definitions, compiles), strict=True):
                self.unreadable |= {step.key} if functions is None else set()
                for name, function in (functions or {}).items():
                    self._add(step.key, name, function)
        self.named = set[str]()
        for pattern in patterns:
            if not (matches := {n for n in self._functions if kept_names.matches(n, [pattern])}):
                raise errors.Error(
                    f"--hot {pattern} matches no function of this build. Correct it, or take it "
                    "out of `hot` in the plan's plan.json."
                )
            self.named |= matches

    def _add(self, unit: str, name: str, function: ir.Definition) -> None:
        if not scope.is_safe_name(name):
            return
        self.units[name].append(unit)
        self._functions[name] = max(function, self._functions.get(name, function))
        self._undecorated |= {name} if "optnone" in function.attributes else set()
        for callee in function.callees - {name}:
            self._callers[callee].add(name)

    def is_in(self, counts: Collection[str]) -> bool:
        """Whether any of some functions is the binaries'."""
        return not self._functions.keys().isdisjoint(counts)

    def functions(self, cold_share: float) -> set[str]:
        """Those that do all but a share of the work.

        Each costs bytes by its size, and does work by its size times its count. So the highest
        counts come first.
        """
        ran = sorted(self.counts.keys() & self._functions, key=lambda n: (self.counts[n], n))
        work = {name: self.counts[name] * self._functions[name].lines for name in ran}
        spare, hot = cold_share * sum(work.values()), set(self.named)
        for name in ran:
            spare -= work[name]
            hot |= {name} if spare < 0 else set()
        return hot

    def listed(self, hot: Set[str]) -> set[str]:
        """Those that a plan must name. C++ has thousands of small inline functions."""
        small = (n for n in hot - self.named if self._functions[n].lines < _SMALL)
        return {*hot, *self._undecorated} - {n for n in small if self._functions[n].is_inline}

    def entries(self, hot: Set[str]) -> set[str]:
        """Those that only cold code calls. Inlined there, they would be built for size."""
        return {
            name
            for name in hot
            if self._callers.get(name) and self._callers[name].isdisjoint(hot)
            if self._functions[name].lines >= _SMALL
            if "alwaysinline" not in self._functions[name].attributes
        }


def stale(planned: scope.Scope | None, compiles: Sequence[Compile]) -> set[str]:
    """The functions that a plan means to keep fast, and that are gone or now built for size."""
    if not planned or not planned.hot_functions:
        return set()
    found = ((step, index.look_up(planned.sources, step.source, step.output)) for step in compiles)
    sources = {step: source for step, source in found if source and scope.ALL not in source.without}
    today, by_key = HotList(list(sources), []), {step.key: each for step, each in sources.items()}
    listed = {n for key, each in by_key.items() if key not in today.unreadable for n in each.hot}
    return listed - today.units.keys() | {
        name
        for name, units in today.units.items()
        if name in listed or kept_names.matches(name, planned.hot)
        if any(name not in by_key[u].hot and "level" not in by_key[u].without for u in units)
    }


def _definitions(step: Compile) -> dict[str, ir.Definition] | None:
    try:
        if step.gcc:  # Only their names matter, since a file of gcc's is hot as a whole.
            names = (name for name, each in gcc_front_end.symbols(step).items() if each.is_function)
            return dict.fromkeys(names, ir.Definition(0, False, (), frozenset()))
        return ir.definitions(front_end.run(step, front_end.IR))
    except process.ToolError:
        return None
