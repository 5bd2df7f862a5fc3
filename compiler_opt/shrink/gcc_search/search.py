"""Gives each free worker the trial that is expected to save the most bytes in a second.

What a setting saved in some files is the guess for the others. The options that have paid nearly
everywhere are tried together, which matters where there is time for few compiles of each file.
"""

from __future__ import annotations

import collections
import concurrent.futures
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from compiler_opt.llvm import driver, process
from compiler_opt.shrink.gcc_search.choices import Choices
from compiler_opt.shrink.plan.gcc_options import GUESS, OPTIONS, PASSES

_PRIOR_BYTES = 12_000  # A guess counts as much as a trial on so much code.
_FOR_AGAIN = 0.15  # The share of its worth that a trial has when it is made once more.
_MOST_TIMES, _SECONDS_BETWEEN_LINES = 3, 20
_Trial = tuple[str, ...]  # A pass, or some options.


class _Record:
    """What one setting has done, in bytes."""

    def __init__(self, name: str) -> None:
        self.code, self.gained = _PRIOR_BYTES, (OPTIONS | PASSES)[name] * _PRIOR_BYTES / 1000
        self.lost = 0 if name in GUESS else 2 * self.gained

    @property
    def worth(self) -> float:
        """For each byte of code."""
        return self.gained / self.code

    @property
    def seldom_loses(self) -> bool:
        return self.gained > 2 * self.lost


class Search:
    """`failures` has the units that could not be compiled aside, each with the reason."""

    def __init__(self, units: Sequence[Choices], workers: int) -> None:
        self.units, self._workers = list(units), workers
        self.failures: dict[str, str] = {}
        self._unstarted = collections.deque(units)
        self._records = {name: _Record(name) for name in (*OPTIONS, *PASSES)}
        self._bundles = collections.defaultdict[Choices, set[str]](set)

    def run(self, deadline: float, say: Callable[[], None]) -> None:
        """Until the deadline, or until nothing is left to try."""
        busy: dict[concurrent.futures.Future[None], Choices] = {}
        said = time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(self._workers) as pool:
            while True:
                while len(busy) < self._workers and (chosen := self._next(deadline, busy.values())):
                    busy[pool.submit(self._try, *chosen, deadline)] = chosen[0]
                if not busy:
                    return
                done, _ = concurrent.futures.wait(busy, return_when="FIRST_COMPLETED")
                for future in done:
                    del busy[future]
                    future.result()
                if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                    said = time.monotonic()
                    say()

    def _next(self, deadline: float, busy: Collection[Choices]) -> tuple[Choices, _Trial] | None:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        worths = {name: record.worth for name, record in self._records.items()}
        offers = (
            (worth * unit.code_bytes / seconds, unit, trial)
            for unit in self.units
            if unit.open and unit not in busy
            # Time may run out before each has had a turn, so each gets its best guess at once.
            if unit.compiles == 1 or not self._unstarted
            for worth, trial in self._offers(unit, worths)
            if (seconds := unit.seconds_for(is_pass=trial[0] in PASSES)) < left
        )
        if best := max(offers, key=lambda offer: offer[0], default=None):
            return best[1:]
        return (self._unstarted.popleft(), ()) if self._unstarted else None

    def _offers(self, unit: Choices, worths: dict[str, float]) -> Iterator[tuple[float, _Trial]]:
        state, bundle = unit.state, []
        for name in (name for name in worths if name in unit.open and name not in state.refused):
            totals = state.tried.get(name, ())
            if not totals or len(totals) < _MOST_TIMES and unit.total < totals[-1]:
                yield worths[name] * _FOR_AGAIN ** (len(totals) or name in state.kept), (name,)
            is_new = not totals and name not in state.kept and name not in self._bundles[unit]
            if is_new and name in OPTIONS and self._records[name].seldom_loses:
                bundle.append(name)
        if bundle[1:]:
            yield sum(worths[name] for name in bundle), tuple(bundle)

    def _try(self, unit: Choices, trial: _Trial, deadline: float) -> None:
        seconds, gain = max(deadline - time.monotonic(), 0.1), 0
        try:
            if not trial:
                unit.start(seconds)
            elif trial[0] in PASSES:
                gain = unit.try_pass(trial[0], seconds)
            else:
                gain = unit.try_options(trial, seconds)
        except process.ToolError as error:  # For a trial, that is a loss like any other.
            if time.monotonic() >= deadline:
                self._unstarted.extend(() if trial else [unit])
                return
            if not trial:
                self.failures[unit.unit.name] = driver.explain(error)
                unit.open.clear()
                unit.drop(unit.state.kept)
        if trial[1:]:
            self._bundles[unit].update(trial)
        elif trial:
            totals, record = unit.state.tried.setdefault(trial[0], []), self._records[trial[0]]
            if not totals and (gain > 0 or trial[0] not in unit.state.kept):
                record.code += unit.code_bytes
                record.gained, record.lost = (
                    record.gained + max(gain, 0),
                    record.lost - min(gain, 0),
                )
            totals.append(unit.total)
