"""The move that searches gcc's options, builds with them, and takes out those that do harm."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, records, results
from compiler_opt.binary.atoms import base_name
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import demangle, process
from compiler_opt.shrink.flags import build_unit, speed_constraint
from compiler_opt.shrink.flags.budget import Budget
from compiler_opt.shrink.flags.build_parts import BuildParts
from compiler_opt.shrink.flags.trial_builds import TrialBuilds
from compiler_opt.shrink.gcc_search import choices, search, units
from compiler_opt.shrink.gcc_search.choices import Care, Choices, State
from compiler_opt.shrink.guards import stack, turns
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.plan import gcc_options, index
from compiler_opt.shrink.plan import scope as scopes
from compiler_opt.shrink.search.climb import Proposals, Trial

_BUILDS_TO_CONFIRM = 1.5  # A build after a repair compiles little.
_BUILDS_FOR_TWO_ROUNDS, _FIRST_ROUND = 20, 0.4
_MOST_REPAIRS, _SHARE_WORTH_A_BUILD = 8, 0.005
_OF_FRAMES, _BUILDS_AFTER_MENDING = (stack.GUARD, turns.GUARD), 2
_Setting = tuple[Choices, str]


class SpeedOptions(NamedTuple):
    """`earlier` is the scope of the plan to go on from, and `key` stands for the shipped build."""

    workers: int
    plan_path: str
    earlier: scopes.Scope | None
    key: str


class _Stored(msgspec.Struct):
    key: str
    states: dict[str, State]  # By the first key of each unit.


class GccStep:
    """Made once the build flags are settled. Raises CannotSeeError."""

    def __init__(
        self,
        climb: build_unit.BuildClimb,
        builds: TrialBuilds,
        reach: BuildParts,
        budget: Budget,
        wanted: SpeedOptions,
        scratch: str,
    ) -> None:
        self._climb, self._builds, self._budget, self._start = climb, builds, budget, climb.best
        self._path = os.path.join(wanted.plan_path, index.SEARCH_STATE, "gcc.json")
        self._key = identity.fingerprint(wanted.key, sorted(map(str, climb.settings)))
        built, scope = climb.unit.run_with(climb.best), climb.unit.scope(climb.best)
        known, limits = builds.known(built), builds.limits
        is_hosted = all(built.side(output).image.is_hosted for output in reach.named)
        allowance = limits.stack_allowance(0, is_hosted, by_rules=True) / 2
        self._care = Care(
            {*known.placed, *known.replaceable},
            known.recursive,
            builds.keep,
            limits.enabled,
            allowance if limits.enabled else float("inf"),
            _SHARE_WORTH_A_BUILD * climb.measurement.size.flashed,
        )
        steps = _open_compiles(reach, climb.best.flags, scope)
        parts = units.of(steps, built, reach.named, scratch, wanted.workers)
        for unit in () if builds.is_tested else parts:
            # It gives variables other neighbours, and that alone has broken a real firmware.
            unit.barred.add(gcc_options.SHARED_DATA)
        stored = self._stored()
        states = (stored.get(unit.keys[0]) or _state_from(wanted.earlier, unit) for unit in parts)
        self._units = [Choices(u, self._care, s) for u, s in zip(parts, states, strict=True)]
        self._search = search.Search(self._units, wanted.workers)
        self.refusals: list[results.RefusedRule] = []

    def _stored(self) -> dict[str, State]:
        """A damaged record costs only the trials that it would have spared."""
        try:
            record = files.read_json(self._path, errors.PlanError)
            stored = records.convert(record, _Stored, self._path, errors.PlanError)
            for state in stored.states.values():
                gcc_options.checked(choices.words_of(state.kept))
        except (errors.PlanError, ValueError):
            return {}
        return stored.states if stored.key == self._key else {}

    def _store(self) -> None:
        states = {each.unit.keys[0]: each.state for each in self._units}
        files.write_json(self._path, msgspec.to_builtins(_Stored(self._key, states)))

    def proposals(self, seconds: float) -> Proposals[None]:
        """If there is time, the guards have a say half way, and the search learns from that."""
        build = self._budget.checked_build
        end = time.monotonic() + seconds - _BUILDS_TO_CONFIRM * build
        halfway = [end - (1 - _FIRST_ROUND) * seconds] * (seconds > _BUILDS_FOR_TWO_ROUNDS * build)
        for deadline in (*halfway, end):
            left = max(deadline - time.monotonic(), 0)
            progress.say(f"Searching gcc's options, for up to {left:.0f} s{self._budget.status()}")
            try:
                self._search.run(deadline, self._say_progress)
            finally:
                self._store()
            yield from self._confirm()
            self._store()
        for name, reason in list(self._search.failures.items())[:1]:
            progress.say(f"warning: {name} gets no options, since on its own {reason}")

    def _say_progress(self) -> None:
        count, saved = (sum(getattr(u, key) for u in self._units) for key in ("compiles", "saved"))
        progress.say(f"  {count:,} trials have found about {saved:,} bytes{self._budget.status()}")

    @property
    def _kept(self) -> list[_Setting]:
        return [(each, setting) for each in self._units for setting in each.state.kept]

    def _with(self, settings: Sequence[_Setting]) -> build_unit.BuildSettings:
        by_unit = collections.defaultdict(list)
        for each, setting in settings:
            by_unit[each.unit].append(setting)
        by_key = (unit.options_by_key(choices.words_of(own)) for unit, own in by_unit.items())
        pairs = (pair for options in by_key for pair in options.items() if pair[1])
        return self._start._replace(options=frozenset(pairs))

    def _confirm(self) -> Proposals[None]:
        """Builds with what is kept, and takes settings out until that passes."""
        before = self._climb.cost
        for attempt in range(_MOST_REPAIRS + 1):
            if (chosen := self._with(self._kept)) == self._climb.best:
                break
            trial = yield chosen.settings()
            if not (faults := _faults(trial) if trial.error or trial.gain > 0 else ()):
                break
            progress.say(f"  With those options, {str(faults[0]).strip()}")
            is_late = attempt > 0 and not self._has_time or attempt + 2 >= _MOST_REPAIRS
            if not is_late and self._mend(faults):
                continue
            blamed = [(each, self._nearest(each, is_late=is_late)) for each in faults]
            if not any(settings for _, settings in blamed):
                blamed = [(faults[0], (yield from self._bisect(faults[0], is_late=is_late)))]
            for violation, settings in blamed:
                self._care.fragile.update(violation.functions)
                for each, setting in settings:
                    self._refuse(each, setting, violation)
        self._budget.saved += int(before - self._climb.cost)

    def _mend(self, faults: Sequence[Violation]) -> bool:
        """Whether rules have made the frames at fault smaller, so that the options may stay."""
        names = {name for each in faults if each.guard in _OF_FRAMES for name in each.functions}
        deadline = self._budget.deadline - _BUILDS_AFTER_MENDING * self._budget.checked_build
        started = (each for each in self._units if each.open and each.has(names))
        try:
            return sum(each.mend(names, deadline) for each in started) > 0
        except process.ToolError:
            return False

    @property
    def _has_time(self) -> bool:
        return self._budget.fits_flags(1, is_extra=False)

    def _nearest(self, violation: Violation, *, is_late: bool) -> list[_Setting]:
        """The settings that a violation points to. With little time left, all that it may."""
        names, every = {violation.name, *violation.functions} - {""}, self._kept
        touching = [(each, s) for each, s in every if names & each.state.kept[s].touched]
        rules = [(each, s) for each, s in every if base_name(s.partition("=")[2]) in names]
        beside = [
            (each, setting)
            for each, setting in every
            if setting in gcc_options.OPTIONS and not violation.units.isdisjoint(each.unit.keys)
        ]
        shared = [pair for pair in beside if pair[1] == gcc_options.SHARED_DATA]
        return touching + rules + beside if is_late else touching or shared or rules or beside

    def _bisect(self, fault: Violation, *, is_late: bool) -> Proposals[list[_Setting]]:
        """The first option or pass with which the build fails, taking those that saved most first.

        If there is no time to find it, or if they are too slow only together, also all after it.
        """
        saved = collections.Counter[str]()
        for each, setting in self._kept:
            saved[_kind(setting)] += each.state.kept[setting].saved
        # One option is the usual cause, so the first build goes without only that.
        kinds = sorted(saved, key=lambda kind: (kind == gcc_options.SHARED_DATA, -saved[kind]))
        passing, failing = 0, len(kinds)
        while failing - passing > 1 and self._has_time:
            is_usual = kinds[failing - 1] == gcc_options.SHARED_DATA
            middle = failing - 1 if is_usual else (passing + failing) // 2
            some = [pair for pair in self._kept if _kind(pair[1]) in kinds[:middle]]
            if _faults((yield self._with(some).settings())):
                failing = middle
            else:
                passing = middle
        is_found = failing - passing == 1 and fault.guard != speed_constraint.GUARD and not is_late
        wrong = kinds[passing:failing] if is_found else kinds[passing:]
        return [pair for pair in self._kept if _kind(pair[1]) in wrong]

    def _refuse(self, each: Choices, setting: str, violation: Violation) -> None:
        if kept := each.state.kept.get(setting):
            where, reason = demangle.demangle(violation.name), violation.detail.partition(":\n")[0]
            about = violation.guard, where, reason, kept.saved, each.unit.name
            self.refusals.append(results.RefusedRule(choices.words_of([setting])[0], *about))
            each.state.refused.add(setting)
            each.drop([setting])

    def add_to(self, result: results.PlanResult) -> None:
        """Of the options that the climb has kept."""
        best = dict(self._climb.best.options)
        result.compiles += sum(each.compiles for each in self._units)
        result.refusals += self.refusals
        for each in self._units:
            words = [word for key in each.unit.keys for word in best.get(key, ())]
            saved = collections.Counter[str]()
            for setting in dict.fromkeys(choices.settings_of(words)):
                saved[_kind(setting)] += each.state.kept.get(setting, choices.Kept(0)).saved
                result.rules += setting not in gcc_options.OPTIONS
            result.options += [results.ChosenOption(*row, each.unit.name) for row in saved.items()]


def _faults(trial: Trial[Any]) -> Sequence[Violation]:
    return [Violation(build_unit.TESTS, "", trial.error)] if trial.error else trial.violations


def _kind(setting: str) -> str:
    """An option, or a rule less its function."""
    return setting if setting in gcc_options.OPTIONS else f"-fdisable-{setting.partition('=')[0]}"


def _open_compiles(reach: BuildParts, flags: Sequence[str], scope: scopes.Scope) -> list[Compile]:
    """Those of gcc's that may have options, each with the build flags that it gets."""
    steps = []
    for step in (step for step in reach.open_to("level") if step.gcc):
        source = index.look_up(scope.sources, step.source, step.output)
        if source and "level" not in source.without and scopes.level(step.words) != "-O0":
            steps.append(step._replace(words=(*step.words, *scopes.for_compile(flags, [source]))))
    return steps


def _state_from(earlier: scopes.Scope | None, unit: units.Unit) -> State:
    """With the options that an earlier plan gives to a unit, if that has the same gcc."""
    step, words = unit.steps[0], list[str]()
    source = earlier and index.look_up(earlier.sources, step.source, step.output)
    if earlier and source and source.gcc == step.gcc:
        binaries = (earlier.binary(os.path.basename(key)) for key in unit.keys)
        words = [word for each in (source, *binaries) if each for word in each.options]
    return State({setting: choices.Kept(0) for setting in choices.settings_of(words)})
