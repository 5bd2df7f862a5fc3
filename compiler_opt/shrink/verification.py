"""Builds, guards and tests a plan, takes out the rules at fault, and picks the plan to publish."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, progress, results
from compiler_opt.builds import build_run, link_recorder, user_build
from compiler_opt.llvm import demangle, objects
from compiler_opt.shrink import publishing
from compiler_opt.shrink.flags import terms
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.guarded_build import Built, GuardedBuild
from compiler_opt.shrink.plan import applied, index, plan
from compiler_opt.shrink.plan.plan import Plan
from compiler_opt.shrink.search.rule_search import RuleSearch
from compiler_opt.shrink.search.settings import Tune

FOR_THE_TREE = {link_recorder.EXACT: "1"}  # For a build whose binaries the user is left with.


class Fault(NamedTuple):
    """What is wrong with a build, in words, and any guards that it breaks."""

    text: str
    violations: Sequence[Violation] = ()


class Verifier:
    """Runs the user's build under plans. `built` is the last run that passed.

    `cost` weighs the binaries in the tree, and `slowness` says how those are too slow, if they are.
    """

    def __init__(
        self,
        build: GuardedBuild,
        output: publishing.Output,
        scratch: str,
        cost: Callable[[], int],
        slowness: Callable[[str], str] = lambda name: "",
    ) -> None:
        self._build, self._output, self._cost, self._slowness = build, output, cost, slowness
        self._path = os.path.join(scratch, "candidate")
        self._in_tree: Plan | None = None  # The plan that the tree is built with, if that passed.

    def choose(
        self, new: Plan, search: RuleSearch | None, without_rules: Built | None, objection: str
    ) -> Plan | None:
        """The plan to publish, or None if the earlier one stays. The tree is left built with it.

        With a `search`, the tree holds the run `without_rules`. `objection` says why the earlier
        plan may not stay, however small it is.
        """
        earlier, earlier_cost = self._output.earlier, math.inf
        binaries = self._build.user.binaries
        plain = (files.digest(*binaries), self._cost(), _exports(binaries)) if search else None
        if earlier.effect and earlier.effect != new.effect:
            earlier_cost = self._cost() if self.measure(earlier, "the earlier plan") else math.inf
        self.exports = results.Exports()
        if search and plain:
            new = self._mend(search, without_rules, *plain)
        self.require(new)
        if (gap := self._cost() - earlier_cost) > 0:
            if not objection:
                fault = self._fault(earlier, "the earlier plan")
                if not (objection := fault.text if fault else self._slowness("the earlier plan")):
                    return None
                self.require(new)  # If this fails too, the earlier plan was not at fault.
            self._output.set_aside(f"is {gap:,} bytes smaller, but {objection}")
        self._in_tree = Plan(new.head._replace(**applied.observe(self._path, binaries)), new.parts)
        return self._in_tree

    def _mend(
        self,
        search: RuleSearch,
        without_rules: Built | None,
        plain_digest: str,
        plain_cost: int,
        plain_exports: set[str],
    ) -> Plan:
        """Takes rules out of a search's plan until it passes, and is worth having."""
        binaries = self._build.user.binaries
        while (new := search.plan).settings:
            if (fault := self._fault(new, "the plan", without_rules)) and fault.violations:
                search.refuse(fault.violations)
            elif fault:
                search.drop(self._name_at_fault(new, fault.text))
            elif files.digest(*binaries) == plain_digest and search.saved:
                raise errors.Error(
                    "--build_command gave the same binary with the plan as without. It must "
                    "recompile everything (--clean-first), with compiler-opt-cc as its launcher, "
                    "and under LTO as that of its links too."
                )
            elif (added := self._cost() - plain_cost) > 0:
                progress.say(f"warning: the rules added {added} bytes, so the plan has none.")
                search.remove(lambda name, key: True)
            elif slowness := self._slowness("the plan"):
                progress.say(f"With its rules, {slowness}\nSo the plan goes without them.")
                search.remove(lambda name, key: True)
            else:
                now = _exports(binaries)
                self.exports.gone = sorted(plain_exports - now)
                self.exports.new = sorted(now - plain_exports)
                break
        self.require(new)  # Only now is it known that no rule was blamed for nothing.
        search.store_state()
        self._output.store_draft(new)
        return new

    def _name_at_fault(self, failed: Plan, failure: str) -> str:
        """A setting with which the build or its tests fail, and without which they pass."""
        progress.say(f"With the plan, {failure}\nLooking for the rule at fault.")
        names = failed.names()

        def failure_with(count: int) -> str:
            wanted, what = set(names[:count]), f"the rules for {count} of {len(names)} functions"
            try:
                self._run(failed.only(lambda key: key.name in wanted), what).discard()
            except build_run.BuildError as error:
                return str(error)
            return self._build.user.test(self._path) or ""

        passing, failing = 0, len(names)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if failure_with(middle) else (middle, failing)
        user_build.confirm_blame(
            failure, lambda: failure_with(passing), lambda: failure_with(failing)
        )
        progress.say(f"Dropped the rule for {demangle.demangle(names[passing])}.")
        return names[passing]

    def require(self, wanted: Plan) -> None:
        """Leaves the tree built with a plan whose settings have all passed before."""
        if wanted != self._in_tree:
            fault = self._fault(wanted, "the plan")
            if failure := fault.text if fault else self._slowness("the plan"):
                raise user_build.ControlError(failure)

    def measure(self, wanted: Plan, what: str) -> bool:
        """Builds with a plan only to weigh it. Returns whether that worked."""
        try:
            self._run(wanted, what).discard()
        except build_run.BuildError:
            return False
        return True

    def _run(self, wanted: Plan, what: str, variables: dict[str, str] | None = None) -> Built:
        self._in_tree = None
        plan.write(self._path, wanted)
        return self._build.build(self._path, f"with {what}", variables)

    def _fault(self, wanted: Plan, what: str, without_rules: Built | None = None) -> Fault | None:
        try:
            built = self._run(wanted, what, FOR_THE_TREE)
        except build_run.BuildError as error:
            return Fault(str(error))
        told = terms.stored(index.read(self._path), self._build)
        violations = self._build.violations(built, told._replace(without_rules=without_rules))
        if failure := f"{violations[0]}." if violations else self._build.user.test(self._path):
            built.discard()
            return Fault(failure, violations)
        self._in_tree, self.built = wanted, built
        return None


def objection_to(earlier: Plan, new: Plan, tuning: Tune) -> str:
    """Why an earlier plan's rules do what this run was told not to. Empty if they do not."""
    if added := {*new.head.keep} - {*earlier.head.keep}:
        return f"it does not keep {min(added)}."
    for key in sorted(earlier.settings):
        is_off = (
            not tuning.attributes if key.changes else key.llvm_option and not tuning.llvm_options
        )
        if is_off:
            return f"it has {key.name}, which the settings now leave out."
    return ""


def _exports(binaries: Sequence[str]) -> set[str]:
    return {name for path in binaries for name in objects.symbol_table(path).exported}
