"""The user's build, run as it is shipped and then under one plan after another."""

from __future__ import annotations

import collections
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence

from compiler_opt import errors, progress, results
from compiler_opt.data.extract import build_run, link_records
from compiler_opt.llvm import objects, toolchain
from compiler_opt.llvm import options as llvm_options
from compiler_opt.plans import build_flags, plan, probe
from compiler_opt.shrinking import interposer
from compiler_opt.size import linked
from compiler_opt.tuning import user_build

# A plan can make a test spin. Tests get this many times as long as they took without one.
_TEST_PATIENCE, _LEAST_TEST_SECONDS = 10, 60


class BuildError(errors.Error):
    """The build failed under a plan."""


class Builds:
    """`scratch` must last as long as this. `tree` says how the last build differed, if it did."""

    def __init__(self, user: user_build.UserBuild, scratch: str) -> None:
        self.user, self.binaries, self._scratch = user, user.binaries, scratch
        self.tree = ""
        self.build_seconds = self.test_seconds = 0.0

    def start(self) -> None:
        """Builds and tests the project as it is shipped. Raises unless that can be shrunk."""
        witness = os.path.join(self._scratch, "plan.cmake-ran")
        self.shipped = self._run({"_COMPILER_OPT_WITNESS": witness}, "as shipped")
        self._check_shipped(has_plan=os.path.exists(witness))
        drivers = collections.Counter(step.words[0] for step in self.shipped.compiles)
        self.compiler = toolchain.inspect(drivers.most_common(1)[0][0])
        probe.require_rules(self.compiler)
        self._test_shipped()
        tools = [*drivers, *(link.linker for link in self.shipped.links)]
        self.user = dataclasses.replace(
            self.user,
            test_seconds=max(
                _TEST_PATIENCE * (self.test_seconds + self.build_seconds), _LEAST_TEST_SECONDS
            ),
            environment={
                **build_run.NO_CACHES,
                **interposer.environment(self.compiler.path, tools, self._scratch),
                "COMPILER_OPT_STRICT": "",
            },
        )

    def _check_shipped(self, has_plan: bool) -> None:
        run = self.shipped
        for path in self.binaries:
            if not os.path.isfile(path):
                raise errors.Error(f"--build_command did not make {path}. Correct --binary.")
        if not run.compiles and not run.untouched and not run.driver_jobs:
            raise errors.Error(
                "the build made its binary, but clang compiled nothing. If it uses gcc, configure "
                "it with CC=clang CXX=clang++: a plan is for clang 18 or newer. If it only linked, "
                f"{link_records.BUILD_AFRESH}"
            )
        self._check_recompiled(run)
        words = [*(step.words for step in run.compiles), *(link.arguments for link in run.links)]
        if has_plan or any(llvm_options.MARK in word for command in words for word in command):
            raise errors.Error(
                "the build has a plan already, so its size without one cannot be measured. Use "
                "another build directory, or take the plan out: cmake -UCMAKE_PROJECT_INCLUDE DIR."
            )
        for path in self.binaries:
            objects.sections(path)
            objects.image(path).require_symbols(path)

    def _check_recompiled(self, run: build_run.BuildRun) -> None:
        if 2 * len(run.compiles) <= len(self.shipped.compiles):
            raise errors.Error(
                f"--build_command recompiled {len(run.compiles) or 'nothing'}, so no flag could "
                f"take effect. It runs many times, so {link_records.BUILD_AFRESH}"
            )
        if run.untouched:
            raise errors.Error(
                f"--build_command left {run.untouched[0]} as it was. Correct --binary, or "
                f"{link_records.BUILD_AFRESH}"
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

    def plan_of(self, flags: Sequence[str]) -> str:
        """Writes a plan that has only build flags, and returns its path."""
        path = os.path.join(self._scratch, "+".join(["plan", *flags]))
        plan.Writer(path).write(self.compiler.version, [], [], [], flags)
        return path

    def environment(self, plan_path: str) -> dict[str, str]:
        """What makes the build use a plan."""
        return {**self.user.environment, "COMPILER_OPT_PLAN": os.path.abspath(plan_path)}

    def with_flags(self, flags: Sequence[str]) -> build_run.BuildRun:
        """Raises BuildError if the build fails."""
        run = self.with_plan(
            self.plan_of(flags), f"with {build_flags.describe(flags) or 'no flags'}"
        )
        wanted = {word for name in flags for word in build_flags.CATALOGUE[name].compile.split()}
        if not any(wanted <= set(step.words) for step in run.compiles):
            raise errors.Error(
                "the build's compiler did not get the flags that were to be tried, as happens with "
                "a static compiler or away from glibc. Put compiler-opt-cc in front of it, for "
                'compiles and for links: CC="compiler-opt-cc clang".'
            )
        return run

    def with_plan(
        self, path: str, what: str, variables: Mapping[str, str] | None = None
    ) -> build_run.BuildRun:
        """Likewise."""
        self.tree = what
        try:
            run = self._run({**self.environment(path), **(variables or {})}, what)
        except errors.CorpusError as error:
            raise BuildError(str(error)) from None
        self._check_recompiled(run)
        return run

    def _run(self, environment: dict[str, str], what: str) -> build_run.BuildRun:
        progress.say(f"Building {what}")
        started = time.monotonic()
        with build_run.scratch_directory() as scratch:
            run = build_run.run(self.user.command, self.binaries, scratch, environment)
        self.build_seconds = time.monotonic() - started
        return run

    def footprint(self) -> results.Footprint:
        """Of the binaries as they are now."""
        return linked.footprint(self.binaries, self.compiler.path)
