"""Finds the build flags that make the binaries smallest, with a whole build for each trial."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from compiler_opt import progress, results
from compiler_opt.builds import build_run
from compiler_opt.guards import guarded_build, meaning
from compiler_opt.guards.comparison import Repair
from compiler_opt.plans import build_flags, index
from compiler_opt.plans import scope as scopes
from compiler_opt.shrinking import configuration, repairs, trial_builds, workshop
from compiler_opt.shrinking import reach as reaches
from compiler_opt.size import linked

# These seldom lose, so one build tries them all. Only if that fails is each tried by itself.
_USUAL = (("Os",), ("lld",), ("sections", "gc-sections"), ("icf",), ("merge-strings",))
# They can bring out undefined behaviour, which no guard sees.
_NEED_TESTS = {"lld": "another linker", "lto": "LTO", "thin-lto": "LTO"}
# Trials that seldom change the plan start only within this share of the budget.
_SHARE_FOR_EXTRAS = 0.35
_RISKY = [name for name, flag in build_flags.CATALOGUE.items() if flag.risk]
_CAREFUL_ROUNDS = 8  # Of repairs. After so many, whole files are left alone.


def risk(name: str, allowed: Collection[str], has_tests: bool) -> str:
    """Why a flag needs --allow, if it does and has none."""
    if name in allowed or name == "lld" and not {"lto", "thin-lto"}.isdisjoint(allowed):
        return ""
    if name in _NEED_TESTS and not has_tests:
        return f"Or give a --test_command: {_NEED_TESTS[name]} can bring out undefined behaviour."
    return str(build_flags.CATALOGUE[name].risk)


def terms_of(
    flags: Sequence[str], made: set[Repair], accepted: Collection[str]
) -> guarded_build.Terms:
    """For a plan that has only flags."""
    catalogue = build_flags.CATALOGUE
    changes_code = any(catalogue[name].compile for name in flags if name != "sections")
    hidden = [meaning.NOT_EXPORTED] if "hidden-visibility" in flags else []
    return guarded_build.Terms(made, {*accepted, *hidden}, changes_code)


def stored_terms(plan: index.Index, build: guarded_build.GuardedBuild) -> guarded_build.Terms:
    """For any plan, in a build that may have changed since."""
    made = reaches.repairs_of(plan.scope, build.shipped.run.compiles)
    terms = terms_of(plan.flags, made, plan.scope.accepted if plan.scope else ())
    return terms._replace(changes_code=terms.changes_code or plan.has_rules)


class FlagSearch:
    """Keeps the `best` flags with their `repairs` and `footprint`, and a row for each trial.

    The tree must be built as shipped. The budget runs from `started` to `deadline`.
    """

    def __init__(
        self,
        builds: trial_builds.TrialBuilds,
        reach: reaches.Reach,
        memory: workshop.Trials,
        allowed: Collection[str],
        started: float,
        deadline: float,
    ) -> None:
        self._builds, self._reach, self._memory, self._allowed = builds, reach, memory, allowed
        self._deadline = deadline
        self._extras_end = started + _SHARE_FOR_EXTRAS * (deadline - started)
        self._shipped = configuration.of(reach)
        self._accepted: list[str] = []  # Violations by flags that the user allowed.
        self.best: tuple[str, ...] = ()
        self.repairs: set[Repair] = set()
        self.footprint = builds.footprint()
        self.rows: list[results.FlagTrial] = []

    @property
    def scope(self) -> scopes.Scope:
        return self._reach.scope(self.repairs, self._accepted)

    @property
    def terms(self) -> guarded_build.Terms:
        return terms_of(self.best, self.repairs, self._accepted)

    def run(self) -> None:
        """Each step adds to the best so far."""
        parts = [part for part in map(self._new, _USUAL) if part]
        if "Oz" in self._shipped.present:
            parts = [part for part in parts if part != ("Os",)]
        free = [
            part for part in parts if not self._bar(part) and not self._risk(self._with_lld(part))
        ]
        if len(free) > 1 and self._try([name for part in free for name in part], is_quiet=True):
            parts = [part for part in parts if part not in free]
        for names in (*parts, ["Oz"], ["lto"]):
            self._try(names)
        lost = [row["names"] for row in self.rows if row["outcome"] == "no gain"]
        if ["Oz"] in lost and ["lto"] in lost:  # LTO inlines too much at -Os, and less at -Oz.
            self._try(["Oz", "lto"])
        if self._has("lto") or self._has("thin-lto"):
            self._try(["no-lto"], is_extra="lto" in self.best)
        self._try(["thin-lto"], is_extra=True)
        self._try(["Os" if self._has("Oz") else "Oz"], is_extra=True)
        for name in sorted(_RISKY, key=lambda name: name not in self._allowed):
            self._try([name], is_extra=name not in self._allowed)

    def _has(self, name: str) -> bool:
        return name in build_flags.combined(self._shipped.present, self.best)

    def _new(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if not self._has(name))

    def _with_lld(self, names: Sequence[str]) -> tuple[str, ...]:
        is_needed = not build_flags.NEED_LLD.isdisjoint(names) and "lld" not in names
        return self._new(["lld", *names] if is_needed else names)

    def _bar(self, names: Sequence[str]) -> str:
        """Why some flags cannot be tried, if they cannot."""
        failed = [row["names"] for row in self.rows if row["outcome"] in ("broke", "refused")]
        reasons = [
            self._shipped.barred.get(name, "") for name in names if name not in self._allowed
        ]
        if "lld" in self._with_lld(names) and "lld" not in names:
            if ["lld"] in failed or self._bar(["lld"]):
                reasons.append("it needs lld as the linker")
        return next(filter(None, reasons), "")

    def _risk(self, names: Sequence[str]) -> str:
        has_tests = bool(self._builds.user.test_command)
        return next(filter(None, (risk(n, self._allowed, has_tests) for n in names[::-1])), "")

    def _try(self, names: Sequence[str], *, is_extra: bool = False, is_quiet: bool = False) -> bool:
        """Whether the flags are now among the best. If not, `is_quiet` leaves no row."""
        if not (names := self._new(names)):
            return False
        row = self._judge(names, self._extras_end if is_extra else self._deadline, is_quiet)
        if row["outcome"] == "used" or not is_quiet:
            self.rows = [
                earlier
                for earlier in self.rows
                if earlier["names"] != row["names"] or earlier["outcome"] == "used"
            ] + [row]
            progress.say(f"  {describe(row)}")
        return row["outcome"] == "used"

    def _judge(self, names: Sequence[str], end: float, is_quiet: bool) -> results.FlagTrial:
        def row(outcome: Any, reason: str = "", saved: int | None = None) -> results.FlagTrial:
            shown = self._with_lld(names) if outcome == "not allowed" else names
            shown = names if {"lto", "thin-lto"} & {*names} else shown
            return {
                "names": [*shown],
                "flags": build_flags.describe(shown),
                "outcome": outcome,
                "saved": saved,
                "reason": reason,
                "repairs": trial["rounds"] if outcome == "used" else [],
            }

        flags = build_flags.combined(self.best, self._with_lld(names))
        flags = tuple(name for name in flags if name not in self._shipped.present)
        risky = self._risk(self._with_lld(names))
        if reason := self._bar(names):
            return row("not tried", f"{reason}. {self._risk(names)}".strip())
        start = [sorted(map(list, self.repairs)), self._accepted, bool(risky), is_quiet]
        trial: Any = self._memory.get(flags, start)
        if trial is None:
            if not self._has_time(end):
                return row("not tried", f"there was no time. {risky}".strip())
            try:
                trial = self._trial(names, flags, is_estimate=bool(risky), may_repair=not is_quiet)
            except build_run.BuildError as error:
                return row("broke", f"{_cause(str(error))} {risky}".strip())
            if not trial["is_cut_short"]:
                self._memory.put(flags, start, trial)
        saved = self._saved(trial["size"])
        if risky or self._saved(trial["unrepaired"]) <= 0:
            return row("not allowed" if risky else "no gain", risky, saved)
        if violations := trial["violations"]:
            more = f", and {len(violations) - 1} more" if violations[1:] else ""
            late = " There was no time to repair that." if trial["is_cut_short"] else ""
            return row("refused", f"{violations[0]}{more}.{late}", self._saved(trial["unrepaired"]))
        if trial["tested"]:
            return row("broke", _cause(trial["tested"]), saved)
        used = row("used", " ".join(build_flags.CATALOGUE[n].risk for n in names).strip(), saved)
        self.best, self.footprint, self._accepted = flags, trial["size"], trial["accepted"]
        self.repairs = {Repair(*repair) for repair in trial["repairs"]}
        return used

    def _has_time(self, end: float) -> bool:
        """For one more build, and for the last, which the plan that wins needs."""
        builds = self._builds
        return time.monotonic() + 2 * builds.full_seconds + builds.test_seconds <= end

    def _trial(
        self, names: Sequence[str], flags: Sequence[str], *, is_estimate: bool, may_repair: bool
    ) -> dict[str, Any]:
        """Builds, and repairs and builds again, until the guards hold or nothing is saved."""
        builds, made, accepted = self._builds, set(self.repairs), list(self._accepted)
        # --allow overrules a guard only for a flag that needs no --allow in itself.
        overrules = all(
            n in self._allowed and not risk(n, (), False) for n in names if n != "sections"
        )
        overrules &= not set(names).isdisjoint(self._allowed)
        fixed = set(map(build_flags.group_of, names)) if overrules else set()
        repairer = repairs.Repairer(self._reach, flags, fixed)
        trial: dict[str, Any] = {
            "rounds": [],
            "violations": [],
            "tested": "",
            "is_cut_short": False,
        }
        if foreseen := repairer.foreseen(made):
            made |= foreseen.keys()
            trial["rounds"].append({"changes": repairer.describe(foreseen), "cost": 0})
        while True:
            path, rounds = builds.plan_of(flags, self._reach.scope(made)), trial["rounds"]
            built = builds.with_flags(flags, path, ", repaired" if "size" in trial else "")
            size = builds.footprint()
            if "size" in trial:
                rounds[-1]["cost"] = linked.flashed(size) - linked.flashed(trial["size"])
            trial = {"unrepaired": size, **trial, "size": size}
            if is_estimate or self._saved(size) <= 0:
                built.discard()
                break
            violations = builds.violations(built, terms_of(flags, made, accepted))
            built.discard()
            is_hurried = len(rounds) >= _CAREFUL_ROUNDS
            chosen, hopeless = repairer.choose(violations, made, is_hurried=is_hurried)
            if overrules:
                accepted += map(str, hopeless)
                violations = [violation for violation in violations if violation not in hopeless]
            if not violations:
                trial |= {"violations": [], "tested": builds.user.confirmed_failure(path) or ""}
                break
            trial["violations"] = trial["violations"] or list(dict.fromkeys(map(str, violations)))
            if not chosen or not may_repair:
                break
            if not self._has_time(self._deadline):
                trial["is_cut_short"] = True
                break
            made |= chosen.keys()
            rounds.append({"changes": repairer.describe(chosen), "cost": 0})
        return trial | {"repairs": sorted(map(list, made)), "accepted": accepted}

    def _saved(self, size: results.Footprint) -> int:
        return linked.flashed(self.footprint) - linked.flashed(size)


def _cause(failure: str) -> str:
    """A failed command's status, and the first error that it printed."""
    first, *lines = failure.splitlines()
    error = next((line for line in lines if re.search(r"\berror\b", line, re.I)), "")
    status = first.partition(". ")[0].rstrip(":.")
    return f"{status}: {error.strip()[:300]}" if error else f"{status}."


def describe(row: results.FlagTrial) -> str:
    """A trial in one line."""
    saved, allow = row["saved"] or 0, " ".join(f"--allow {name}" for name in row["names"])
    would = f"would {'save' if saved >= 0 else 'add'} {abs(saved):,} bytes"
    outcome = {
        "used": f"saves {saved:,} bytes.",
        "no gain": f"{would}.",
        "broke": "dropped, since",
        "refused": f"{would}, and is refused, since",
        "not allowed": f"{would} with {allow}.",
        "not tried": "not tried, since",
    }[row["outcome"]]
    return f"{row['flags']}: {outcome} {row['reason']}".rstrip()
