"""The move that finds the build flags: which to attempt, and in which order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from compiler_opt.base import progress
from compiler_opt.base.results import FlagTrial, Outcome
from compiler_opt.shrink.flags import (
    attempt,
    build_unit,
    configuration,
    repairs,
    rows,
    speed_constraint,
)
from compiler_opt.shrink.flags.budget import Budget
from compiler_opt.shrink.flags.build_parts import BuildParts
from compiler_opt.shrink.flags.trial_builds import TrialBuilds
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.search.climb import Move, Proposals

# These seldom lose, and change no function's code.
_FOR_THE_LINK = (("lld",), ("sections", "gc-sections"), ("icf",), ("merge-strings",))
_LEAST_FOR_LTO = 0.01  # The share of a program that its repairs commonly cost.
_BUILDS_TO_WEIGH_LTO = 6  # Two, and some rounds of repairs.
_RISKY = [name for name, flag in build_flags.CATALOGUE.items() if flag.risk and flag.group != "lto"]


class FlagSteps(Move):
    """Starts with the best guess. Each step adds to the best flags so far, and leaves a row."""

    def __init__(
        self, climb: build_unit.BuildClimb, builds: TrialBuilds, reach: BuildParts, budget: Budget
    ) -> None:
        self._climb, self._builds, self._reach, self._budget = climb, builds, reach, budget
        self._speed, self._allowed = climb.unit.speed, climb.consent.allowed
        self._shipped = configuration.of(reach, has_hot_list=bool(self._speed))
        self._unpriced = [n for n in _RISKY if n not in {*self._allowed, *self._shipped.present}]
        self.rows: list[FlagTrial] = []
        self._steps = self._all_steps()

    def turn(self, rival: float) -> Proposals[None]:
        return self._steps

    def _all_steps(self) -> Proposals[None]:
        """In order of the bytes that each is expected to save in a second."""
        if not (yield from self._guess()):
            yield from self._one_by_one()
        for name in self._shipped.guess:
            is_extra = name == "frame-pointer"  # Attributes can do as much, function by function.
            yield from self._try([name], is_extra=is_extra, may_repair=not is_extra)
        for name in (name for name in (*_RISKY, "thin-lto", "no-lto") if name in self._allowed):
            yield from self._try([name])
        if self._speed:
            yield from self._shorten_hot_list(self._speed)
        if not self._has_lto and not self._is_free(["lto"]):
            yield from self._try(["lto"])  # Its price is the user's most important question.
        yield from self._price_choices()
        yield from self._extras()

    def _price_choices(self) -> Proposals[None]:
        """They often cost more than all the search finds. A slow build prices them together."""
        budget, names = self._budget, [n for n in self._unpriced if n in build_flags.UNDO_CHOICES]
        if budget.fits_flags(len(names), is_extra=True) or not budget.is_ample(1):
            for name in names:
                yield from self._try([name], is_extra=True)
        else:
            yield from self._try(names)

    def _extras(self) -> Proposals[None]:
        """Trials that seldom win, and the prices of what needs consent."""
        if self._has_lto and not self._speed:
            yield from self._try(["no-lto"], is_extra=True)
        if not (self._speed and self._has("Oz")):
            yield from self._try(["Os" if self._has("Oz") else "Oz"], is_extra=True)
        for names in _FOR_THE_LINK:
            if not self._is_free(self._new(names)):
                yield from self._try(names, is_extra=True)
        if not self._speed and self._is_free(["thin-lto"]):
            yield from self._try(["thin-lto"], is_extra=True)
        for name in (name for name in self._unpriced if name not in build_flags.UNDO_CHOICES):
            yield from self._try([name], is_extra=True)

    def _guess(self) -> Proposals[bool]:
        """Whether it won. A failure leaves no row, since it does not show the flag at fault."""
        usual = self._free([["Oz"], *_FOR_THE_LINK, ["lto"]])
        own = self._free([name] for name in self._shipped.guess)
        if "frame-pointer" in own and self._builds.has_recursion():
            own.remove("frame-pointer")  # It would deepen nearly every turn by too much.
        if "lto" in usual and not (yield from self._is_lto_worth_repairs(usual)):
            usual.remove("lto")
        if self._climb.best.flags:  # One of those trials needed no repair.
            yield from self._try(usual)
            return True
        if usual and own:
            # The target's own flags are for whole files, so no repair of a function undoes them.
            row = yield from self._try(usual + own, is_quiet=True, may_repair=False)
            if not row or row.outcome is not Outcome.REFUSED:
                return _is_used(row)
        return _is_used((yield from self._try(usual, is_quiet=True)))

    def _is_lto_worth_repairs(self, usual: Sequence[str]) -> Proposals[bool]:
        """One file that is most of a program may gain little, and cannot leave LTO cheaply."""
        has_main_file = repairs.Repairer(self._reach, usual, ()).has_main_file
        if not has_main_file or not self._budget.is_ample(_BUILDS_TO_WEIGH_LTO):
            return True
        with_lto = yield from self._try(usual, is_quiet=True, may_repair=False)
        if not with_lto or with_lto.outcome is not Outcome.REFUSED:
            return True
        others = [name for name in usual if name != "lto"]
        without = yield from self._try(others, is_quiet=True, may_repair=False)
        gain = (with_lto.saved or 0) - (without and without.saved or 0)
        if gain > _LEAST_FOR_LTO * self._climb.measurement.size.flashed:
            return True
        reason = "one file is most of the program, and its repairs would likely cost more."
        self._note(rows.make(["lto"], Outcome.REFUSED, reason, gain))
        return False

    def _one_by_one(self) -> Proposals[None]:
        together = self._free(_FOR_THE_LINK)
        if len(together) > 2:
            yield from self._try(together, is_quiet=True)
        gentler = [] if "Oz" in self._shipped.present else [("Os",)]
        for names in (*gentler, *_FOR_THE_LINK, ("Oz",), ("lto",)):
            if not self._objection(self._new(names)):
                yield from self._try(names)
        lost = [row.names for row in self.rows if row.outcome is Outcome.NO_GAIN]
        if ["Oz"] in lost and ["lto"] in lost:  # LTO inlines too much at -Os, and less at -Oz.
            yield from self._try(["Oz", "lto"])

    def _shorten_hot_list(self, speed: speed_constraint.SpeedConstraint) -> Proposals[None]:
        """For as long as the limit is met."""
        levels = [row for row in self.rows if _is_used(row) and {"Os", "Oz"} & {*row.names}]
        while levels and (best := self._climb.best).hot_step >= 0:
            if (hot_step := speed.next_hot_step(best.hot_step, 1)) is None:
                return
            chosen = best._replace(hot_step=hot_step)
            if not attempt.has_time_for(chosen, self._climb.unit, self._budget, is_extra=True):
                return
            trial = yield chosen.settings()
            if self._climb.best != chosen:
                return
            levels[-1].saved = (levels[-1].saved or 0) + int(trial.gain)
            self._budget.saved += int(trial.gain)

    def _has(self, name: str) -> bool:
        return name in build_flags.combined(self._shipped.present & {name}, self._climb.best.flags)

    @property
    def _has_lto(self) -> bool:
        return any(map(self._has, build_flags.LTO))

    def _new(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if not self._has(name))

    def _with(self, names: Sequence[str]) -> tuple[str, ...]:
        """The plan's flags once some are added, with lld if those need it."""
        lld = [] if build_flags.NEED_LLD.isdisjoint(names) else ["lld"]
        flags = build_flags.combined(self._climb.best.flags, [*lld, *names])
        return tuple(name for name in flags if name not in self._shipped.present)

    def _objection(self, names: Sequence[str]) -> str:
        return self._climb.consent.objection(self._with(names))

    def _obstacle(self, names: Sequence[str]) -> str:
        """Why some flags cannot be tried at all, if they cannot."""
        failed = [r.names for r in self.rows if r.outcome in (Outcome.BROKE, Outcome.REFUSED)]
        reasons = [self._shipped.barred.get(name, "") for name in names]
        if "lld" in self._new(self._with(names)) and "lld" not in names:
            if ["lld"] in failed or "lld" in self._shipped.barred:
                reasons.append("it needs lld as the linker")
        if "virtual-function-elimination" in names:
            made = (*self._climb.best.repairs, *self._reach.choices)
            if not self._has("lto") or any(each.what == "lto" for each in made):
                reasons.append("it needs -flto=full in every file")
        return next(filter(None, reasons), "")

    def _is_free(self, names: Sequence[str]) -> bool:
        return not self._obstacle(names) and not self._objection(names)

    def _free(self, parts: Iterable[Sequence[str]]) -> list[str]:
        """The flags of those parts that are new, and need nothing from the user."""
        return [name for part in map(self._new, parts) if self._is_free(part) for name in part]

    def _try(
        self,
        names: Sequence[str],
        *,
        is_extra: bool = False,
        is_quiet: bool = False,
        may_repair: bool = True,
    ) -> Proposals[FlagTrial | None]:
        """None if the build has the flags. If `is_quiet`, a failure leaves no row."""
        if not (names := self._new(names)):
            return None
        if obstacle := self._obstacle(names):
            row = rows.make(names, Outcome.NOT_TRIED, f"{obstacle}.")
        else:
            flags = self._with(names)
            if build_flags.LTO.isdisjoint(names):  # To allow LTO is to allow the linker for it.
                names = [*self._new([n for n in flags if n == "lld" and n not in names]), *names]
            about = self._climb, self._reach, self._budget, names, flags
            trying = attempt.Attempt(*about, is_extra=is_extra)
            row = yield from trying.run(may_repair=may_repair)
            is_quiet &= not trying.is_late  # No time is left to find the flag at fault.
        if _is_used(row) or not is_quiet:
            self._note(row)
        return row

    def _note(self, row: FlagTrial) -> None:
        is_known = any(earlier.names == row.names for earlier in self.rows)
        if is_known and row.outcome is Outcome.NOT_TRIED or row in self.rows:
            return
        self.rows = [*(old for old in self.rows if old.names != row.names or _is_used(old)), row]
        self._budget.saved += (row.saved or 0) if _is_used(row) else 0
        progress.say(f"  {rows.describe(row)}")


def _is_used(row: FlagTrial | None) -> bool:
    return row is not None and row.outcome is Outcome.USED
