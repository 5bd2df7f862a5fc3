"""The options that were kept for one unit, and the trials that add to them.

A trial is screened against the unit without options, so that few are left for the guards to refuse.
"""

from __future__ import annotations

import collections
import functools
import re
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import msgspec

from compiler_opt.binary.atoms import base_name
from compiler_opt.builds import gcc_front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.shrink.gcc_search.units import Shape, Unit, Weight
from compiler_opt.shrink.plan import gcc_options
from compiler_opt.shrink.plan.gcc_options import (
    FRAME_POINTER,
    NOT_IN_LEAVES,
    OPTIONS,
    PASSES,
    SHARED_DATA,
    TAIL_CALLS,
)
from compiler_opt.shrink.screen import kept_names

_SHARE_FOR_RAM = 0.05  # Of the bytes saved. Variables that share a section stay, used or not.
_GROUPS_OF_PASSES = 5
_MOST_BYTES_OF_RULES = 60_000  # make and ninja give a shell at most 128 KB for a command.


class Care(NamedTuple):
    """What a trial may not do. Functions are known by their base names."""

    fragile: set[str]  # These keep their frames, their callees and their callers.
    recursive: Set[str]  # These gain no frame, and keep their tail calls.
    keep: Sequence[str]  # Patterns for those that keep their code.
    keeps_secrets: bool
    depth_allowance: float  # In bytes, for the stack below any function.
    worth_a_build: float  # A saving for which the guards are asked about a recursion.


class Kept(msgspec.Struct):
    """The bytes that a setting saved, and the symbols whose frames, calls or use it changed."""

    saved: int
    touched: set[str] = set()


class State(msgspec.Struct):
    """`kept` is by option, or by PASS=FUNCTION. `tried` has the total after each one's trial."""

    kept: dict[str, Kept] = {}
    tried: dict[str, list[int]] = {}
    refused: set[str] = set()


def words_of(settings: Iterable[str]) -> list[str]:
    """The options for some keys of `State.kept`."""
    options, functions = [], collections.defaultdict(list)
    for setting in sorted(settings):
        if setting in OPTIONS:
            options += [setting, NOT_IN_LEAVES] if setting == FRAME_POINTER else [setting]
        else:
            name, _, function = setting.partition("=")
            functions[name].append(function)
    return [*options, *(gcc_options.rule(*each) for each in functions.items())]


def settings_of(words: Iterable[str]) -> list[str]:
    """Undoes `words_of`."""
    rules = (
        word.removeprefix("-fdisable-").partition("=")
        for word in words
        if gcc_options.is_rule(word)
    )
    by_function = [f"{name}={each}" for name, _, names in rules for each in names.split(",")]
    return [word for word in words if word in OPTIONS] + by_function


def available(step: Compile) -> set[str]:
    """The options and passes that its gcc has, less those that are so already or that it sets."""
    states, own = gcc_front_end.states(step), " ".join(step.words)

    def is_open(option: str) -> bool:
        name, _, value = option.replace("-fno-", "-f").rpartition("=")
        flag = f"{name}=" if name else value
        wanted = value if name else "[disabled]" if option.startswith("-fno-") else "[enabled]"
        if states.get(flag, wanted) == wanted:
            return False
        if option.startswith(gcc_options.ONLY_FOR_CXX) and "++" not in step.words[1]:
            return False
        if option == FRAME_POINTER and states.get("-fasynchronous-unwind-tables") != "[enabled]":
            return False
        if option == FRAME_POINTER and NOT_IN_LEAVES not in states:
            return False
        if option == SHARED_DATA:
            return states.get("-fsection-anchors") == "[enabled]"
        return not re.search(rf"(-f(no-)?|--param[= ]){re.sub('^(-f|--param=)', '', flag)}", own)

    found = {*filter(is_open, OPTIONS), *(PASSES.keys() & gcc_front_end.passes(step))}
    return found - ({TAIL_CALLS} if "-foptimize-sibling-calls" in step.words else set())


def _depths(weight: Weight) -> dict[str, int]:
    """The stack below each function, as far as its unit has the callees and they do not recurse."""
    by_name, depths = _by_name(weight), dict[str, int]()
    for start in sorted(by_name):
        path = [(start, False)]
        while path:
            name, is_done = path.pop()
            shape = by_name[name]
            if is_done:
                depths[name] = shape.frame + max((depths.get(c, 0) for c in shape.calls), default=0)
            elif name not in depths:
                depths[name] = 0
                path += [
                    (name, True),
                    *((c, False) for c in sorted(shape.calls.keys() & by_name.keys())),
                ]
    return depths


