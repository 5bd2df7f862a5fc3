"""What policies save on projects that they were not trained on."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence
from typing import Any

from compiler_opt.policies import storage
from tools.benchmark import bench, packages

_MAX_CURVE_POINTS = 4
# Each section that trains, and its label.
RUNS = {
    "imitation": "imitation",
    "ppo": "PPO",
    "ppo_by_function": "PPO, rewards by function",
    "dqn": "DQN, rewards by function",
    "es": "evolution strategies",
}


def _savings(on: bench.Bench, chosen: Sequence[packages.Project]) -> dict[str, Any]:
    sizes: dict[str, tuple[int, ...]] = {}
    for checkout in on.checkouts(chosen):
        build = on.scratch(f"{checkout.name}-builtin")
        checkout.configure(build, launcher=True)
        checkout.build(build, {"COMPILER_OPT_POLICY": "builtin", "COMPILER_OPT_STRICT": "1"})
        result = on.evaluate(checkout.corpus, "builtin")
        sizes[checkout.name] = (
            *(result["default_size"], result["policy_size"]),
            *(checkout.linked_size(checkout.baseline), checkout.linked_size(build)),
        )
    cpp = [sizes[project.package] for project in chosen if project.language == "C++"]
    sizes["C++ together"] = tuple(map(sum, zip(*cpp, strict=True)))
    return {
        name: {"object": bench.percent(*row[:2]), "linked": bench.percent(*row[2:])}
        for name, row in sizes.items()
    }


def unseen(on: bench.Bench) -> dict[str, Any]:
    """Savings in % on projects left out of training and of every choice of settings. Object text
    is from `evaluate`; linked text from the project's own build under COMPILER_OPT_POLICY=builtin.
    """
    return _savings(on, packages.VALIDATION)


def validation(on: bench.Bench) -> dict[str, Any]:
    """As `unseen`, on the projects to choose settings by."""
    return _savings(on, packages.VALIDATION)


def curves(on: bench.Bench) -> dict[str, Any]:
    """[compiles spent, % of object text saved on four C++ projects that none was trained on] for
    the policies that were in turn the best of each algorithm's run."""
    cpp = on.checkouts(packages.named("ninja-build libjsoncpp unittest++ libsquish"))

    def saving(path: pathlib.Path) -> float:
        results = [on.evaluate(checkout.corpus, path) for checkout in cpp]
        return bench.percent(
            *(sum(result[key] for result in results) for key in ("default_size", "policy_size"))
        )

    figures: dict[str, Any] = {}
    for run in RUNS:
        bests = sorted((on.work / run / "earlier").iterdir())
        last, gaps = len(bests) - 1, _MAX_CURVE_POINTS - 1
        figures[run] = [
            [storage.load(str(path)).provenance["compiles"], saving(path)]
            for path in sorted({bests[last * point // gaps] for point in range(gaps + 1)})
        ]
    return figures
