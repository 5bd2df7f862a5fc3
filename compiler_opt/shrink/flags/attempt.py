"""One attempt to add some flags: it builds, and repairs and builds again, until the guards hold."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from compiler_opt.base import progress
from compiler_opt.base.results import FlagTrial, Outcome, RepairRound
from compiler_opt.shrink.flags import build_unit, repairs, rows, speed_constraint
from compiler_opt.shrink.flags.budget import Budget
from compiler_opt.shrink.flags.build_parts import BuildParts
from compiler_opt.shrink.flags.build_unit import BuildSettings
from compiler_opt.shrink.flags.repairs import Pace
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.search.climb import Proposals, Trial

# GNU ld calls few of its errors so, and the driver's own line after them names no cause.
_ERROR = re.compile(r"\berror\b|undefined reference|multiple definition|relocation", re.I)
_MOST_OUT_OF_LTO = 0.85  # With more, the search does better on single files.
_CAREFUL_ROUNDS, _CAREFUL_BUILDS = 3, 5
_FIRM_ROUNDS, _FIRM_BUILDS = 7, 4
_BROAD_ROUNDS, _BROAD_BUILDS = 14, 3


class Attempt:
    """At `flags`, which are the best so far with those of `names`.

    An attempt that `is_extra` seldom wins, and so may not take the search's time.
    """

    def __init__(
        self,
        climb: build_unit.BuildClimb,
        reach: BuildParts,
        budget: Budget,
        names: Sequence[str],
        flags: tuple[str, ...],
        *,
        is_extra: bool,
    ) -> None:
        self._climb, self._budget, self._names, self._is_extra = climb, budget, names, is_extra
        self._overrules = climb.consent.overrules_guards(names)
        fixed = set(map(build_flags.group_of, names)) if self._overrules else set()
        self._repairer = repairs.Repairer(reach, flags, fixed)
        best, foreseen = climb.best, self._repairer.foreseen(climb.best.repairs)
        self._chosen = best._replace(flags=flags, repairs=best.repairs.union(foreseen))
        self._rounds = [RepairRound(self._repairer.describe(foreseen))] if foreseen else []
        self._refusal: list[Violation] = []  # What the first build broke.
        self.is_late = False

    def run(self, *, may_repair: bool) -> Proposals[FlagTrial]:
        names, objection = self._names, self._climb.consent.objection(self._chosen.flags)
        if not self._has_time_for(self._chosen):
            needs = objection and f"It needs {rows.allowing(names)}. {objection}"
            return rows.make(names, Outcome.NOT_TRIED, f"{rows.NO_TIME} {needs}")
        first = trial = yield self._chosen.settings()
        if objection and not trial.error:
            return rows.make(names, Outcome.NOT_ALLOWED, objection, trial.gain)
        while trial.gain > 0 and trial.violations:
            if trial.violations[0].guard == build_unit.TESTS:
                return rows.make(
                    names, Outcome.BROKE, _cause(trial.violations[0].detail), trial.gain
                )
            is_slow = trial.violations[0].guard == speed_constraint.GUARD
            mended = yield from self._widen(trial) if is_slow else self._repair(trial, may_repair)
            if mended is None:
                return self._refused(first)
            trial = mended
        if trial.error:
            return rows.make(names, Outcome.BROKE, _cause(trial.error))
        if trial.gain > 0:
            return rows.make(names, Outcome.USED, "", trial.gain, self._rounds)
        return (
            self._refused(first)
            if self._refusal
            else rows.make(names, Outcome.NO_GAIN, "", trial.gain)
        )

    def _refused(self, first: Trial[Any]) -> FlagTrial:
        cause, *others = dict.fromkeys(map(str, self._refusal))
        guards = {each.guard for each in self._refusal}
        more = f", and {len(others)} more" if others else ""
        late = " There was no time to mend that." if self.is_late else ""
        lifts = ", and ".join(advice for name, advice in rows.LIFTED_BY.items() if name in guards)
        lift = f" To lift that, give {lifts}." if guards <= rows.LIFTED_BY.keys() else ""
        return rows.make(self._names, Outcome.REFUSED, f"{cause}{more}.{late}{lift}", first.gain)

    def _widen(self, trial: Trial[Any]) -> Proposals[Trial[Any] | None]:
        """Tries a longer hot list."""
        self._refusal, unit = [trial.violations[0]], self._climb.unit
        assert unit.speed
        hot_step = unit.speed.wider(self._chosen.hot_step, unit.speeds[self._chosen])
        return (
            None
            if hot_step is None
            else (yield from self._build(self._chosen._replace(hot_step=hot_step)))
        )

    def _repair(self, trial: Trial[Any], may_repair: bool) -> Proposals[Trial[Any] | None]:
        """One round, for all of a trial's violations at once."""
        chosen, repairer = self._chosen, self._repairer
        made = self._climb.unit.repairs(chosen)
        mends, hopeless = repairer.choose(trial.violations, made, self._pace())
        accepted = chosen.accepted.union(map(str, hopeless) if self._overrules else ())
        self._refusal = self._refusal or list(trial.violations)
        wanted = chosen.repairs.union(mends) - repairer.undone
        if not (may_repair if wanted != chosen.repairs else self._overrules):
            return None
        chosen = chosen._replace(repairs=wanted, accepted=accepted)
        if "lto" in self._names and repairer.share_out_of_lto(chosen.repairs) > _MOST_OUT_OF_LTO:
            return None
        changes = repairer.describe(mends)
        progress.say(f"  {len(trial.violations)} violations call for {len(changes)} repairs.")
        mended = yield from self._build(chosen)
        if mended and changes:
            self._rounds.append(RepairRound(changes, mended.cost - trial.cost))
        return mended

    def _pace(self) -> Pace:
        done, budget = len(self._rounds), self._budget
        if done < _CAREFUL_ROUNDS and budget.is_ample(_CAREFUL_BUILDS - done):
            return Pace.CAREFUL
        if done < _FIRM_ROUNDS and budget.fits_repairs(_FIRM_BUILDS):
            return Pace.FIRM
        if done < _BROAD_ROUNDS and budget.fits_repairs(_BROAD_BUILDS):
            return Pace.BROAD
        return Pace.LAST

    def _build(self, chosen: BuildSettings) -> Proposals[Trial[Any] | None]:
        # With nothing saved so far, one more round is worth ending a little late.
        fits = not self._is_extra and self._budget.fits_repairs(
            1, may_be_late=not self._climb.settings
        )
        if not (fits or self._has_time_for(chosen)):
            self.is_late = True
            return None
        self._chosen = chosen
        return (yield chosen.settings())

    def _has_time_for(self, chosen: BuildSettings) -> bool:
        return has_time_for(chosen, self._climb.unit, self._budget, is_extra=self._is_extra)


def has_time_for(
    chosen: BuildSettings, unit: build_unit.BuildUnit, budget: Budget, *, is_extra: bool
) -> bool:
    """A trial that an earlier run stored takes none, and one that only links takes little."""
    builds = 1 if unit.needs_build(chosen) or not is_extra else 0
    return bool(unit.stored(chosen)) or budget.fits_flags(builds, is_extra=is_extra)


def _cause(failure: str) -> str:
    """A failed command's status, and the first error that it printed."""
    first, *lines = failure.splitlines()
    error = next((line for line in lines if _ERROR.search(line)), "")
    status = first.partition(". ")[0].rstrip(":.")
    return f"{status}: {error.strip()[:300]}" if error else f"{status}."
