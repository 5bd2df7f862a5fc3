"""The user's build, run as it is shipped and then under one plan after another."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import tempfile
import time
from collections.abc import Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import progress, results
from compiler_opt.binary import image, linked
from compiler_opt.builds import build_run, interposer, object_cache, overflow, user_build
from compiler_opt.compiling import marks
from compiler_opt.llvm import gcc, lld, llvm_options, objects, toolchain
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import build_flags, index, plan, probe
from compiler_opt.shrink.plan import scope as scopes

# A plan can make a build or a test spin. Each gets this many times as long as it took without one.
_PATIENCE, _LEAST_SECONDS = 10, 30
_PATIENCE_WITHOUT_BINARY, _LEAST_SECONDS_WITHOUT_BINARY = 3, 10
_SLOWEST_OVER_MEAN = 3  # Of a build's compiles.


class TrialBuilds(guarded_build.GuardedBuild):
    """`tree` says how the last build differed from the shipped one, if it did.

    `full_seconds` is what a build takes that has to compile everything, and `busy_seconds` the
    part of that in which a processor is at work. `trial_seconds` guesses a search's trial.
    """

    def __init__(
        self, user: user_build.UserBuild, scratch: str, limits: Guards, keep: Sequence[str]
    ) -> None:
        super().__init__(user, scratch, limits, keep)
        self.binaries, self._plans = user.binaries, itertools.count()
        self._objects = os.path.join(scratch, "objects")
        self.tree, self.guard_seconds = "", 0.0
        self.is_tested = False  # Whether the tests run every named binary.
        self.allowed: Sequence[str] = ()
        self.full_seconds = self.busy_seconds = self.trial_seconds = self.test_seconds = 0.0

    def measure_shipped(self) -> None:
        """Builds and tests the project as it is shipped. Raises unless that can be shrunk."""
        witness = os.path.join(self._scratch, "plan.cmake-ran")
        run = self.start({"_COMPILER_OPT_WITNESS": witness, overflow.VARIABLE: "1"}).run
        self._check_shipped(has_plan=os.path.exists(witness))
        drivers = collections.Counter(step.words[0] for step in run.compiles)
        clangs = [name for name, _ in drivers.most_common() if not gcc.release(name)]
        self.compiler = toolchain.inspect([*clangs, *drivers][0])
        if clangs:
            probe.require_rules(self.compiler)
            self._note_other_lld()
        if too_large := self.shipped.overflow:
            self.tree = "against more memory than there is"
            progress.say(f"warning: {too_large}. Nothing is run until a plan makes it fit.")
            self._last_tests, self.user = (
                self.user,
                dataclasses.replace(self.user, test_command=None),
            )
        else:
            self._test_shipped()
        self.read_shipped()
        tools = [
            *drivers,
            *(link.linker if link.is_lld else link.gcc or link.linker for link in run.links),
            *(link.gcc for link in run.links if link.gcc and any(s.gcc for s in run.compiles)),
        ]
        variables = {
            **build_run.NO_CACHES,
            **interposer.for_tools(tools),
            "COMPILER_OPT_STRICT": "",
            overflow.VARIABLE: "1" if too_large else "",
        }
        self.user = dataclasses.replace(
            self.user,
            seconds=min(max(_PATIENCE * self.seconds, _LEAST_SECONDS), self.user.seconds),
            test_seconds=max(_PATIENCE * (self.test_seconds + self.seconds), _LEAST_SECONDS),
            environment={**self._interposing, **variables},
        )

    def _note_other_lld(self) -> None:
        linkers = {link.linker for link in self.shipped.run.links if link.is_lld}
        linkers = linkers or {toolchain.companion(self.compiler.path, "ld.lld") or "ld.lld"}
        for release in sorted(filter(None, {lld.release(lld.version(each)) for each in linkers})):
            if release.partition(".")[0] != str(self.compiler.release[0]):
                progress.say(
                    f"warning: lld {release} is of another release than {self.compiler.version}, "
                    "so LTO may fail or save less. Install the lld of that release."
                )

    def head(self, flags: Sequence[str], scope: scopes.Scope) -> index.Index:
        """A plan that has only build flags."""
        about = {"marks": self.takes_marks, "guards": self.limits.changes()}
        return index.Index(
            self.compiler.version, [], flags=flags, scope=scope, allowed=self.allowed, **about
        )

    def _check_shipped(self, has_plan: bool) -> None:
        run = self.shipped.run
        for path in self.binaries:
            if not os.path.isfile(path):
                raise errors.Error(f"--build_command did not make {path}. Correct --binary.")
        if not run.compiles and not run.untouched and not run.driver_jobs:
            raise errors.Error(
                "the build made its binary, but neither clang nor gcc was seen to compile. A gcc "
                "is seen only if it is linked with glibc, and the build keeps LD_PRELOAD. If the "
                f"build only linked, {build_run.BUILD_AFRESH}"
            )
        for step in run.compiles if all(step.gcc for step in run.compiles) else ():
            if int(step.gcc.partition(".")[0]) < gcc.OLDEST:
                raise errors.ToolchainError(
                    f"{step.words[0]} is gcc {step.gcc}, and a plan needs gcc {gcc.OLDEST} or "
                    "newer. Configure the build with such a gcc, or with clang."
                )
        self._check_recompiled(run, 0)
        words = [*(step.words for step in run.compiles), *(link.command for link in run.links)]
        if has_plan or any(
            llvm_options.MARK in word or "/marks/flags-" in word or f",{marks.SYMBOL}" in word
            for command in words
            for word in command
        ):
            raise errors.Error(
                "the build has a plan already, so its size without one cannot be measured. Use "
                "another build directory, or take the plan out: cmake -UCMAKE_PROJECT_INCLUDE DIR."
            )
        for path in self.binaries:
            objects.sections(path)
            objects.symbol_table(path).require_symbols(path)

    def _check_recompiled(self, run: build_run.BuildRun, spared: int) -> None:
        if 2 * (len(run.compiles) + spared) <= len(self.shipped.run.compiles):
            raise errors.Error(
                f"--build_command recompiled {len(run.compiles) or 'nothing'}, so no flag could "
                f"take effect. It runs many times, so {build_run.BUILD_AFRESH}"
            )
        if run.untouched:
            raise errors.Error(
                f"--build_command left {run.untouched[0]} as it was. Correct --binary, or "
                f"{build_run.BUILD_AFRESH}"
            )

    def _test_shipped(self) -> None:
        if not self.user.test_command:
            progress.say("warning: with no --test_command, nothing will run the smaller program.")
            return
        progress.say(f"Testing as shipped, twice: {self.user.test_command}")
        started = time.monotonic()
        failures = [self.user.test(None), self.user.test(None)]
        self.test_seconds = (time.monotonic() - started) / 2
        if all(failures):
            raise errors.Error(f"the tests must pass as shipped, and {failures[0]}")
        if failure := failures[0] or failures[1]:
            raise user_build.FlakyTestError(failure)
        self._find_what_tests_run(self.user)

    def test_once_it_fits(self) -> None:
        """For the plan in the tree, where the shipped binary was too large to be run."""
        started = time.monotonic()
        if failure := self._last_tests.test(None):
            raise errors.Error(
                f"with the plan the binary fits, but {failure}\nThe tests cannot run without a "
                "plan, so nothing shows whether it is at fault. Find out why they fail."
            )
        self.test_seconds = time.monotonic() - started
        if self._last_tests.test_command:
            self._find_what_tests_run(self._last_tests)

    def _find_what_tests_run(self, user: user_build.UserBuild) -> None:
        seconds = _PATIENCE_WITHOUT_BINARY * self.test_seconds + _LEAST_SECONDS_WITHOUT_BINARY
        unused = [path for path in self.binaries if not user.runs(path, seconds)]
        self.is_tested = not unused
        if unused:
            progress.say(
                f"warning: --test_command passes even if {os.path.basename(unused[0])} cannot be "
                "run, so the plan will not count as tested. Make it run that very file, without "
                "building it anew."
            )

    def plan_of(self, flags: Sequence[str], scope: scopes.Scope) -> str:
        """Writes a plan that has only build flags, and returns its path."""
        path = os.path.join(self._scratch, f"plan{next(self._plans)}")
        plan.write(path, plan.Plan(self.head(flags, scope)))
        return path

    def with_flags(self, flags: Sequence[str], path: str, note: str = "") -> guarded_build.Built:
        """Under a plan from `plan_of`. Raises BuildError if the build fails."""
        built = self.build(path, f"with {build_flags.describe(flags) or 'no more flags'}{note}")
        if not self._was_steered:
            raise errors.Error(
                "the build's compiler did not get the flags that were to be tried, as happens with "
                "a static compiler or away from glibc. Put compiler-opt-cc in front of it, for "
                'compiles and for links: CC="compiler-opt-cc clang".'
            )
        return built

    def build(
        self, plan_path: str | None, what: str, variables: Mapping[str, str] | None = None
    ) -> guarded_build.Built:
        """Spares the compiles that it can, unless `variables` are given."""
        cache = {object_cache.VARIABLE: self._objects} if plan_path else {}
        self.tree, used = what if plan_path else self.tree, sum(os.times()[2:4])
        object_cache.take_log(self._objects)
        built = super().build(plan_path, what, cache if variables is None else variables)
        self._was_steered, spared = object_cache.take_log(self._objects)
        if plan_path:
            self._check_recompiled(built.run, spared)
        built.is_whole = not spared
        if not spared:
            self.full_seconds = self.seconds
            self.busy_seconds = min(sum(os.times()[2:4]) - used, self.seconds)
            links = [each.link.seconds for each in built.links.values()]
            share = min(_SLOWEST_OVER_MEAN / max(len(built.run.compiles), 1), 1)
            self.trial_seconds = max([share * self.busy_seconds, *links])
        return built

    def violations(
        self, trial: guarded_build.Built, facts: guarded_build.PlanFacts
    ) -> list[Violation]:
        started = time.monotonic()
        violations = super().violations(trial, facts)
        self.guard_seconds = time.monotonic() - started
        return violations

    def relinked(
        self, built: guarded_build.Built, flags: Mapping[str, Sequence[str]]
    ) -> results.Footprint:
        """Of a run's binaries, with more flags for some of their links. Raises ToolError."""
        names = dict.fromkeys(name for names in flags.values() for name in names)
        progress.say(
            f"Linking with {build_flags.describe(names) or 'no more flags'}{self.status()}"
        )
        with tempfile.TemporaryDirectory(dir=self._scratch) as directory:
            paths = []
            for output in filter(None, self.named.values()):
                link, words = built.links[output].link, build_flags.for_lld(flags.get(output, ()))
                place, seconds = tempfile.mkdtemp(dir=directory), self.user.seconds
                paths.append(link.relink(words, place, seconds) if words else link.file("binary"))
            return linked.footprint(paths, self.compiler.path)

    def has_recursion(self) -> bool:
        """As shipped. One that cannot be read may have."""
        try:
            return bool(self.known(None).recursive)
        except image.CannotSeeError:
            return True

    def footprint(self) -> results.Footprint:
        """Of the binaries as they are now."""
        return linked.footprint(self.binaries, self.compiler.path)
