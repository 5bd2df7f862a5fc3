"""The move that finds the build flags, and repairs them. Each of its trials is a whole build."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from compiler_opt.base import progress, results
from compiler_opt.shrink.flags import budget as budgets
from compiler_opt.shrink.flags import (
    build_unit,
    configuration,
    repairs,
    speed_terms,
    trial_builds,
)
from compiler_opt.shrink.flags import reach as reaches
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.search.climb import Move, Proposals

# These seldom lose, so one build tries them all if the best guess has failed.
_USUAL = (("Os",), ("lld",), ("sections", "gc-sections"), ("icf",), ("merge-strings",))
_RISKY = [name for name, flag in build_flags.CATALOGUE.items() if flag.risk and flag.group != "lto"]
_BUILDS_ONE_BY_ONE, _BUILDS_TO_REPAIR = 8, 3
_MOST_OUT_OF_LTO = {False: 0.85, True: 0.3}  # By whether more files are likely to follow.
# Past either, whole files are left as they are shipped.
_CAREFUL_ROUNDS, _MANY_VIOLATIONS = 8, 25


class FlagSteps(Move):
    """Starts with the best guess. Each step adds to the best flags so far, and leaves a row."""

    def __init__(
        self,
        climb: build_unit.BuildClimb,
        builds: trial_builds.TrialBuilds,
        reach: reaches.Reach,
        budget: budgets.Budget,
    ) -> None:
        self._climb, self._builds, self._reach, self._budget = climb, builds, reach, budget
        self._speed, self._allowed = climb.unit.speed, climb.consent.allowed
        self._shipped = configuration.of(reach, has_hot_list=bool(self._speed))
        self.rows: list[results.FlagTrial] = []
        # Whether a trial has broken guards, and many of them, as in a program full of recursions.
        self._broke_any = self._broke_many = False
        self._steps = self._all_steps()

    def turn(self, rival: float) -> Proposals[None]:
        return self._steps

    def _all_steps(self) -> Proposals[None]:
        """In order of the bytes that each is expected to save in a second."""
        own = self._shipped.guess
        if not (yield from self._guess()):
            yield from self._one_by_one()
        for name in own:
            is_extra = name == "frame-pointer"  # Attributes can do as much, function by function.
            if not (is_extra and self._broke_many):
                yield from self._try([name], is_extra=is_extra, may_repair=not is_extra)
        for name in (name for name in (*_RISKY, "thin-lto") if name in self._allowed):
            yield from self._try([name])
        if self._speed:
            yield from self._shorten_hot_list(self._speed)
        elif self._has("lto") or self._has("thin-lto"):
            yield from self._try(["no-lto"], is_extra=True)
        if not (self._speed and self._has("Oz")):
            yield from self._try(["Os" if self._has("Oz") else "Oz"], is_extra=True)
        # What the guess had to leave out, since it needs tests or is barred.
        for names in (["lto"], *_USUAL[1:]):
            if self._risk(self._new(names)) or self._bar(self._new(names)):
                # LTO usually saves more than the search does, so its estimate is no extra.
                yield from self._try(names, is_extra=names != ["lto"])
        if not self._broke_many and not self._speed and not self._risk(["thin-lto"]):
            yield from self._try(["thin-lto"], is_extra=True)
        for name in (name for name in _RISKY if name not in self._allowed):
            yield from self._try([name], is_extra=True)

    def _shorten_hot_list(self, speed: speed_terms.SpeedTerms) -> Proposals[None]:
        """For as long as the limit is met."""
        rows = [row for row in self.rows if _is_used(row) and {"Os", "Oz"} & {*row.names}]
        while rows and (best := self._climb.best).rung >= 0:
            if (rung := speed.next_rung(best.rung, 1)) is None:
                return
            if not self._can_try(chosen := best._replace(rung=rung), is_extra=True):
                return
            trial = yield chosen.settings()
            if self._climb.best != chosen:
                return
            rows[-1].saved = (rows[-1].saved or 0) + int(trial.gain)
            self._budget.saved += int(trial.gain)

    def _free(self, parts: Iterable[Sequence[str]]) -> list[str]:
        """The flags of those parts that are new, and need nothing from the user."""
        new = (part for part in map(self._new, parts) if not self._bar(part))
        return [name for part in new if not self._risk(part) for name in part]

    def _guess(self) -> Proposals[bool]:
        """Whether it won. A failure leaves no row, since it does not show the flag at fault."""
        usual = self._free([["Oz"], *_USUAL[1:], ["lto"]])
        own = self._free([name] for name in self._shipped.guess)
        # Frame pointers usually deepen a recursion too much, and learning that costs a build.
        if "frame-pointer" in own and not self._budget.is_ample(2 * _BUILDS_ONE_BY_ONE):
            own = [] if self._builds.has_recursion() else own
        if not usual:
            return False
        row = yield from self._try(usual + own, is_quiet=True, may_repair=bool(self._speed))
        if not row or row.outcome != "refused" or self._speed:
            return _is_used(row)
        # One by one, the repairs are the least that will do. That takes many builds.
        if self._budget.is_ample(_BUILDS_ONE_BY_ONE) and not self._broke_many:
            return False
        row = yield from self._try(usual, is_quiet=True, may_repair=True)
        if row and row.outcome == "refused" and "lto" in usual and self._broke_many:
            self._note(_row(["lto"], "refused", row.reason))
            usual.remove("lto")
            row = yield from self._try(usual, is_quiet=True, may_repair=True)
        return _is_used(row)

    def _one_by_one(self) -> Proposals[None]:
        parts = [part for part in map(self._new, _USUAL) if part]
        if "Oz" in self._shipped.present:
            parts = [part for part in parts if part != ("Os",)]
        together = self._free(parts)
        if len(together) > 2 and _is_used((yield from self._try(together, is_quiet=True))):
            parts = [part for part in parts if part[0] not in together]
        for names in (*parts, ["Oz"], ["lto"]):
            if not self._risk(names) and not any(row.names == [*names] for row in self.rows):
                yield from self._try(names)
        lost = [row.names for row in self.rows if row.outcome == "no gain"]
        if ["Oz"] in lost and ["lto"] in lost:  # LTO inlines too much at -Os, and less at -Oz.
            yield from self._try(["Oz", "lto"])

    def _has(self, name: str) -> bool:
        return name in build_flags.combined(self._shipped.present, self._climb.best.flags)

    def _new(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if not self._has(name))

    def _with_lld(self, names: Sequence[str]) -> tuple[str, ...]:
        is_needed = not build_flags.NEED_LLD.isdisjoint(names) and "lld" not in names
        return self._new(["lld", *names] if is_needed else names)

    def _bar(self, names: Sequence[str]) -> str:
        """Why some flags cannot be tried, if they cannot."""
        failed = [row.names for row in self.rows if row.outcome in ("broke", "refused")]
        reasons = [
            self._shipped.barred.get(name, "") for name in names if name not in self._allowed
        ]
        if "lld" in self._with_lld(names) and "lld" not in names:
            if ["lld"] in failed or self._bar(["lld"]):
                reasons.append("it needs lld as the linker")
        if "virtual-function-elimination" in names and not self._has("lto"):
            reasons.append("it needs -flto=full")
        return next(filter(None, reasons), "")

    def _risk(self, names: Sequence[str]) -> str:
        return self._climb.consent.objection(self._with_lld(names))

    def _try(
        self,
        names: Sequence[str],
        *,
        is_extra: bool = False,
        is_quiet: bool = False,
        may_repair: bool | None = None,
    ) -> Proposals[results.FlagTrial | None]:
        """None if the build has the flags. If `is_quiet`, a failure leaves no trace."""
        if not (names := self._new(names)):
            return None
        may_repair = not is_quiet if may_repair is None else may_repair
        if reason := self._bar(names):
            row = _row(names, "not tried", f"{reason}. {self._risk(names)}")
        else:
            row = yield from self._repaired(names, is_extra, may_repair)
        if row.outcome == "used" or not is_quiet:
            self._note(row)
        return row

    def _note(self, row: results.FlagTrial) -> None:
        is_settled = row.outcome == "not tried" and any(o.names == row.names for o in self.rows)
        if is_settled or row in self.rows:
            return
        kept = (old for old in self.rows if old.names != row.names or old.outcome == "used")
        self.rows = [*kept, row]
        self._budget.saved += (row.saved or 0) if row.outcome == "used" else 0
        progress.say(f"  {describe(row)}")

    def _can_try(self, chosen: build_unit.BuildSettings, is_extra: bool) -> bool:
        """While nothing is saved yet, a repair of LTO leaves time for the flags that need none."""
        needs_spare = bool(chosen.repairs) and "lto" in chosen.flags and not self._climb.best.flags
        builds = _BUILDS_TO_REPAIR if needs_spare and self._broke_any else 1
        builds = builds if self._climb.unit.needs_build(chosen) or not is_extra else 0
        is_known = bool(self._climb.unit.stored(chosen))
        return is_known or self._budget.fits_flags(builds, is_extra=is_extra)

    def _repaired(
        self, names: Sequence[str], is_extra: bool, may_repair: bool
    ) -> Proposals[results.FlagTrial]:
        """Builds, and repairs and builds again, until the guards hold or nothing is saved."""
        best, risk = self._climb.best, self._risk(names)
        flags = build_flags.combined(best.flags, self._with_lld(names))
        flags = tuple(name for name in flags if name not in self._shipped.present)
        overrules = self._climb.consent.overrules_guards(names)
        fixed = set(map(build_flags.group_of, names)) if overrules else set()
        speed = self._speed
        hot, units = (speed.functions(best.rung), speed.hot.units) if speed else (set(), {})
        repairer = repairs.Repairer(self._reach, flags, fixed, units, hot)
        mends = repairer.foreseen(best.repairs)
        rounds = [results.RepairRound(repairer.describe(mends))] if mends else []
        chosen = best._replace(flags=flags, repairs=best.repairs.union(mends))
        if not self._can_try(chosen, is_extra):
            needs = f"It needs {_allowing(names)}. {risk}" if risk else ""
            return _row(names, "not tried", f"there was no time. {needs}")
        first = trial = yield chosen.settings()
        if risk and not trial.error:
            shown = names if {"lto", "thin-lto"} & {*names} else self._with_lld(names)
            return _row(shown, "not allowed", risk, trial.gain)
        refusal, late, is_hurried = list[str](), "", False
        while trial.gain > 0:
            if not trial.violations:
                risks = " ".join(build_flags.CATALOGUE[name].risk for name in names)
                return _row(names, "used", risks, trial.gain, rounds)
            if trial.violations[0].guard == build_unit.TESTS:
                return _row(names, "broke", _cause(trial.violations[0].detail), trial.gain)
            if speed and trial.violations[0].guard == speed_terms.GUARD:
                refusal = [str(trial.violations[0])]
                measured = self._climb.unit.speeds[chosen]
                if (rung := speed.wider(chosen.rung, measured)) is None:
                    break
                if not self._can_try(chosen := chosen._replace(rung=rung), is_extra):
                    late = " There was no time to try more hot functions."
                    break
                trial = yield chosen.settings()
                continue
            is_many = not speed and len({each.name for each in trial.violations}) > _MANY_VIOLATIONS
            self._broke_any = True
            self._broke_many |= is_many and "frame-pointer" not in flags
            is_hurried |= is_many or len(rounds) >= _CAREFUL_ROUNDS
            is_hurried |= not self._budget.fits_flags(_BUILDS_TO_REPAIR, is_extra=False)
            if (
                speed
                and is_hurried
                and (spent := repairs.of_functions(chosen.repairs - best.repairs))
            ):
                # They would keep the files that are left alone from being as they are shipped.
                chosen, trial, rounds = chosen._replace(repairs=chosen.repairs - spent), first, []
            mends, hopeless = repairer.choose(
                trial.violations, chosen.repairs, is_hurried=is_hurried
            )
            accepted = chosen.accepted.union(map(str, hopeless) if overrules else ())
            unmet = (text for text in map(str, trial.violations) if text not in accepted)
            refusal = refusal or list(dict.fromkeys(unmet))
            if mends and not may_repair or not mends and not overrules:
                break
            chosen = chosen._replace(repairs=chosen.repairs.union(mends), accepted=accepted)
            most = _MOST_OUT_OF_LTO[self._broke_many]
            if "lto" in names and repairer.share_out_of_lto(chosen.repairs) > most:
                break
            if not self._can_try(chosen, is_extra):
                late = " There was no time to repair that."
                break
            before, trial = trial, (yield chosen.settings())
            if mends:
                rounds.append(
                    results.RepairRound(repairer.describe(mends), trial.cost - before.cost)
                )
        if trial.error:
            return _row(names, "broke", f"{_cause(trial.error)} {risk}")
        if not refusal:
            return _row(names, "no gain", "", trial.gain)
        more = f", and {len(refusal) - 1} more" if refusal[1:] else ""
        return _row(names, "refused", f"{refusal[0]}{more}.{late}", first.gain)


def _is_used(row: results.FlagTrial | None) -> bool:
    return row is not None and row.outcome == "used"


def _row(names: Sequence[str], outcome: Any, reason: str, *more: Any) -> results.FlagTrial:
    return results.FlagTrial([*names], build_flags.describe(names), outcome, reason.strip(), *more)


def _cause(failure: str) -> str:
    """A failed command's status, and the first error that it printed."""
    first, *lines = failure.splitlines()
    error = next((line for line in lines if re.search(r"\berror\b", line, re.I)), "")
    status = first.partition(". ")[0].rstrip(":.")
    return f"{status}: {error.strip()[:300]}" if error else f"{status}."


def _allowing(names: Sequence[str]) -> str:
    return " ".join(f"--allow {name}" for name in names)


def describe(row: results.FlagTrial) -> str:
    """A trial in one line."""
    saved, allow = row.saved or 0, _allowing(row.names)
    would = f"would {'save' if saved >= 0 else 'add'} {abs(saved):,} bytes"
    outcome = {
        "used": f"saves {saved:,} bytes.",
        "no gain": f"{would}.",
        "broke": "dropped, since",
        "refused": f"{would}, and is refused, since" if row.saved else "refused, since",
        "not allowed": f"{would} with {allow}.",
        "not tried": "not tried, since",
    }[row.outcome]
    return f"{row.flags}: {outcome} {row.reason}".rstrip()
