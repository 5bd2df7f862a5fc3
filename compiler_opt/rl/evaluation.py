"""Measures a policy against the heuristic, module by module."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.base import results
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data import corpus as corpora
from compiler_opt.rl import compilation_runner, costs, problem_runner
from compiler_opt.rl import workspace as workspaces


def _measure(
    runner: compilation_runner.CompilationRunner,
    file_paths: Sequence[str],
    policy_path: str,
    default: float | None,
    reward: str,
) -> tuple[float, float, list[float]]:
    """The two costs. If spills are the reward, those are the sizes, and the spill costs follow."""
    if reward == costs.SPILL_COST:
        assert isinstance(runner, problem_runner.ProblemRunner)
        advisors = None, runner.advisor(file_paths, policy_path)
        plain, steered = (runner.costs_by_function(file_paths, a, reward)[0] for a in advisors)
        return plain.size, steered.size, [sum(side.costs.values()) for side in (plain, steered)]
    run = functools.partial(compilation_runner.run, runner, file_paths, reward_only=True)
    return default or run("")[1], run(policy_path)[1], []


def evaluate(
    workspace: workspaces.LearningWorkspace,
    executor: executors.Executor,
    policy_path: str,
    modules: Sequence[corpora.Module] | None = None,
    *,
    lenient: bool = False,
) -> results.Evaluation:
    """Returns the result as it is stored.

    A module that fails is left out of the totals. Unless `lenient`, too many are an error.
    """
    directory, runner = workspace.checked_policy(policy_path), workspace.runner()
    modules = workspace.corpus.largest_first() if modules is None else modules
    rows: list[results.ModuleSizes] = []
    reward, spills = workspace.collecting.reward, []
    with (
        workspace.default_costs() as sizes,
        fan_out.FanOut(executor, "evaluate", len(modules)) as stage,
    ):
        # The collector stores 0 for a module with no decisions, where its true size is wanted.
        tasks = (
            (
                (module.name, key := workspace.key(module)),
                functools.partial(
                    _measure, runner, module.file_paths, directory, sizes.get(key), reward
                ),
            )
            for module in modules
        )
        for (name, module_key), (default, size, spilled) in stage.run(
            tasks, name=lambda pair: pair[0]
        ):
            sizes.put(module_key, default)
            spills.append(spilled)
            rows.append({"name": name, "default_size": default, "policy_size": size})
    if not lenient:
        stage.check(workspace.compiling.max_failure_share)
        if not rows:
            raise errors.Error("no module could be evaluated.")
    result: results.Evaluation = {
        "format_version": results.FORMAT_VERSION,
        "kind": "evaluation",
        "counts": "linked" if workspace.is_linked else "object",
        "measured": True,
        "default_size": sum(row["default_size"] for row in rows),
        "policy_size": sum(row["policy_size"] for row in rows),
        "modules": sorted(rows, key=lambda row: row["name"]),
        "failures": stage.failures,
        "settings": {**workspace.describe(), "policy": policy_path},
    }
    if any(spills):
        result["default_spill_cost"], result["policy_spill_cost"] = map(
            sum, zip(*spills, strict=True)
        )
    return result


def totals(result: results.Evaluation) -> tuple[float, float]:
    """What a result rewards, by default and under the policy: spill costs, or else sizes."""
    return (
        result.get("default_spill_cost", result["default_size"]),
        result.get("policy_spill_cost", result["policy_size"]),
    )
