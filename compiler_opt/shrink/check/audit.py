"""Builds today's code under a plan, to see which rules still apply and which guards break."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.builds import interposer, overflow
from compiler_opt.compiling.setting import Settings
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.compiling.workspace import Workspace
from compiler_opt.shrink import verification
from compiler_opt.shrink.flags import plan_facts
from compiler_opt.shrink.guards import comparison, guarded_build
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import index
from compiler_opt.shrink.plan.plan import Plan
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import link_program, plan_parts, unit_climb


class Audit(NamedTuple):
    """The functions that have rules, as those that are still called there and the rest."""

    applying: set[str]
    stale: set[str]
    violations: list[screen.Violation]


def build_both_ways(
    build: guarded_build.GuardedBuild, plan: index.Index
) -> tuple[guarded_build.Built, list[comparison.Violation], screen.Known]:
    """Runs a build with its plan taken out, and then as it is given."""
    # The plan may be what makes it fit.
    build.start(
        {**interposer.EVERY_CLANG, "_COMPILER_OPT_WITHOUT_PLAN": "1", overflow.VARIABLE: "1"}
    )
    build.read_shipped()
    given = {
        name: os.environ.get(name, "") for name in ("COMPILER_OPT_PLAN", "COMPILER_OPT_POLICY")
    }
    built = build.build(None, "with the plan", given | verification.FOR_THE_TREE)
    violations = build.violations(built, plan_facts.stored(plan, build))
    is_seen = all(each.guard != guarded_build.CANNOT_SEE for each in violations)
    return built, violations, build.known(built) if is_seen and plan.has_rules else screen.Known()


def audit(
    workspace: Workspace,
    executor: executors.Executor,
    plan: Plan,
    binaries: Sequence[str],
    guarding: Guards,
    known: screen.Known,
) -> Audit:
    """Writes nothing. The corpus must have the plan's build flags."""
    names = set(map(index.binary_name, binaries))
    parts = [p for p in plan.parts if not p.entry.lto or index.unversioned(p.entry.object) in names]
    plan, scope = Plan(plan.head, parts), plan.head.scope
    placed = plan_parts.place(plan, workspace.corpus).modules
    program = link_program.program_for(workspace, binaries)
    program.compile_plain(executor)
    hot = scope.hot_functions if scope else set()
    program.install_guards(guarding, plan.head.keep, known._replace(hot=hot))
    tasks = {
        name: functools.partial(_try, program.job(name), settings)
        for name in program.targets
        if (settings := program.planned(name, placed).settings)
    }
    with fan_out.FanOut(executor, "check the plan", len(tasks)) as stage:
        outcomes = dict(stage.run(tasks.items(), name=str))
    if stage.failures or program.failures:
        raise errors.Error("some modules could not be compiled, so the guards were not checked.")
    applying = set[str]().union(*(called for called, _ in outcomes.values()))
    named = {key.function for key in plan.settings} - {""}
    violations = [violation for name in tasks for violation in outcomes[name][1]]
    return Audit(applying, named - applying, violations)


def _try(job: unit_climb.Job, settings: Settings) -> tuple[set[str], list[screen.Violation]]:
    climb = unit_climb.UnitClimb(job)
    sides = (code := climb.compile(settings), job.state.code)
    called = {call.callee for side in sides for calls in side.calls.values() for call in calls}
    present = {
        key.function for key in settings if key.function in called or key.changes in code.frames
    }
    return present, climb.violations(settings, code)
