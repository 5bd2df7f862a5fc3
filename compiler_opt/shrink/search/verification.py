"""Checks a plan with the user's build, the guards and the tests, and finds the rules at fault."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.builds import build_run, user_build
from compiler_opt.llvm import demangle
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.search import plan_directory


class Baseline(NamedTuple):
    """A build, which has just run with all of the plan but its rules.

    Later runs get `variables`, and one that passes with the whole plan is handed to `passed`.
    """

    build: guarded_build.GuardedBuild
    terms: guarded_build.Terms
    variables: Mapping[str, str] | None = None
    passed: Callable[[guarded_build.Built], None] = guarded_build.Built.discard


def baseline(
    user: user_build.UserBuild, scratch: str, limits: Guards, keep: Sequence[str]
) -> Baseline:
    """Builds and tests without a plan. A failure here is not ours to mend."""
    build = guarded_build.GuardedBuild(user, scratch, limits, keep)
    try:
        build.start()
    except build_run.BuildError as error:
        raise errors.Error(f"without any plan, {error}") from None
    if failure := user.test(None):
        raise errors.Error(f"without any plan, {failure}")
    build.read_shipped()
    return Baseline(build, guarded_build.Terms(without_rules=build.shipped))


def build_until_passing(
    plain: Baseline,
    directory: plan_directory.PlanDirectory,
    refuse: Callable[[Sequence[Violation]], None],
    drop: Callable[[str], None],
) -> None:
    """Leaves the binaries built with the plan.

    `refuse` takes out of it the rules that break guards, and `drop` those of one function.
    """
    build = plain.build

    def attempt(path: str, what: str, *, is_guarded: bool) -> tuple[str | None, list[Violation]]:
        try:
            built = build.build(path, f"with {what}", plain.variables if is_guarded else None)
        except build_run.BuildError as error:
            return str(error), []
        violations = build.violations(built, plain.terms) if is_guarded else []
        failure = None if violations else build.user.confirmed_failure(path)
        if is_guarded and not failure and not violations:
            plain.passed(built)
        else:
            built.discard()
        return failure, violations

    while any(outcome := attempt(directory.path, "the plan", is_guarded=True)):
        failure, violations = outcome
        if not (symbols := directory.names()):
            raise errors.Error(f"with a plan that has no rules, {failure or violations[0]}")
        if violations:
            refuse(violations)
            continue
        progress.say(f"With the plan, {failure}\nLooking for the rule at fault.")
        passing, failing = 0, len(symbols)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            with tempfile.TemporaryDirectory(prefix="compiler-opt-") as part:
                directory.write_part(part, set(symbols[:middle]))
                what = f"the rules for {middle} of {len(symbols)} functions"
                if attempt(part, what, is_guarded=False)[0]:
                    failing = middle
                else:
                    passing = middle
        progress.say(f"Dropped the rule for {demangle.demangle(symbols[passing])}.")
        drop(symbols[passing])
