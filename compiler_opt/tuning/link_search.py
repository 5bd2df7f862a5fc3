"""Searches LTO links. There are few of them, so several workers share each one's flips."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

from compiler_opt.execution import fan_out
from compiler_opt.tuning import module_search, search, starts, trials


class LinkSearch(search.Search):
    """A link counts as one compile. The plan depends on the number of workers."""

    def rounds(self) -> Iterator[None]:
        program, limit = self._program, self._budget.compiles_per_module
        total = limit and limit * len(self._names)
        with fan_out.FanOut(
            self._executor, "tune", total, done=program.compiles, unit="links"
        ) as stage:
            workers = self._executor.num_workers
            while time.monotonic() < self._deadline and (names := self._next_round(2 * workers)):
                self._run_round(names, max(workers // len(names), 1), stage)
                self._note_progress()
                yield

    def _run_round(self, names: Sequence[str], workers: int, stage: fan_out.FanOut) -> None:
        program, tasks = self._program, dict[tuple[str, int], module_search.Round]()
        for name in names:
            left = self._compiles_left(name)
            shares = int(max(min(workers, (left - 1) / 2), 1))
            # With several shares, one link is kept to try their gains together.
            compiles = int(min((left - (shares > 1)) / shares, self._options.compiles_per_round))
            whole = module_search.Round(
                program.job(name), self._options, self._seed, compiles, self._ends_at()
            )
            tasks |= {
                (name, i): dataclasses.replace(whole, share=(i, shares)) for i in range(shares)
            }
        found = self._gather(tasks.items(), names, stage)
        together = {}
        for name in names:
            base = program.targets[name].state
            if shares_done := [found[key] for key in tasks if key[0] == name and key in found]:
                program.follow(name, _combined(base, shares_done))
                rules, saved = _all_changes(base, shares_done)
                if rules != program.targets[name].state.rules:
                    job = program.job(name)
                    together[name, 0] = functools.partial(starts.from_rules, job, rules, saved, 1)
        if together and not self.interrupted:
            for (name, _), state in self._gather(together.items(), names, stage).items():
                program.adopt({name: state})


def _combined(base: trials.ModuleState, shares: Sequence[trials.ModuleState]) -> trials.ModuleState:
    """The best share's rules, with all that any of them learned."""
    state = dataclasses.replace(
        min(shares, key=lambda share: share.code.linked[1]),
        compiles=base.compiles + sum(share.compiles - base.compiles for share in shares),
        expected_gain=sum(share.expected_gain for share in shares),
        trials=dict(base.trials),
        refusals=dict(base.refusals),
    )
    for share in shares:
        state.trials |= {key: t for key, t in share.trials.items() if t != base.trials.get(key)}
        state.refusals |= share.refusals
    return state


def _all_changes(
    base: trials.ModuleState, shares: Sequence[trials.ModuleState]
) -> tuple[dict[str, int], dict[str, int]]:
    rules, saved = dict(base.rules), dict(base.saved)
    for share in shares:
        for key in base.rules.keys() - share.rules.keys():
            rules.pop(key, None)
        for key, rule in share.rules.items():
            if rule != base.rules.get(key):
                rules[key], saved[key] = rule, share.saved.get(key, 0)
    return rules, saved
