"""Simple rules to compare a policy with. A learner that does not beat them has learned little.

Each is written out as a policy in Python, and so is compiled with as a user's would be.
"""

from __future__ import annotations

import functools
import os
import random

from compiler_opt.base import files
from compiler_opt.compiling.workers import executors
from compiler_opt.policies.inputs import Inputs
from compiler_opt.problems import inlining
from compiler_opt.problems.problem import Problem
from compiler_opt.rl import evaluation
from compiler_opt.rl.workspace import LearningWorkspace

_MOST_CONSTANTS, _MODULES_TO_TUNE_ON = 8, 32
_USERS, _COSTS = (1, 2, 3, 5), (15, 30, 60, 120, 240, 480)
_RULE = """def decide(features):
    is_cheap = features["callee_users"] <= {} and features["cost_estimate"] < {}
    return features["inlining_default"] or is_cheap
"""
# Seeded by the features, so that a module gets the same answers in any worker.
_RANDOM = """import random
def decide(features):
    return random.Random(repr(features)).choice({})
"""


def write(
    workspace: LearningWorkspace, executor: executors.Executor, directory: str, seed: int
) -> dict[str, str]:
    """Writes the baselines of a workspace's problem, and returns each one's path by its label."""

    def stored(source: str) -> str:
        path = os.path.join(directory, f"baseline_{len(os.listdir(directory))}.py")
        files.write_atomically(path, source.encode())
        return path

    paths = {label: stored(source) for label, source in _untuned(workspace.problem).items()}
    if workspace.problem.name == inlining.INLINING.name and workspace.support.has_default:
        modules = workspace.corpus.largest_first()
        sample = random.Random(seed).sample(modules, min(len(modules), _MODULES_TO_TUNE_ON))

        @functools.cache
        def growth(point: tuple[int, int]) -> float:
            rule = stored(_RULE.format(_USERS[point[0]], _COSTS[point[1]]))
            result = evaluation.evaluate(workspace, executor, rule, sample, lenient=True)
            return result["policy_size"] - result["default_size"]

        best = (1, 3)
        while (better := min(_around(best), key=growth)) != best:
            best = better
        users, cost = _USERS[best[0]], _COSTS[best[1]]
        paths[f"tuned rule (users <= {users}, cost < {cost})"] = stored(_RULE.format(users, cost))
    return paths


def _around(point: tuple[int, int]) -> list[tuple[int, int]]:
    """A point of the grid, which comes first so that it wins a tie, and its neighbours."""
    row, column = point
    near = [point, (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    return [(r, c) for r, c in near if 0 <= r < len(_USERS) and 0 <= c < len(_COSTS)]


def _untuned(problem: Problem) -> dict[str, str]:
    """The source of each, by its label."""
    if mask := problem.mask_feature:
        return {"random": _RANDOM.format(f"features[{mask!r}].nonzero()[0].tolist()")}
    advice = [problem.advice(action) for action in range(Inputs((), problem=problem).actions)]
    labels = ["never", "always"] if len(advice) == 2 else [f"always {each}" for each in advice]
    sources = {
        label: f"def decide(features):\n    return {each!r}\n"
        for label, each in zip(labels, advice, strict=True)
        if len(advice) <= _MOST_CONSTANTS
    }
    return sources | {"random": _RANDOM.format(advice)}