def _by_name(weight: Weight) -> dict[str, Shape]:
    return {base_name(name): shape for name, shape in weight.shapes.items()}


def _outlines(weight: Weight) -> dict[str, object]:
    return {name: (shape.frame, {*shape.calls}) for name, shape in weight.shapes.items()}


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    return {base_name(n) for n in {*before, *after} if before.get(n) != after.get(n)}


class Choices:
    """Each method that compiles raises process.ToolError. `start` comes first."""

    def __init__(self, unit: Unit, care: Care, state: State) -> None:
        self.unit, self.state, self._care = unit, state, care
        self.open = set[str]()  # The options and passes that may be tried.
        self._seconds = {True: 0.0, False: 0.0}  # Of a trial, by whether it is of a pass.
        self.total = self.compiles = 0
        self._is_exact = False  # Whether `_now` was weighed, and is not a sum of two trials.

    @property
    def words(self) -> list[str]:
        return words_of(self.state.kept)

    @property
    def saved(self) -> int:
        return self._plain.total - self.total if self.open else 0

    def seconds_for(self, *, is_pass: bool) -> float:
        """A trial of options must first weigh the rules that were kept since the last one."""
        return self._seconds[is_pass] + self._seconds[True] * (not is_pass and not self._is_exact)

    def start(self, seconds: float) -> None:
        """Weighs it without options, and then with an earlier run's, which may no longer do."""
        self._plain = self._now = self._weigh([], seconds, is_pass=False)
        self._seconds[True], self._is_exact = self._seconds[False] / 2, not self.state.kept
        self._plain_depths, self.total = _depths(self._plain), self._plain.total
        self.code_bytes = sum(self._plain.sizes.values())
        self._settle(seconds)
        if self.state.kept and (self.total >= self._plain.total or not self._is_safe(self._now)):
            self.state, self._now, self.total = State(), self._plain, self._plain.total
            self.unit.keep(())
        self.open = available(self.unit.steps[0]) - self.unit.barred

    def _weigh(self, settings: Iterable[str], seconds: float, *, is_pass: bool) -> Weight:
        started, self.compiles = time.monotonic(), self.compiles + 1
        weight = self.unit.weigh(words_of(settings), seconds)
        self._seconds[is_pass] = time.monotonic() - started
        return weight

    def _settle(self, seconds: float) -> None:
        if not self._is_exact:
            self.unit.keep(self.words)
            self._now, self._is_exact = self._weigh(self.state.kept, seconds, is_pass=True), True
            self.total = self._now.total

    def try_options(self, options: Sequence[str], seconds: float) -> int:
        """Turns each on, or off if it is on. Returns what that saves, which may be negative."""
        self._settle(seconds)
        kept = self.state.kept
        trial = self._weigh(kept.keys() ^ options, seconds, is_pass=False)
        if (gain := self.total - trial.total) <= 0:
            return gain
        if not self._is_safe(trial) or gain < self._care.worth_a_build and self._deepens(trial):
            return 0
        touched = _changed(*map(_outlines, (self._now, trial))) | (
            self._now.outside ^ trial.outside
        )
        for option in options:
            if not kept.pop(option, None):
                kept[option] = Kept(gain // len(options), touched)
        self.drop(s for s in kept if s not in OPTIONS and s.partition("=")[2] not in trial.sizes)
        self._now, self.total, self._is_exact = trial, trial.total, True
        self.unit.keep(self.words)
        return gain

    def try_pass(self, name: str, seconds: float) -> int:
        """Turns it off in every function, or on where it is off, and keeps that where it paid."""
        kept, now = self.state.kept, self._now
        flips = {f"{name}={f}": f for f in now.sizes if self._takes_rule(name, f)}
        room, order = _MOST_BYTES_OF_RULES - sum(map(len, self.words)), now.sizes.__getitem__
        for setting in sorted(flips.keys() - kept.keys(), key=lambda s: -order(flips[s])):
            if (room := room - len(flips[setting]) - 1) < 0:
                del flips[setting]
        if not flips:
            return 0
        trial = self._weigh(kept.keys() ^ flips.keys(), seconds, is_pass=True)
        sizes, shapes, total = dict(now.sizes), dict(now.shapes), self.total
        for setting, function in flips.items() if trial.lacking <= self._plain.lacking else ():
            was, will = shapes[function], trial.shapes.get(function)
            gain = sizes[function] - trial.sizes.get(function, 0)
            if will and gain > 0 and will.frame <= was.frame and self._calls_alike(was, will):
                sizes[function], shapes[function] = trial.sizes[function], will
                self.total, self._is_exact = self.total - gain, False
                if not kept.pop(setting, None):
                    kept[setting] = Kept(
                        gain, {base_name(function)} if name == TAIL_CALLS else set()
                    )
        self._now = now._replace(sizes=sizes, shapes=shapes)
        return total - self.total

    def has(self, names: Set[str]) -> bool:
        """Whether it defines any of some functions."""
        return not names.isdisjoint(map(base_name, self._now.shapes))

    def mend(self, names: Set[str], deadline: float) -> bool:
        """Turns passes off in some functions until their frames are as small as without options.

        Returns whether that helped any. It costs a few bytes, where an option may save hundreds.
        """
        self._settle(max(deadline - time.monotonic(), 0.1))
        plain, kept, helped = self._plain.shapes, self.state.kept, False
        passes = [name for name in PASSES if name in self.open and name != TAIL_CALLS]
        for group in (*(passes[at::_GROUPS_OF_PASSES] for at in range(_GROUPS_OF_PASSES)), passes):
            grown = [
                function
                for function, shape in self._now.shapes.items()
                if base_name(function) in names and shape.frame > plain.get(function, shape).frame
            ]
            rules = {f"{name}={f}": f for name in group for f in grown if self._takes_rule(name, f)}
            if not rules or (seconds := deadline - time.monotonic()) < self._seconds[True]:
                break
            shapes = self._weigh({*kept, *rules}, seconds, is_pass=True).shapes
            mended = {f for f in grown if f in shapes and shapes[f].frame <= plain[f].frame}
            if mended:
                kept |= {rule: Kept(0) for rule, function in rules.items() if function in mended}
                self._is_exact, helped = False, True
                self._settle(seconds)
        return helped

    def _calls_alike(self, was: Shape, will: Shape) -> bool:
        moved = was.moved(will)
        is_fragile = moved & self._care.fragile or moved & self._kept_names
        return was.calls.keys() == will.calls.keys() and not is_fragile

    def drop(self, settings: Iterable[str]) -> None:
        for setting in list(settings):
            self.total += self.state.kept.pop(setting).saved
            self._is_exact = False

    def _takes_rule(self, name: str, function: str) -> bool:
        care, base = self._care, base_name(function)
        if name == TAIL_CALLS and (base in care.recursive or base in care.fragile):
            return False
        is_open = f"{name}={function}" not in self.state.refused and base not in self._kept_names
        return is_open and gcc_options.is_rule(gcc_options.rule(name, [function]))

    @functools.cached_property
    def _kept_names(self) -> set[str]:
        """Its own functions, and those that it calls."""
        shapes, care = self._plain.shapes, self._care
        names = {base_name(n) for n in shapes}.union(*(shape.calls for shape in shapes.values()))
        secret = filter(kept_names.is_secret, names) if care.keeps_secrets else ()
        return {*secret, *(name for name in names if kept_names.matches(name, care.keep))}

    def _deepens(self, trial: Weight) -> bool:
        """Whether a recursion may take more stack. Only the guards know by what share of a turn."""
        before, after, recursive = _by_name(self._now), _by_name(trial), self._care.recursive
        for name in _changed(before, after) & recursive:
            was, will = (each.get(name, Shape(0)) for each in (before, after))
            if will.frame > was.frame or (was.calls.keys() ^ will.calls.keys()) & recursive:
                return True
        return False

    def _is_safe(self, trial: Weight) -> bool:
        plain, care = self._plain, self._care
        for_ram = _SHARE_FOR_RAM * max(plain.total - trial.total, 0)
        if trial.lacking - plain.lacking or trial.zeroed > plain.zeroed + for_ram:
            return False
        fragile = care.fragile | self._kept_names
        before, after = _by_name(plain), _by_name(trial)
        for name in _changed(before, after):
            was, will = (each.get(name, Shape(0)) for each in (before, after))
            moved = was.calls.keys() ^ will.calls.keys()
            is_deeper = will.frame > was.frame
            if was.moved(will) & fragile or name in fragile and (moved or is_deeper):
                return False
        if self._kept_names & _changed(plain.sizes, trial.sizes):
            return False
        depths = _depths(trial)
        growths = (depths.get(name, 0) - was for name, was in self._plain_depths.items())
        return max(growths, default=0) <= care.depth_allowance
