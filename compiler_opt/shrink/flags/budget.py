"""Shares `shrink`'s time between its steps, and says how far it has got."""

from __future__ import annotations

import math
import time

from compiler_opt.base import progress
from compiler_opt.shrink.flags import trial_builds
from compiler_opt.shrink.speed import limit as limits

# Making the corpus takes a build's work and a trial. The least useful search takes two more.
_TRIALS_TO_START, _TRIALS_TO_SEARCH = 1, 2
_SPARE_SECONDS, _BYTES_EXPLAINED_A_SECOND = 2, 300_000
_SHARE_FOR_CREDIT, _GRACE = 0.1, 0.08
_BUILDS_TO_JUDGE, _LEAST_TO_JUDGE, _ROUNDS_TO_MEND = 7, 60, 2


class Budget:
    """The clock of one run of `shrink`, and what it knows of how long each step takes.

    `step` and `saved` are for the lines of progress.
    """

    def __init__(self, builds: trial_builds.TrialBuilds, seconds: float, for_extras: float) -> None:
        self._builds, self._seconds, self._started = builds, seconds, time.monotonic()
        self.deadline, self._for_extras = self._started + seconds, for_extras
        self.step, self.saved = "measuring", 0
        self.bytes_to_explain = 0
        self.limit: limits.Limit | None = None

    def status(self) -> str:
        return f" [{self.step}: {self.saved:,} bytes saved{progress.time_left(self.deadline)}]"

    @property
    def checked_build(self) -> float:
        """The seconds for a build, its guards and its tests."""
        benchmarked = self.limit.last_seconds if self.limit else 0
        builds = self._builds
        return builds.full_seconds + builds.guard_seconds + builds.test_seconds + benchmarked

    @property
    def _for_credit(self) -> float:
        return 3 * self._builds.full_seconds

    @property
    def has_time_for_credit(self) -> bool:
        """Whether more builds may measure the steps between the flags and the whole plan."""
        share = _SHARE_FOR_CREDIT * self._seconds
        return self._for_credit <= min(share, self.deadline + share / 2 - time.monotonic())

    def _last_steps(self) -> float:
        """A plan's rules may need mending, and that takes the time of the builds for credit."""
        spare = max(self._for_credit, self.checked_build + self._builds.trial_seconds)
        spare = min(spare, _SHARE_FOR_CREDIT * self._seconds)
        return self.checked_build + spare + self._builds.trial_seconds + self._for_report

    def _least_for_search(self) -> float:
        trials = (_TRIALS_TO_START + _TRIALS_TO_SEARCH) * self._builds.trial_seconds
        return self._builds.busy_seconds + trials + self._last_steps()

    def is_ample(self, builds: int) -> bool:
        """Whether so many more builds like the last would end within the first two thirds."""
        return self._after_rounds(builds) <= self.deadline - self._seconds / 3

    def fits_flags(self, builds: float, *, is_extra: bool) -> bool:
        """For so many builds, and the last. A trial that seldom wins leaves the search its time."""
        end = self.deadline - self.checked_build
        if is_extra:  # It leaves the tree with other flags, so the search needs another build.
            end = self.deadline - self._least_for_search()
            end = min(end, self._started + self._for_extras * self._seconds)
            end -= self._builds.full_seconds
        each = self._builds.full_seconds + self._builds.guard_seconds
        return time.monotonic() + builds * each <= end

    def fits_repairs(self, rounds: int, *, may_be_late: bool = False) -> bool:
        """For so many, and the last build. Like the one before, each compiles only what changed."""
        end = self.deadline + may_be_late * _GRACE * self._seconds
        return self._after_rounds(rounds) <= end - self.checked_build

    def _after_rounds(self, count: int) -> float:
        return time.monotonic() + count * (self._builds.seconds + self._builds.guard_seconds)

    def for_gcc(self, *, is_last: bool) -> float:
        """The seconds for gcc's options, with the builds that confirm them."""
        if not is_last:
            return self.for_search() / 2
        return self.deadline - time.monotonic() - self.checked_build - self._for_report

    @property
    def _for_report(self) -> float:
        return _SPARE_SECONDS + self.bytes_to_explain / _BYTES_EXPLAINED_A_SECOND

    def for_search(self) -> float:
        """The seconds that are left, less those of the steps after it."""
        return self.deadline - time.monotonic() - self._last_steps()

    def is_late(self) -> bool:
        """Whether a plan's rules must now be mended in one round."""
        each = self.checked_build + self._builds.trial_seconds
        return time.monotonic() + _ROUNDS_TO_MEND * each > self.deadline

    def can_judge_search(self, seconds: float) -> bool:
        """Whether a search is long enough to pause for the guards."""
        each = self._builds.full_seconds + self._builds.guard_seconds
        return seconds >= max(_BUILDS_TO_JUDGE * each, _LEAST_TO_JUDGE)

    def shortfall(self, builds: int) -> str:
        """A warning, if after so many builds there will be no time to search."""
        needed = builds * self.checked_build + self._least_for_search()
        if (now := time.monotonic()) + needed <= self.deadline:
            return ""
        enough = progress.duration(10 * math.ceil(0.15 * (now - self._started + needed)))
        return (
            f"a build takes {progress.duration(self._builds.full_seconds)}, so there is no time "
            f"left to search for rules. Give --time_budget {enough} or more."
        )
