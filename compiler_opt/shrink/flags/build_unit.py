"""The whole build as a unit. A stored trial holds while the shipped build is the same."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Set
from typing import NamedTuple

import msgspec

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, records, results
from compiler_opt.builds import build_run, user_build
from compiler_opt.compiling.kinds import BuildFlag
from compiler_opt.compiling.setting import ON, Scope, Setting, Settings
from compiler_opt.llvm import process
from compiler_opt.shrink.flags import (
    build_parts,
    plan_facts,
    repairs,
    speed_constraint,
    trial_builds,
)
from compiler_opt.shrink.flags.consent import Consent
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.repair import Repair
from compiler_opt.shrink.plan import build_flags, index
from compiler_opt.shrink.plan import scope as scopes
from compiler_opt.shrink.search import climb
from compiler_opt.shrink.speed import benchmark

TESTS, RISK = "tests", "risk"  # As guards.
# Raise it when a guard or a repair changes, so that no earlier verdict is taken for a new one.
_FORMAT_VERSION = 9


class _Repaired(Setting):
    kind = "repair"

    def __init__(self, repair: Repair) -> None:
        super().__init__(f"{repair.kind.name} {repair.target} {repair.what}", Scope.BUILD)
        self.repair = repair


class _GccOptions(Setting):
    kind = "gcc"

    def __init__(self, key: str, words: tuple[str, ...]) -> None:
        super().__init__(" ".join([key, *words]), Scope.BUILD)
        self.pair = key, words


class _Accepted(Setting):
    kind = "accepted"


class _HotStep(Setting):
    kind = "hot step"


class BuildSettings(NamedTuple):
    """Flags, the repairs to their scope, the violations that are overruled, and the hot list."""

    flags: tuple[str, ...] = ()
    repairs: frozenset[Repair] = frozenset()
    accepted: frozenset[str] = frozenset()
    hot_step: int = 0
    options: frozenset[tuple[str, tuple[str, ...]]] = frozenset()  # gcc's, by compile or link.

    @classmethod
    def of(cls, settings: Iterable[Setting]) -> BuildSettings:
        return cls(
            build_flags.combined((k.name for k in settings if isinstance(k, BuildFlag)), ()),
            frozenset(key.repair for key in settings if isinstance(key, _Repaired)),
            frozenset(key.name for key in settings if isinstance(key, _Accepted)),
            sum(int(key.name) for key in settings if isinstance(key, _HotStep)),
            frozenset(key.pair for key in settings if isinstance(key, _GccOptions)),
        )

    def settings(self) -> Settings:
        flags = (BuildFlag(name, Scope.BUILD) for name in self.flags)
        accepted = (_Accepted(text, Scope.BUILD) for text in self.accepted)
        hot_step = [_HotStep(str(self.hot_step), Scope.BUILD)] if self.hot_step else []
        options = (_GccOptions(*pair) for pair in self.options)
        return dict.fromkeys(
            [*flags, *map(_Repaired, self.repairs), *accepted, *hot_step, *options], ON
        )


class BuildMeasurement(msgspec.Struct):
    """The guards and the tests are None until they have run."""

    size: results.Footprint
    violations: list[Violation] | None = None
    test_failure: str | None = None


class BuildUnit:
    """`key` stands for all that a verdict depends on, other than the settings."""

    def __init__(
        self,
        builds: trial_builds.TrialBuilds,
        reach: build_parts.BuildParts,
        plan_path: str,
        key: str,
        speed: speed_constraint.SpeedConstraint | None = None,
    ) -> None:
        self.speed = speed
        # No speed is stored, since nothing shows that the benchmark's input is the same.
        self.speeds: dict[BuildSettings, results.SpeedTrial | None] = {}
        self._builds, self._reach, self._key = builds, reach, key
        self._directory = os.path.join(plan_path, index.SEARCH_STATE, "flags")
        self._tree: tuple[str, str, guarded_build.Built] | None = None  # Its record, plan and run.
        self._passed: tuple[BuildSettings, guarded_build.Built] | None = None  # The last that did.

    def repairs(self, chosen: BuildSettings) -> Set[Repair]:
        """With those that the hot list brings."""
        made = chosen.repairs
        every = self.speed.repairs(chosen.flags, made, chosen.hot_step) if self.speed else made
        return repairs.buildable(every, chosen.flags, self._reach)

    def scope(self, chosen: BuildSettings) -> scopes.Scope:
        scope = self._reach.scope(self.repairs(chosen), chosen.accepted, dict(chosen.options))
        return scope._replace(hot=self.speed.patterns) if self.speed else scope

    def _path(self, chosen: BuildSettings) -> str:
        made = sorted(map(str, [*self.repairs(chosen), *chosen.options]))
        name = identity.fingerprint(chosen.flags, made)[:24]
        return os.path.join(self._directory, f"{name}.json")

    def stored(self, chosen: BuildSettings) -> BuildMeasurement | None:
        if not os.path.lexists(path := self._path(chosen)):
            return None
        try:
            record = files.read_json(path, errors.PlanError)
            files.check_version(record, _FORMAT_VERSION, path, errors.PlanError)
            if record.get("digest") != identity.fingerprint(record.get("trial")):
                raise errors.PlanError(f"{path} is damaged.")
        except errors.PlanError as error:
            raise errors.PlanError(f"{error}\nDelete it to try those flags again.") from None
        if (record["format_version"], record.get("key")) != (_FORMAT_VERSION, self._key):
            return None
        return records.convert(record["trial"], BuildMeasurement, path, errors.PlanError)

    def _store(self, chosen: BuildSettings, measurement: BuildMeasurement) -> BuildMeasurement:
        trial = json.loads(json.dumps(records.plain(measurement)))
        head = {"format_version": _FORMAT_VERSION, "key": self._key}
        files.write_json(
            self._path(chosen), head | {"digest": identity.fingerprint(trial), "trial": trial}
        )
        return measurement

    def forget(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _build(self, chosen: BuildSettings) -> tuple[str, guarded_build.Built]:
        """Unless the tree is built so already."""
        if not self._tree or self._tree[0] != self._path(chosen):
            if self._tree and self._tree[2] is not self._base()[1]:
                self._tree[2].discard()
            self._tree, builds = None, self._builds
            plan = builds.plan_of(chosen.flags, self.scope(chosen))
            try:
                note = ", repaired" if chosen.repairs else ""
                note = " and gcc's options" if chosen.options else note
                built = builds.with_flags(chosen.flags, plan, note)
            except build_run.BuildError as error:
                if chosen == self._base()[0]:
                    raise user_build.ControlError(str(error)) from None
                self._build(self._base()[0])  # The flags are at fault only if this still works.
                raise
            self._tree = self._path(chosen), plan, built
        return self._tree[1:]

    def _base(self) -> tuple[BuildSettings, guarded_build.Built]:
        return self._passed or (BuildSettings(), self._builds.shipped)

    def run_with(self, chosen: BuildSettings) -> guarded_build.Built:
        """For settings that have passed. The tree may have been built with others since."""
        base, built = self._base()
        return built if chosen == base else self._build(chosen)[1]

    def whole_build(self, chosen: BuildSettings) -> guarded_build.Built:
        """A run that compiled everything, and after which the tree is as it left it."""
        if self._tree and self._tree[0] == self._path(chosen) and self._tree[2].is_whole:
            return self._tree[2]
        plan = self._builds.plan_of(chosen.flags, self.scope(chosen))
        return self._builds.build(plan, "with the best flags, to search on top of them", {})

    def needs_build(self, chosen: BuildSettings) -> bool:
        """And not only a link, to measure some flags."""
        base = self._base()[0]
        changed = {*base.flags} ^ {*chosen.flags}
        is_undone = not {*map(build_flags.group_of, base.flags)} <= {
            *map(build_flags.group_of, chosen.flags)
        }
        is_for_links = all(build_flags.CATALOGUE[name].linker for name in changed)
        is_same = chosen._replace(flags=(), accepted=base.accepted) == base._replace(flags=())
        return is_undone or not is_for_links or not is_same or not changed

    def _relinked(self, chosen: BuildSettings) -> results.Footprint:
        (base, built), scope = self._base(), self.scope(chosen)
        binaries = {output: scope.binary(os.path.basename(output)) for output in self._reach.named}
        flags = {
            output: [name for name in binary.flags(chosen.flags) if name not in base.flags]
            for output, binary in binaries.items()
            if binary
        }
        return self._builds.relinked(built, flags)

    def measure(self, settings: Settings, seconds: float | None = None) -> BuildMeasurement:
        if measurement := self.stored(chosen := BuildSettings.of(settings)):
            return measurement
        if not self.needs_build(chosen):
            with contextlib.suppress(process.ToolError, KeyError):  # The build will say why.
                return self._store(chosen, BuildMeasurement(self._relinked(chosen)))
        try:
            self._build(chosen)
        except build_run.BuildError as error:  # Not stored, since the machine may be at fault.
            raise climb.TrialError(str(error)) from None
        return self._store(chosen, BuildMeasurement(self._builds.footprint()))

    def violations(self, chosen: BuildSettings, measurement: BuildMeasurement) -> list[Violation]:
        """The tests run only if the guards hold, and the benchmark only if those pass."""
        if measurement.violations is None:
            told = plan_facts.of(chosen.flags, self.repairs(chosen), ())
            told = told._replace(changes_code=told.changes_code or bool(chosen.options))
            try:
                built = self._build(chosen)[1]
            except build_run.BuildError as error:  # Only its link had run.
                return [Violation(TESTS, "", str(error))]
            measurement.size = self._builds.footprint()
            measurement.violations = [
                v._replace(
                    units={*v.units}, remedies=[*map(set, v.remedies)], functions={*v.functions}
                )
                for v in self._builds.violations(built, told)
            ]
        broken = [each for each in measurement.violations if str(each) not in chosen.accepted]
        if not broken and measurement.test_failure is None:
            if failed := self._test(chosen):
                base = self._base()[0]
                user_build.confirm_blame(
                    failed, lambda: self._test(base), lambda: self._test(chosen)
                )
            measurement.test_failure = failed
        self._store(chosen, measurement)
        failure = measurement.test_failure
        broken = broken if broken or failure else self._too_slow(chosen)
        if not broken and not failure and self._tree and self._tree[0] == self._path(chosen):
            if self._passed and self._passed[1] is not self._tree[2]:
                self._passed[1].discard()
            self._passed = chosen, self._tree[2]
        return broken or ([Violation(TESTS, "", failure)] if failure else [])

    def _test(self, chosen: BuildSettings) -> str:
        return self._builds.user.test(self._build(chosen)[0]) or ""

    def _too_slow(self, chosen: BuildSettings) -> list[Violation]:
        if not (speed := self.speed) or not speed.limit:
            return []
        if chosen not in self.speeds:
            name = f"{' '.join(chosen.flags)}, with {len(speed.functions(chosen.hot_step))} hot"
            try:
                self._build(chosen)
                self.speeds[chosen] = trial = speed.judge(name)
            except (benchmark.BenchmarkError, build_run.BuildError) as error:
                return [Violation(TESTS, "", str(error))]
            progress.say(f"  It takes {speed.limit.describe(trial)}." if trial else "")
        keeps_code = not plan_facts.of(chosen.flags, frozenset(), ()).changes_code
        keeps_code &= not chosen.options
        is_cautious = keeps_code or speed.is_cautious(chosen.hot_step)
        fault = speed.fault(self.speeds[chosen], is_cautious=is_cautious)
        return [Violation(speed_constraint.GUARD, "it", fault)] if fault else []


class BuildClimb(climb.Climb[BuildMeasurement]):
    """Starts from the shipped build. Keeps no trial whose flags lack `consent`."""

    unit: BuildUnit

    def __init__(self, unit: BuildUnit, shipped: results.Footprint, consent: Consent) -> None:
        super().__init__(
            unit, lambda built: built.size.cost(shipped), {}, BuildMeasurement(shipped)
        )
        self.consent = consent

    @property
    def best(self) -> BuildSettings:
        return BuildSettings.of(self.settings)

    def violations(self, settings: Settings, measurement: BuildMeasurement) -> list[Violation]:
        chosen = BuildSettings.of(settings)
        if risk := self.consent.objection(chosen.flags):
            return [Violation(RISK, "", risk)]
        return self.unit.violations(chosen, measurement)
