"""Compiles today's code under a plan, to see which rules still apply and which guards break."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.execution import executors, fan_out
from compiler_opt.guards import screen
from compiler_opt.guards import settings as guard_settings
from compiler_opt.llvm.options import is_option
from compiler_opt.plans import index
from compiler_opt.plans.rules import BEFORE
from compiler_opt.rl import workspace as workspaces
from compiler_opt.tuning import flips, link_program, plan_directory, trials
from compiler_opt.tuning import program as programs


class Audit(NamedTuple):
    """The functions that have rules, as those that are still called there and the rest."""

    applying: set[str]
    stale: set[str]
    violations: list[screen.Violation]


def audit(
    workspace: workspaces.Workspace,
    executor: executors.Executor,
    plan_path: str,
    binaries: Sequence[str],
    guarding: guard_settings.Guards,
    known: screen.Known,
) -> Audit:
    """Writes nothing. The corpus must have the plan's build flags."""
    found, names = index.read(plan_path), set(map(os.path.basename, binaries))
    found = found._replace(links=[entry for entry in found.links if entry.object in names])
    contents = plan_directory.read(plan_path, found, workspace.corpus)
    program: programs.Program
    if links := link_program.chosen_links(workspace.corpus, binaries):
        program = link_program.LinkProgram(workspace, executor, links)
    else:
        program = programs.Program(workspace, executor, binaries)
    program.install_guards(guarding, found.keep, known)
    tasks = {
        name: functools.partial(_try, program.job(name), rules)
        for name in program.targets
        if (rules := program.planned(name, contents.modules).rules)
    }
    with fan_out.FanOut(executor, "check the plan", len(tasks)) as stage:
        outcomes = dict(stage.run(tasks.items(), name=str))
    if stage.failures or program.failures:
        raise errors.Error("some modules could not be compiled, so the guards were not checked.")
    applying = set[str]().union(*(called for called, _ in outcomes.values()))
    named = {key for part in contents.stored for key in part.rules if not is_option(key)}
    violations = [violation for name in tasks for violation in outcomes[name][1]]
    return Audit(applying, named - applying, violations)


def _try(job: trials.ModuleJob, rules: flips.Rules) -> tuple[set[str], list[screen.Violation]]:
    runner = trials.TrialRunner(job)
    code = runner.compile(rules)
    sides = (code, job.state.code)
    called = {call.callee for side in sides for calls in side.calls.values() for call in calls}
    return {key.removeprefix(BEFORE) for key in rules} & called, runner.violations(code)
