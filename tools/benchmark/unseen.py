"""What policies save on projects that they were not trained on."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence
from typing import Any

from compiler_opt.policies import loading, storage
from tools.benchmark import bench, packages, projects, shipped

_MAX_CURVE_POINTS = 4
# Each section that trains, and its label.
RUNS = {
    "imitation": "imitation",
    "ppo": "PPO",
    "ppo_by_function": "PPO, rewards by function",
    "dqn": "DQN, rewards by function",
    "es": "evolution strategies",
}


def _saved(checkout: projects.Checkout, policies: Sequence[object]) -> list[float]:
    """Linked text saved by each policy in a project's own build, which must behave as before."""
    build, found = checkout.root / "rebuilt", list[float]()
    checkout.build_baseline()
    for policy in policies:
        if found and "-flto" in checkout.flags:  # A policy leaves the bitcode alone.
            for program in checkout.programs(build):
                program.unlink()
        else:
            checkout.configure(build, launcher=True)
        checkout.build(build, {"COMPILER_OPT_POLICY": str(policy), "COMPILER_OPT_STRICT": "1"})
        if checkout.project.check:
            checkout.require_same_behaviour(build)
        found.append(bench.percent(*map(checkout.linked_size, (checkout.baseline, build))))
    return found


def _savings(
    on: bench.Bench, chosen: Sequence[packages.Project], policies: Sequence[object]
) -> dict[str, Any]:
    plain, figures = on.chosen([projects.Checkout(p, on.work) for p in chosen]), {}
    for flags, checkouts in (("-Oz", plain), ("-Oz -flto", (c.variant("-flto") for c in plain))):
        rows = {}
        for checkout in checkouts:
            rows[checkout.name] = _saved(checkout, policies)
            print(f"  {checkout.name}, {flags}: {rows[checkout.name]}", flush=True)
        cpp = [rows[c.name] for c in plain if c.project.language == "C++"]
        means = list(map(bench.mean_percent, zip(*cpp, strict=True)))
        figures[flags] = rows | {"C++ geometric mean": means}
    return figures


def validation(on: bench.Bench) -> dict[str, Any]:
    """Linked text saved, in %, by each project's own build under COMPILER_OPT_POLICY=builtin, with
    the guards. These projects are not trained on, but settings are chosen on them."""
    return _savings(on, packages.VALIDATION, [loading.BUILTIN])


def blind(on: bench.Bench) -> dict[str, Any]:
    """As `validation`, under the policy of each of `builtin`'s seeds, on programs that had no part
    in any choice. Each must then print what its plain build does."""
    on.figures("builtin")
    return _savings(on, packages.BLIND, [shipped.trained_path(on, s) for s in shipped.SEEDS])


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
