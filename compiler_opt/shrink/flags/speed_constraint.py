"""How `shrink` keeps a program fast: its hot list, and the limit that trials are held to."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import progress, results
from compiler_opt.shrink.flags import build_parts, trial_builds
from compiler_opt.shrink.guards.repair import Fix, Repair
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.plan import scope as scopes
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.speed import benchmark as benchmarks
from compiler_opt.shrink.speed import hot_list, profile
from compiler_opt.shrink.speed import limit as limits

GUARD = screen.SPEED
# A hot list's step says how much of the work it leaves to cold code: at 0, half of the limit, and
# three times as much with each step up. The lowest is for a cost that is too noisy to judge by.
CAUTIOUS = -3
_COLD_OVER_LIMIT, _STEP = 0.5, 3
_SHARE_FOR_A_RUN, _LEAST_SECONDS, _SHARE_FOR_A_MEASUREMENT = 0.1, 20, 0.05


class SpeedOptions(NamedTuple):
    """`kept` are the hot functions of an earlier plan."""

    command: str | None
    share: float
    patterns: Sequence[str]
    kept: Set[str]


class SpeedConstraint:
    """Made while the tree is built as shipped, which it may leave instrumented."""

    def __init__(
        self,
        wanted: SpeedOptions,
        builds: trial_builds.TrialBuilds,
        reach: build_parts.BuildParts,
        seconds: float,
        scratch: str,
    ) -> None:
        self._builds, self._reach, self.patterns = builds, reach, wanted.patterns
        self._share, self.limit = wanted.share, None
        steps = [step for key, step in reach.compiles.items() if key in builds.sources]
        self.hot = hot_list.HotList(steps, wanted.patterns)
        if not wanted.command:
            self.hot.named |= wanted.kept & self.hot.units.keys()
            return
        benchmark = benchmarks.Benchmark(
            wanted.command, max(_SHARE_FOR_A_RUN * seconds, _LEAST_SECONDS)
        )
        for_one = _SHARE_FOR_A_MEASUREMENT * seconds
        self.limit = limits.Limit(benchmark, builds.binaries, wanted.share, for_one, scratch)
        is_hosted = all(builds.shipped.side(output).image.is_hosted for output in reach.named)
        if is_hosted and reach.has_clang:
            self._profile(self.limit, scratch)
        elif not self.hot.named:
            what = "a build by gcc" if is_hosted else "firmware"
            progress.say(f"warning: {what} cannot be profiled. Name its hot functions with --hot.")

    def _profile(self, limit: limits.Limit, scratch: str) -> None:
        builds, shipped = self._builds, benchmarks.copies(self._builds.binaries, scratch)
        builds.tree = "with instrumentation"
        try:
            counts = profile.counts(builds.user, limit.benchmark, builds.compiler.path, scratch)
        except profile.NoProfileError as error:
            if not self.hot.named:
                raise errors.Error(
                    f"the hot functions cannot be found, since {error}. Or name them with --hot."
                ) from None
            progress.say(f"warning: only --hot's functions are hot, since {error}.")
            return
        finally:
            benchmarks.put(shipped)
        if self.hot.is_in(counts):
            self.hot.counts, limit.sees_binaries = counts, True
            progress.say(f"  {len(self.functions(0))} of {len(self.hot.units)} functions are hot.")
        elif not limit.sees_binaries:
            raise limit.runs_nothing("it left no profile of that")
        elif not self.hot.named:
            raise errors.Error(
                "--benchmark_command left no profile, so it runs nothing of the binary, or that "
                "ends by a signal or _exit, or loses LLVM_PROFILE_FILE. Mend that, or name the hot "
                "functions with --hot."
            )

    def functions(self, hot_step: int) -> set[str]:
        """Cold code never does more of the work than the limit, since a count is not a time."""
        return self.hot.functions(self._share * min(_COLD_OVER_LIMIT * _STEP**hot_step, 1))

    def next_hot_step(self, hot_step: int, direction: int) -> int | None:
        """The nearest that has other functions."""
        steps = range(
            hot_step + direction, CAUTIOUS - 1 if direction < 0 else hot_step + 20, direction
        )
        return next((r for r in steps if self.functions(r) != self.functions(hot_step)), None)

    def wider(self, hot_step: int, slow: results.SpeedTrial | None) -> int | None:
        """The step to try after one that did not meet the limit."""
        lower = self.next_hot_step(hot_step, -1)
        return CAUTIOUS if lower is not None and slow and slow.verdict == "unknown" else lower

    def repairs(self, flags: Collection[str], made: Set[Repair], hot_step: int) -> set[Repair]:
        """With the hot list, which is given to each compile that defines one of its functions."""
        hot, units = self.functions(hot_step), self.hot.units
        every = {Repair(Fix.HOT, u, name) for name in self.hot.listed(hot) for u in units[name]}
        every |= {Repair(Fix.WITHOUT, unit, "level") for unit in self.hot.unreadable} | made
        by_gcc = (u for name in hot for u in units[name] if self._reach.compiles[u].gcc)
        every |= {Repair(Fix.WITHOUT, unit, "level") for unit in by_gcc}
        if not build_flags.SIZE_ATTRIBUTES.keys().isdisjoint(flags):
            at_level = {r.target for r in every if r.what in ("level", scopes.ALL)}
            every |= {
                Repair(Fix.NOINLINE, unit, name)
                for name in self.hot.entries(hot)
                for unit in units[name]
                if unit not in at_level and Repair(Fix.INLINE, unit, name) not in made
            }
        return every

    def judge(self, name: str) -> results.SpeedTrial | None:
        """The tree's binaries, if there is a benchmark. Raises BenchmarkError."""
        return self.limit.judge(name, self._builds.footprint().flashed) if self.limit else None

    def fault(self, trial: results.SpeedTrial | None, *, is_cautious: bool) -> str:
        """Why a trial may not be kept, if so."""
        if not self.limit or not trial or trial.verdict == "met":
            return ""
        if trial.verdict == "unknown":
            return "" if is_cautious else f"may be too slow, at {self.limit.describe(trial)}"
        return f"would take {self.limit.describe(trial)}"

    def is_cautious(self, hot_step: int) -> bool:
        """Whether there is a hot list, and none that is wider."""
        return bool(self.functions(hot_step)) and self.next_hot_step(hot_step, -1) is None

    def result(self, plan: results.SpeedTrial | None) -> results.Speed | None:
        if not self.limit or not plan:
            return None
        tried = list(self.limit.trials.values())
        return results.Speed(round(100 * self._share, 6), self.limit.measure, plan, tried)
