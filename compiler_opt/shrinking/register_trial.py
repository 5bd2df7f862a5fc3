"""Measures the builtin priority policy on top of a plan.

It stays out of the plan, since it needs the launcher, and plan.cmake must give the tested binary.
"""

from __future__ import annotations

import dataclasses

from compiler_opt import errors, results
from compiler_opt.policies import loading
from compiler_opt.problems import support
from compiler_opt.shrinking import builds as user_builds
from compiler_opt.size import linked

BUILDS = 2.5  # What it costs, in plain builds: the launcher compiles each file twice.
_VARIABLES = {"COMPILER_OPT_POLICY": loading.BUILTIN_PRIORITY}


def run(builds: user_builds.Builds, plan_path: str, size: int) -> results.PolicyTrial:
    """`size` is the text and data under the plan alone. Leaves the tree as the trial built it."""
    policy = loading.load(loading.BUILTIN_PRIORITY)
    try:
        loading.check(policy, support.of(builds.compiler, policy.problem))
        builds.with_plan(plan_path, "with the plan and a policy for registers", _VARIABLES)
    except errors.Error as error:
        return failed(str(error).partition("\n")[0])
    saved = size - linked.flashed(builds.footprint())
    user = dataclasses.replace(builds.user, environment={**builds.user.environment, **_VARIABLES})
    if saved > 0 and (failure := user.test(plan_path)):
        return failed(failure.partition("\n")[0].rstrip(":"))
    return {"policy": loading.BUILTIN_PRIORITY, "saved": saved, "reason": ""}


def failed(reason: str) -> results.PolicyTrial:
    return {"policy": loading.BUILTIN_PRIORITY, "saved": None, "reason": reason}


def describe(trial: results.PolicyTrial) -> str:
    """What the trial found, as a sentence for the user."""
    setting = f"COMPILER_OPT_POLICY={trial['policy']}"
    if trial["saved"] is None:
        return f"{setting} is not advised: {trial['reason'].rstrip('.')}."
    if trial["saved"] <= 0:
        return f"{setting} saves nothing more."
    return f"{setting} saves {trial['saved']:,} bytes more. Set it beside the launcher's plan."
