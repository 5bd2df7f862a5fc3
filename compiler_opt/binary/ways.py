"""The places in a function that are still to be followed, and what is known at each."""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Iterator, Set

from compiler_opt.binary import values
from compiler_opt.binary.execution import stack_pointer
from compiler_opt.binary.machines.machine import ADDRESS, SP, SPARE, TARGET
from compiler_opt.binary.values import Guess, Slack, Stack, State

_MOST_DEEPENINGS = 4  # With more at one place, a loop adds to the stack.


class Doubt(enum.IntEnum):
    """Why a way may not exist, the likelier ways first."""

    CASE = 0  # A table's length is not known.
    AFTER_CALL = 1  # A call may never return.


class Ways:
    """Gives a place again and again, until what is known there holds for every way to it.

    A doubtful way is taken last, and not at all if it disagrees with another on the depth. While
    `is_guessing`, every way is doubtful. Each place is added to `stops`.
    """

    def __init__(self, stops: set[int], watched: Set[int]) -> None:
        self._stops, self._watched = stops, watched
        self.lost: set[int] = set()  # Watched constants that met others in one register.
        self.is_guessing = self.has_growing_loop = False
        self._states: dict[int, State] = {}
        self._deepenings: dict[int, int] = {}
        self._pending: list[int] = []
        self._doubtful: list[tuple[int, int, int, State]] = []
        self._order = itertools.count()

    def __iter__(self) -> Iterator[tuple[int, State]]:
        while self._pending or self._doubtful:
            if self._pending:
                address = heapq.heappop(self._pending)
                if not self._pending or self._pending[0] != address:
                    yield address, dict(self._states[address])
            else:
                _, address, _, state = heapq.heappop(self._doubtful)
                self.enter(address, state, is_certain=False)

    def enter(self, address: int, state: State, *, is_certain: bool = True) -> None:
        for register in (TARGET, ADDRESS, SPARE):
            state.pop(register, None)
        if (known := self._states.get(address)) is None:
            self._states[address] = dict(state)
            self._stops.add(address)
        elif (merged := self._merge(address, known, state, is_certain)) != known:
            self._states[address] = merged
        else:
            return
        heapq.heappush(self._pending, address)

    def _merge(self, address: int, known: State, state: State, is_certain: bool) -> State:
        old, new = stack_pointer(known), stack_pointer(state)
        if old.depth != new.depth and (self.is_guessing or not is_certain):
            return known
        merged: State = {}
        for key, value in known.items():
            other = state.get(key)
            if (value := value if value == other else values.either(value, other)) is not None:
                merged[key] = value
        for key, value in (*known.items(), *state.items()) if self._watched else ():
            if (number := values.number_of(value)) in self._watched and number is not None:
                if values.number_of(merged.setdefault(key, Guess(number))) != number:
                    self.lost.add(number)
        depth, slack = max(old.depth, new.depth), max(old.slack, new.slack)
        if new.depth > old.depth:
            self._deepenings[address] = self._deepenings.get(address, 0) + 1
            if self._deepenings[address] > _MOST_DEEPENINGS:
                depth, self.has_growing_loop = old.depth, True
        merged[SP] = Stack(depth, slack if old.depth == new.depth else max(slack, Slack.AT_MOST))
        return merged

    def doubt(self, rank: Doubt, address: int, state: State) -> None:
        if address in self._states:
            self.enter(address, state, is_certain=False)
        else:
            heapq.heappush(self._doubtful, (rank, address, next(self._order), dict(state)))
