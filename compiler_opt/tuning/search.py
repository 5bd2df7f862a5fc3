"""Searches a whole corpus: spends the budget in rounds, on the modules with most to gain."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Set

from compiler_opt import results
from compiler_opt.execution import executors, fan_out
from compiler_opt.tuning import module_search, settings, starts, trials
from compiler_opt.tuning import program as programs

# The plan is written after each round, so a large corpus has large rounds.
_LEAST_ROUND, _ROUNDS_PER_PASS = 256, 4
_GRACE_SECONDS = 3
_COMPILES_FOR_POLICY = 4


@dataclasses.dataclass(frozen=True)
class Budget:
    """When a search ends. None lifts a limit."""

    compiles_per_module: int | None = None
    seconds: float | None = None

    def deadline(self, started: float) -> float:
        return started + (self.seconds or math.inf)


class Search:
    """Rounds are applied in a fixed order, so the result does not depend on the workers."""

    def __init__(
        self,
        program: programs.Program,
        executor: executors.Executor,
        budget: Budget,
        options: settings.Tune,
        started: float,
        *,
        chosen: Set[str],
        curve: results.Curve,
        policy_path: str = "",
        seed: int = 0,
    ) -> None:
        self._program, self._executor, self._budget = program, executor, budget
        self._options, self._policy_path, self._seed = options, policy_path, seed
        self._names = [n for n in program.targets if n in chosen and program.counts(n)]
        self._sizes = {name: program.targets[name].module.size() for name in self._names}
        self._deadline = budget.deadline(started)
        self._started = started - (curve[-1]["seconds"] if curve else 0)
        self._tried_deals: set[str] = set()
        self._rounds_given: set[tuple[str, int]] = set()  # A name, and its compiles at the time.
        self.interrupted, self.curve = False, list(curve)
        if not curve or curve[-1]["saved"] != program.saved:
            self._note_progress()

    def rounds(self) -> Iterator[None]:
        """Searches, pausing after each round."""
        program, limit = self._program, self._budget.compiles_per_module
        total = limit and limit * len(self._names)
        done = sum(program.targets[name].state.compiles for name in self._names)
        with fan_out.FanOut(self._executor, "tune", total, done=done, unit="compiles") as stage:
            if untried := self._untried_by_policy():
                program.adopt_best(self._run(untried, self._policy_start, stage))
                self._note_progress()
                yield
            while time.monotonic() < self._deadline and (names := self._next_round()):
                for name, state in self._run(names, self._round, stage).items():
                    program.adopt({name: state})
                if time.monotonic() < self._deadline:
                    self._make_deals(stage)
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
        return (self._budget.compiles_per_module or math.inf) - target.state.compiles

    def _untried_by_policy(self) -> list[str]:
        targets = self._program.targets
        return [
            name
            for name in (self._names if self._policy_path else ())
            if targets[name].state.preferences is None and targets[name].plain.calls
            if self._compiles_left(name) >= 2
        ]

    def _policy_start(self, name: str) -> executors.Task:
        compiles = int(min(self._compiles_left(name), _COMPILES_FOR_POLICY))
        job = self._program.job(name, self._policy_path)
        return functools.partial(starts.from_policy, job, compiles)

    def _next_round(self, most: int | None = None) -> list[str]:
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
        if self._budget.seconds is not None and active and math.isfinite(rate(active[0])):
            count = min(count, max(len(active) // 2, 4 * self._executor.num_workers))
        names = active[:count][:most]
        self._rounds_given.update((name, targets[name].state.compiles) for name in names)
        return names

    def _round(self, name: str) -> executors.Task:
        job, usual = self._program.job(name), self._options.compiles_per_round
        left = self._compiles_left(name)
        left -= left > 2 and bool(job.state.drop_costs)  # One is kept for deals.
        compiles = int(left if left < usual * 1.5 else usual)
        return module_search.Round(job, self._options, self._seed, compiles, self._ends_at())

    def _ends_at(self) -> float:
        return time.time() + self._deadline - time.monotonic()

    def _make_deals(self, stage: fan_out.FanOut) -> None:
        """Drops the shared functions that go only if every module stops calling them."""
        program, targets = self._program, self._program.targets
        deals: dict[str, dict[str, int]] = {}
        priced = {callee for target in targets.values() for callee in target.state.drop_costs}
        for callee in sorted(priced - self._tried_deals):
            users = sorted(program.model.users(callee))
            price = sum(targets[user].state.drop_costs.get(callee, math.inf) for user in users)
            gain = program.model.cost(callee) - price
            if users and gain > 0 and min(map(self._compiles_left, users)) >= 1:
                self._tried_deals.add(callee)
                for user in users:
                    deals.setdefault(user, {})[callee] = int(gain) // len(users)

        def task(name: str) -> executors.Task:
            return functools.partial(starts.from_deal, program.job(name), deals[name])

        if deals:
            program.adopt(self._run(deals, task, stage))

    def _run(
        self, names: Iterable[str], task: Callable[[str], executors.Task], stage: fan_out.FanOut
    ) -> dict[str, trials.ModuleState]:
        """Returns, in a fixed order, the results that came before the search had to stop."""
        order = sorted(names, key=lambda name: (-self._sizes[name], name))
        found = self._gather((((name, 0), task(name)) for name in order), order, stage)
        return {name: found[name, 0] for name in order if (name, 0) in found}

    def _gather(
        self,
        tasks: Iterable[tuple[tuple[str, int], executors.Task]],
        names: Iterable[str],
        stage: fan_out.FanOut,
    ) -> dict[tuple[str, int], trials.ModuleState]:
        """Runs tasks, each known by one of some targets' names and a number."""
        targets, known, saved = self._program.targets, len(stage.failures), self._program.saved
        # A compile that is under way when the time is up holds its whole round's gains.
        slowest = max(targets[name].state.seconds_per_compile for name in names)
        end = self._deadline + _GRACE_SECONDS + 4 * slowest

        def advance(key: tuple[str, int], state: trials.ModuleState) -> tuple[int, str]:
            nonlocal saved
            saved += state.gain
            return state.compiles - targets[key[0]].state.compiles, f"{saved:,} bytes saved"

        states = {}
        try:
            for key, state in stage.run(
                tasks, name=lambda key: key[0], deadline=lambda: end, advance=advance
            ):
                states[key] = state
        except KeyboardInterrupt:
            self.interrupted, self._deadline = True, -math.inf
        for failure in stage.failures[known:]:
            targets[failure["name"]].failed = True
            self._program.failures.append(failure)
        return states
