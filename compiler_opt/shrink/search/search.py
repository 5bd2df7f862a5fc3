"""Searches a whole corpus: spends the budget in rounds, on the units with most to gain."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence, Set

from compiler_opt.base import progress, results
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data.snapshot.options import Snapshot
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.search import deals, rounds, starts
from compiler_opt.shrink.search.program import Program, Target
from compiler_opt.shrink.search.settings import Tune
from compiler_opt.shrink.search.unit_state import UnitState

# The plan is written after each round, so a large corpus has large rounds.
_LEAST_ROUND, _ROUNDS_PER_PASS = 256, 4
_GRACE_SECONDS, _FIRST_ROUND = 3, 2
_COMPILES_FOR_POLICY, _COMPILES_TO_JOIN, _SPARE_COMPILES = 4, 3, 2
_SHARE_FOR_POLICY = 0.1


@dataclasses.dataclass(frozen=True)
class Request:
    """What to search, and how. The fields are the flags and settings of `tune`."""

    binaries: Sequence[str] = ()
    seconds: float | None = None  # None lifts a limit.
    compiles_per_module: int | None = None
    seed: int = 0
    tuning: Tune = Tune()
    guarding: Guards = Guards()
    module_filter: str | None = None
    policy_path: str | None = None
    snapshot_path: str | None = None
    storing: Snapshot = Snapshot()
    left_sources: Set[str] = frozenset()  # Those that are to get no rules.


class Search:
    """The rounds of a search in the `chosen` units, and the `curve` of what they have saved.

    Rounds are applied in a fixed order, whichever worker is quicker.
    """

    def __init__(
        self,
        program: Program,
        executor: executors.Executor,
        request: Request,
        started: float,
        curve: results.Curve,
        chosen: Set[str],
        policy_path: str = "",
    ) -> None:
        self._program, self._executor, self._request = program, executor, request
        self._policy_path, self._deadline = policy_path, started + (request.seconds or math.inf)
        self._names = [n for n in program.targets if n in chosen and program.counts(n)]
        self._sizes = {name: program.targets[name].module.size() for name in self._names}
        self._started = started - (curve[-1]["seconds"] if curve else 0)
        self._deals = deals.Deals(program)
        self._rounds_given: set[tuple[str, int]] = set()  # A name, and its compiles at the time.
        self.interrupted, self.curve = False, list(curve)
        if not curve or curve[-1]["saved"] != program.saved:
            self._note_progress()

    def rounds(self) -> Iterator[None]:
        """Searches, pausing after each round."""
        program, limit = self._program, self._request.compiles_per_module
        total = limit and limit * len(self._names)
        done = sum(program.targets[name].state.compiles for name in self._names)
        with fan_out.FanOut(self._executor, "tune", total, done=done, unit="compiles") as stage:
            if tasks := self._policy_starts():
                program.keep_best_subset(self._run(tasks, stage))
                self._note_progress()
                yield
            while time.monotonic() < self._deadline and (names := self._next_round()):
                self._round(names, stage)
                if time.monotonic() < self._deadline:
                    program.keep_if_smaller(
                        self._run(self._deals.tasks(self._compiles_left), stage)
                    )
                self._note_progress()
                yield

    def _note_progress(self) -> None:
        seconds, program = round(time.monotonic() - self._started, 1), self._program
        self.curve.append(
            {"compiles": program.compiles, "seconds": seconds, "saved": program.saved}
        )

    def _compiles_left(self, name: str) -> float:
        target = self._program.targets[name]
        if target.failed or name not in self._sizes:
            return 0
        return (self._request.compiles_per_module or math.inf) - target.state.compiles

    def _policy_starts(self) -> dict[str, executors.Task]:
        tasks = dict[str, executors.Task]()
        for name in self._names if self._policy_path else ():
            target, left = self._program.targets[name], self._compiles_left(name)
            if target.state.preferences is None and left >= 2 and self._suits_policy(target):
                job = self._program.job(name, self._policy_path)
                compiles = int(min(left, _COMPILES_FOR_POLICY))
                tasks[name] = functools.partial(starts.from_policy, job, compiles)
        return tasks

    def _suits_policy(self, target: Target) -> bool:
        """It saves little of C, so there it may not take the time of the few trials that fit."""
        seconds = _COMPILES_FOR_POLICY * target.state.seconds_per_compile
        is_quick = seconds <= _SHARE_FOR_POLICY * (self._deadline - time.monotonic())
        return any(is_quick or name.startswith("_Z") for name in target.plain.calls)

    def _next_round(self) -> list[str]:
        """Leaves out any whose last round compiled nothing, since another would do the same."""
        targets = self._program.targets

        def rate(name: str) -> float:
            # Bitcode bytes stand in for seconds, which would differ from run to run.
            return targets[name].state.expected_gain / (self._sizes[name] + 20_000)

        def fits(name: str) -> bool:
            state = targets[name].state
            has_room = self._compiles_left(name) >= 2 and 2.5 * state.seconds_per_compile < left
            return has_room and (name, state.compiles) not in self._rounds_given

        left = self._deadline - time.monotonic()
        active = sorted((n for n in self._names if fits(n) and rate(n) > 0), key=rate, reverse=True)
        count = max(_LEAST_ROUND, len(self._names) // _ROUNDS_PER_PASS)
        if self._request.seconds is not None and active and math.isfinite(rate(active[0])):
            count = min(count, max(len(active) // 2, 4 * self._executor.num_workers))
        names = active[:count]
        self._rounds_given.update((name, targets[name].state.compiles) for name in names)
        return names

    def _round(self, names: Sequence[str], stage: fan_out.FanOut) -> None:
        """Where there are fewer units than workers, several may share one unit's moves."""
        program, usual = self._program, self._request.tuning.compiles_per_round
        workers = min(self._executor.num_workers // len(names), program.most_workers)
        ends_at, tasks = time.time() + self._deadline - time.monotonic(), {}
        for name in names:
            job, left = program.job(name), self._compiles_left(name)
            shares = int(max(min(workers, (left - 1) / 2), 1))
            if shares > 1 or left > 2 and job.state.drop_costs:
                left -= 1  # To try the shares' gains together, or for deals.
            compiles, end = int(left / shares if left / shares < usual * 1.5 else usual), ends_at
            if shares > 1:
                end -= job.state.seconds_per_compile
                # The first trials gain most, and all workers should soon build on them.
                compiles = compiles if job.state.trials else min(compiles, _FIRST_ROUND)
            task = functools.partial(
                rounds.run, job, compiles, self._request.seed, self._request.tuning, end
            )
            spare = int(min(left / shares - compiles, _SPARE_COMPILES))
            tasks[name] = [functools.partial(task, (at, shares), spare) for at in range(shares)]
        together = dict[str, executors.Task]()
        for name, states in self._run_shares(tasks, stage).items():
            base = program.targets[name].state
            program.keep_if_smaller({name: rounds.best_share(base, states)})
            changed, saved = rounds.all_changes(base, states)
            if states[1:] and changed != program.targets[name].state.settings:
                job = program.job(name)
                compiles = int(min(max(self._compiles_left(name), 1), _COMPILES_TO_JOIN))
                together[name] = functools.partial(
                    starts.from_settings, job, changed, saved, compiles
                )
        for name, state in self._run(together, stage).items():
            program.keep_if_smaller({name: state})

    def _run(
        self, tasks: Mapping[str, executors.Task], stage: fan_out.FanOut
    ) -> dict[str, UnitState]:
        done = self._run_shares({name: [task] for name, task in tasks.items()}, stage)
        return {name: state for name, (state,) in done.items()}

    def _run_shares(
        self, tasks: Mapping[str, Sequence[executors.Task]], stage: fan_out.FanOut
    ) -> dict[str, list[UnitState]]:
        """Returns, in a fixed order, the results that came before the search had to stop."""
        if not tasks or self.interrupted:
            return {}
        names = sorted(tasks, key=lambda name: (-self._sizes[name], name))
        numbered = {(name, at): task for name in names for at, task in enumerate(tasks[name])}
        targets, known, saved = self._program.targets, len(stage.failures), self._program.saved
        # A compile that is under way when the time is up holds its whole round's gains.
        slowest = max(targets[name].state.seconds_per_compile for name in names)
        end = self._deadline + _GRACE_SECONDS + 4 * slowest

        def advance(key: tuple[str, int], state: UnitState) -> tuple[int, str]:
            nonlocal saved
            saved += state.gain
            note = f"{saved:,} bytes saved{progress.time_left(self._deadline)}"
            return state.compiles - targets[key[0]].state.compiles, note

        states = {}
        try:
            for key, state in stage.run(
                numbered.items(), name=lambda key: key[0], deadline=lambda: end, advance=advance
            ):
                states[key] = state
        except KeyboardInterrupt:
            self.interrupted, self._deadline = True, -math.inf
        for failure in stage.failures[known:]:
            targets[failure["name"]].failed = True
            self._program.failures.append(failure)
        done: dict[str, list[UnitState]] = {}
        for key in filter(states.__contains__, numbered):
            done.setdefault(key[0], []).append(states[key])
        return done
