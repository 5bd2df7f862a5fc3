"""Builds, guards and tests a plan, takes out the rules at fault, and picks the plan to publish."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, progress, results
from compiler_opt.binary import linked
from compiler_opt.builds import build_run, link_recorder, user_build
from compiler_opt.compiling.workers.executors import Executor
from compiler_opt.llvm import demangle, objects
from compiler_opt.shrink import publishing
from compiler_opt.shrink.flags import plan_facts
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.guarded_build import Built, GuardedBuild
from compiler_opt.shrink.plan import applied, index, plan
from compiler_opt.shrink.plan.plan import Plan
from compiler_opt.shrink.search import blame
from compiler_opt.shrink.search.rule_search import RuleSearch
from compiler_opt.shrink.search.settings import Tune

FOR_THE_TREE = {link_recorder.EXACT: "1"}  # For a build whose binaries the user is left with.
_SHARE_BEFORE, _SHARE_FOR_GUARDS = 0.55, 0.3  # Of a search's time.
_WORTH_A_BUILD = 16  # Bytes.


class Fault(NamedTuple):
    """What is wrong with a build, in words, and any guards that it breaks."""

    text: str
    violations: Sequence[Violation] = ()


class _WithoutRules(NamedTuple):
    """The run that a search started from, and what its binaries were."""

    built: Built
    digest: str
    cost: int
    exports: set[str]


class Verifier:
    """Runs the user's build under plans. It is made while the tree is built as shipped.

    `cost` weighs the binaries in the tree, and `slowness` says how those are too slow, if they are.
    `built` is the last run that passed. `is_late` says whether few more builds would fit.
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
        self._path, self._binaries = os.path.join(scratch, "candidate"), build.user.binaries
        self._shipped = linked.contents(self._binaries)
        self.is_late: Callable[[], bool] = bool
        self._searched: tuple[RuleSearch, _WithoutRules] | None = None
        self._in_tree: Plan | None = None  # The plan that the tree is built with, if that passed.

    def search(
        self, search: RuleSearch, executor: Executor, built: Built, seconds: float = math.inf
    ) -> None:
        """Runs a search on top of the run that the tree holds, and stores each round as a draft.

        If it has `seconds` for them too, builds let the guards judge it on the way.
        """
        plain = _WithoutRules(built, files.digest(*self._binaries), self._cost(), self._exports())
        due, for_guards = time.monotonic() + _SHARE_BEFORE * seconds, _SHARE_FOR_GUARDS * seconds
        # Only an ELF link can be read. Any other is guarded as it would be with no build.
        for _ in search.run(executor, self._build.known(built) if self._build.named else None):
            if time.monotonic() >= due and not search.is_interrupted:
                due = math.inf
                self._judge_early(search, built, time.monotonic() + for_guards)
            self._output.store_draft(search.plan)
        if search.is_interrupted:
            raise KeyboardInterrupt
        if math.isfinite(due):  # It has run out of trials.
            self._judge_early(search, built, time.monotonic() + for_guards)
        self._searched = search, plain

    def _judge_early(self, search: RuleSearch, plain: Built, deadline: float) -> None:
        """Blame is a guess, so it takes out much, and then puts back all that proves harmless."""

        def violations() -> Sequence[Violation]:
            built = self._run(search.plan, "the plan so far")
            try:
                return self._violations(built, plain)
            finally:
                built.discard()

        suspects: list[blame.Suspects] = []
        with contextlib.suppress(build_run.BuildError):  # The last build will find the cause.
            while search.plan.settings and time.monotonic() < deadline and (broken := violations()):
                suspects += search.refuse(broken)
            for each in sorted(suspects, key=lambda each: -each.worth):
                if each.worth >= _WORTH_A_BUILD and time.monotonic() < deadline:
                    search.put_back(each, lambda: not violations())
                else:
                    search.bar(each)

    def choose(self, head: index.Index, tuning: Tune, objection: str = "") -> Plan | None:
        """The plan to publish, or None if the earlier one stays. The tree is left built with it.

        `objection` says why the earlier plan's flags may not stay, however much they save.
        """
        earlier, earlier_cost = self._output.earlier, math.inf
        new = self._searched[0].plan if self._searched else Plan(head)
        if earlier.effect and earlier.effect != new.effect:
            earlier_cost = self._cost() if self.measure(earlier, "the earlier plan") else math.inf
        self.require(new := self._mend(*self._searched) if self._searched else new)
        if (gap := self._cost() - earlier_cost) > 0:
            if not (objection := objection or _objection_to_rules(earlier, head, tuning)):
                fault = self._fault(earlier, "the earlier plan")
                if not (objection := fault.text if fault else self._slowness("the earlier plan")):
                    return None
                self.require(new)  # If this fails too, the earlier plan was not at fault.
            self._output.set_aside(f"is {gap:,} bytes smaller, but {objection}")
        seen = applied.observe(self._path, self._binaries)
        self._in_tree = Plan(new.head._replace(**seen), new.parts)
        return self._in_tree

    def result(self) -> results.PlanResult:
        """That of the chosen plan, as far as the search and the binaries tell it."""
        result = results.PlanResult(0, 0)
        if self._searched:
            result, old, new = (
                self._searched[0].result(),
                self._searched[1].exports,
                self._exports(),
            )
            result.exports = results.Exports(sorted(old - new), sorted(new - old))
        result.measured, result.policy_size = True, self._build.user.size()
        result.sections = linked.section_rows(self._shipped, linked.contents(self._binaries))
        return result

    def _exports(self) -> set[str]:
        return {name for path in self._binaries for name in objects.symbol_table(path).exported}

    def _mend(self, search: RuleSearch, plain: _WithoutRules) -> Plan:
        """Takes rules out of a search's plan until it passes, and is worth having."""
        while (new := search.plan).settings:
            if (fault := self._fault(new, "the plan", plain.built)) and fault.violations:
                search.refuse(fault.violations, is_late=self.is_late())
            elif fault:
                search.drop(self._name_at_fault(new, fault.text))
            elif files.digest(*self._binaries) == plain.digest and search.saved:
                raise errors.Error(
                    "--build_command gave the same binary with the plan as without. It must "
                    "recompile everything (--clean-first), with compiler-opt-cc as its launcher, "
                    "and under LTO as that of its links too."
                )
            elif (added := self._cost() - plain.cost) > 0:
                progress.say(f"warning: the rules added {added} bytes, so the plan has none.")
                search.remove(lambda name, key: True)
            elif slowness := self._slowness("the plan"):
                progress.say(f"With its rules, {slowness}\nSo the plan goes without them.")
                search.remove(lambda name, key: True)
            else:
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

    def _violations(self, built: Built, without_rules: Built | None) -> list[Violation]:
        told = plan_facts.stored(index.read(self._path), self._build)
        return self._build.violations(built, told._replace(without_rules=without_rules))

    def _fault(self, wanted: Plan, what: str, without_rules: Built | None = None) -> Fault | None:
        try:
            built = self._run(wanted, what, FOR_THE_TREE)
        except build_run.BuildError as error:
            return Fault(str(error))
        violations = self._violations(built, without_rules)
        if failure := f"{violations[0]}." if violations else self._build.user.test(self._path):
            built.discard()
            return Fault(failure, violations)
        self._in_tree, self.built = wanted, built
        return None


def _objection_to_rules(earlier: Plan, head: index.Index, tuning: Tune) -> str:
    """Why an earlier plan's rules do what this run was told not to. Empty if they do not."""
    if added := {*head.keep} - {*earlier.head.keep}:
        return f"it does not keep {min(added)}."
    barred = [key for key in earlier.settings if key.changes and not tuning.attributes]
    barred += [key for key in earlier.settings if key.llvm_option and not tuning.llvm_options]
    return f"it has {min(barred).name}, which the settings now leave out." if barred else ""
