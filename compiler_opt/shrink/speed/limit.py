"""Holds the binaries in the tree to a limit on their cost, against the shipped ones'."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.base import files, progress, results
from compiler_opt.base.results import Ratio
from compiler_opt.builds import user_build
from compiler_opt.shrink.speed import benchmark, ratios

OWN, INSTRUCTIONS, TIME = "cost", "instructions", "CPU time"
_RUNS_AS_SHIPPED = 3
_STEADY = 0.25  # The share of the limit by which such a cost's runs may differ.
# Each look at an interval is a chance to be misled, so there are few.
_LOOKS = (ratios.LEAST_PAIRS, 17, 50)
_PATIENCE, _LEAST_SECONDS = 10, 30
_LEAST_CPU_SECONDS = 1e-4


class Limit:
    """The most that a trial may cost. It is made while the tree is built as shipped.

    `share` is 0.02 for 2%. `seconds` is what a measurement may take before it settles for a wide
    interval.
    """

    def __init__(
        self,
        workload: benchmark.Benchmark,
        binaries: Sequence[str],
        share: float,
        seconds: float,
        scratch: str,
    ) -> None:
        self.benchmark, self.share, self._seconds = workload, share, seconds
        self._binaries = binaries
        self._shipped = benchmark.copies(binaries, scratch)
        self._digest = files.digest(*binaries)
        self.trials: dict[str, results.SpeedTrial] = {}  # By the digest of their binaries.
        self.last_seconds = 0.0
        progress.say(f"Benchmarking as shipped: {workload.command}")
        self._runs = self._run_as_shipped()
        slowest = max(run.seconds for run in self._runs)
        workload.seconds = max(_PATIENCE * slowest, _LEAST_SECONDS)
        self._idle = min(
            (dataclasses.replace(workload, command=":").run() for _ in self._runs),
            key=lambda run: run.cpu_seconds,
        )
        self.measure = self._choose_measure()
        costs = [self._cost(run, self.measure) for run in self._runs]
        self._is_steady = self.measure != TIME and max(costs) / min(costs) - 1 <= _STEADY * share
        # Until one of these is so, nothing shows that the cost is that of our binaries.
        self.sees_binaries = self._can_swap = self._needs_binaries()
        if not self._can_swap and self.measure != OWN:
            raise self.runs_nothing("it does as well without that file")
        if not self._can_swap and not self._is_steady:
            self._runs += [workload.run() for _ in range(ratios.LEAST_PAIRS - len(self._runs))]

    def _run_as_shipped(self) -> list[benchmark.Run]:
        """A program that crashes early costs little, so a pipeline must not hide its status."""
        workload = self.benchmark
        if "|" in workload.command:
            workload.pipefail = True
            try:
                return [workload.run() for _ in range(_RUNS_AS_SHIPPED)]
            except benchmark.BenchmarkError as error:
                workload.pipefail = False
                progress.say(
                    "warning: a crash inside the benchmark's pipeline will go unseen, since as "
                    f"shipped, under bash's pipefail, {error}"
                )
        try:
            return [workload.run() for _ in range(_RUNS_AS_SHIPPED)]
        except benchmark.BenchmarkError as error:
            raise errors.Error(
                f"as shipped, {error}\nIt must pass, and end within a tenth of --time_budget."
            ) from None

    def _choose_measure(self) -> str:
        if all(run.cost for run in self._runs):
            return OWN
        if any(run.cost for run in self._runs):
            raise errors.Error(
                "--benchmark_command ended with `cost: N` in some runs only. Make it do so in all."
            )
        if any(run.is_cost_hidden for run in self._runs):
            progress.say("warning: `cost: N` is not the benchmark's last line, so it is not used.")
        return INSTRUCTIONS if all(run.instructions for run in (*self._runs, self._idle)) else TIME

    def runs_nothing(self, evidence: str) -> errors.Error:
        names = ", ".join(map(os.path.basename, self._binaries))
        return errors.Error(
            f"--benchmark_command runs nothing of {names}: {evidence}. Make it run the very file "
            "that --binary names, and build nothing."
        )

    def _needs_binaries(self) -> bool:
        with benchmark.set_aside(self._binaries):
            try:
                run = self.benchmark.run()
            except benchmark.BenchmarkError:
                return True
        if self.measure == OWN:
            return not run.cost or 2 * run.cost < min(each.cost or 0 for each in self._runs)
        # A pipeline hides a failure, but then ends at once.
        least = min(each.cpu_seconds for each in self._runs)
        return 2 * run.cpu_seconds < least and least > 4 * self._idle.cpu_seconds

    def _cost(self, run: benchmark.Run, measure: str) -> float:
        """Less that of the shell around it."""
        if measure == TIME:
            return max(run.cpu_seconds - self._idle.cpu_seconds, _LEAST_CPU_SECONDS)
        if not (cost := run.cost if measure == OWN else run.instructions):
            raise benchmark.BenchmarkError(f"--benchmark_command gave no {measure} this time")
        return cost if measure == OWN else max(cost - (self._idle.instructions or 0), 1)

    def judge(self, name: str, size: int) -> results.SpeedTrial:
        """The binaries that the tree holds, each measured once. Raises BenchmarkError."""
        if (digest := files.digest(*self._binaries)) == self._digest:
            return results.SpeedTrial(name, size, "met", Ratio(1, 1, 1))
        if digest not in self.trials:
            started = time.monotonic()
            try:
                cost, cpu_time = self._ratios()
            except benchmark.BenchmarkError:
                self._require_control()
                raise
            self.sees_binaries |= self._is_steady and not cost.low <= 1 <= cost.high
            self.trials[digest] = results.SpeedTrial(name, size, "unknown", cost, cpu_time)
            if max(cost.low, cpu_time.low if cpu_time else 0) > 1 + self.share:
                self.trials[digest].verdict = "exceeded"
            elif cost.high <= 1 + self.share and self.sees_binaries:
                self.trials[digest].verdict = "met"
            self.last_seconds = time.monotonic() - started
        return self.trials[digest]

    def _require_control(self) -> None:
        """A failure is a trial's fault only if the shipped binaries still pass."""
        with benchmark.set_aside(self._binaries):
            benchmark.put(self._shipped)
            try:
                if self._can_swap:
                    self._cost(self.benchmark.run(), self.measure)
            except benchmark.BenchmarkError as error:
                raise user_build.ControlError(str(error)) from None

    def _ratios(self) -> tuple[Ratio, Ratio | None]:
        """That of the costs, and that of the times where those confirm a count."""
        old = [self._cost(run, self.measure) for run in self._runs]
        if self.measure == OWN and (self._is_steady or not self._can_swap):
            runs = [self.benchmark.run() for _ in (old[:1] if self._is_steady else old)]
            new = [self._cost(run, OWN) for run in runs]
            if self._is_steady:
                return ratios.of_steady(old, new), None
            return ratios.of_pairs(list(zip(old, new, strict=True))), None
        pairs, deadline = list[tuple[benchmark.Run, ...]](), time.monotonic() + self._seconds

        def ratio(measure: str) -> Ratio:
            return ratios.of_pairs(
                [(self._cost(a, measure), self._cost(b, measure)) for a, b in pairs]
            )

        with benchmark.set_aside(self._binaries) as trial:
            for count in _LOOKS:
                while len(pairs) < count and (count == _LOOKS[0] or time.monotonic() < deadline):
                    order, runs = 1 if len(pairs) % 2 else -1, []  # Neither always goes first.
                    for stored in (self._shipped, trial)[::order]:
                        benchmark.put(stored)
                        runs.append(self.benchmark.run())
                    pairs.append(tuple(runs[::order]))
                if not (cost := ratio(self.measure)).low <= 1 + self.share < cost.high:
                    break
        return cost, ratio(TIME) if self.measure == INSTRUCTIONS else None

    def describe(self, trial: results.SpeedTrial) -> str:
        """Follows "it takes"."""
        more = f", and {trial.cpu_time} the {TIME}" if trial.cpu_time else ""
        return f"{trial.cost} the {self.measure}{more}"
