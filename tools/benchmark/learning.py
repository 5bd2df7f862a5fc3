"""Cloning, PPO and the builtin policy."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import re
import shutil
from typing import Any

from compiler_opt.data import corpus
from compiler_opt.rl import network, policy
from compiler_opt.training import dataset, settings
from tools.benchmark import bench, projects

_CURVE_POINTS = 4


def _train(root: pathlib.Path, config: str, *flags: object) -> dict[str, Any]:
    shutil.rmtree(root, ignore_errors=True)
    command = projects.tool("train", f"--root_dir={root}", f"--gin_files=configs/{config}.gin")
    seconds = bench.timed(lambda: projects.run([*command, *flags]))
    return {**json.loads((root / "training.json").read_text()), "wall_seconds": round(seconds)}


def _held_out_filter(data: pathlib.Path) -> str:
    names = [module.name for module in corpus.load(str(data)).modules]
    share = settings.Train().held_out_share
    held_out = [name for name in names if dataset.lottery_number(os.fsencode(name)) < share]
    return "--module_filter=^(" + "|".join(map(re.escape, held_out)) + ")$"


def _training_corpora(on: bench.Bench) -> list[str]:
    return [
        f"--data_path={c.corpus}" for c in on.checkouts(projects.BENCHMARK + projects.LIBRARIES)
    ]


def clone(on: bench.Bench) -> dict[str, Any]:
    """Clones the heuristic from the benchmark corpus's snapshot, without inlining_default.
    Agreement and size are on the modules that training held out."""
    snapshot, root = on.scratch("heuristic"), on.work / "clone"
    projects.run(projects.tool("collect", f"--data_path={on.corpus}", f"--output_path={snapshot}"))
    log = _train(root, "bc", f"--snapshot_path={snapshot}")
    (best,) = (point for point in log["curve"] if point["round"] == log["best_round"])
    result = on.evaluate(on.corpus, root / "policy", _held_out_filter(on.corpus))
    return {
        "seconds": log["wall_seconds"],
        "held-out modules": len(result["modules"]),
        "agreement %": round(100 * best["held_out_agreement"], 2),
        "size against the heuristic": round(result["policy_size"] / result["default_size"], 5),
    }


def ppo(on: bench.Bench) -> dict[str, Any]:
    """PPO with whole-module rewards on the builtin policy's corpora, warm-started from `clone`.
    The savings are of object text on held-out modules, which also pick the best round."""
    start = f"--policy_path={on.work / 'clone/policy'}"
    log = _train(
        on.work / "ppo", "ppo", *_training_corpora(on), start, f"--time_budget={on.minutes}m"
    )
    savings = [round(100 * p["held_out_saving"], 2) for p in log["curve"] if "held_out_saving" in p]
    return {
        "seconds": log["wall_seconds"],
        "compiles": log["curve"][-1]["compiles"],
        "warm start saves %": savings[0],
        "last round saves %": savings[-1],
        "best round saves %": max(savings),
    }


def builtin(on: bench.Bench) -> dict[str, Any]:
    """Trains the builtin policy by imitation, and installs it in compiler_opt/rl/builtin_policy."""
    root = on.work / "imitation"
    log = _train(root, "imitation", *_training_corpora(on), f"--time_budget={on.minutes}m")
    trained = network.Network.load(str(root / "policy"))
    checkouts = on.checkouts(projects.BENCHMARK + projects.LIBRARIES)
    provenance = {
        "command": f"python -m tools.benchmark builtin --minutes {on.minutes:g}",
        "debian_source_packages": {checkout.name: checkout.version for checkout in checkouts},
        "flags": projects.COMPILE_FLAGS,
        **{
            key: trained.provenance[key]
            for key in ("agent", "compilers", "seed", "round", "compiles")
        },
    }
    dataclasses.replace(trained, provenance=provenance).save(policy.resolve(policy.BUILTIN))
    return {
        "seconds": log["wall_seconds"],
        "compiles": log["curve"][-1]["compiles"],
        "held-out modules, by round, %": [
            round(100 * p["held_out_saving"], 2) for p in log["curve"]
        ],
        "bytes": sum(map(os.path.getsize, policy.file_paths(policy.resolve(policy.BUILTIN)))),
    }


def unseen(on: bench.Bench) -> dict[str, Any]:
    """Savings in % on projects left out of training and of every choice of settings. Object text
    is from `evaluate`; linked text from the project's own build under COMPILER_OPT_POLICY=builtin.
    The curves give the C++ projects' object text under each run's best policy so far. Imitation's
    first point is a run of its own, of one round on 60 modules."""
    checkouts = on.checkouts(projects.HELD_OUT)
    cpp = [checkout for checkout in checkouts if checkout.project.language == "C++"]
    figures: dict[str, Any] = {}
    sizes = {}
    for checkout in checkouts:
        build = on.scratch(f"{checkout.name}-builtin")
        checkout.configure(build, launcher=True)
        checkout.build(build, {"COMPILER_OPT_POLICY": "builtin", "COMPILER_OPT_STRICT": "1"})
        result = on.evaluate(checkout.corpus, "builtin")
        sizes[checkout] = row = (
            *(result["default_size"], result["policy_size"]),
            *(checkout.linked_size(checkout.baseline), checkout.linked_size(build)),
        )
        figures[checkout.name] = {
            "object": bench.percent(*row[:2]),
            "linked": bench.percent(*row[2:]),
        }
    totals = [sum(column) for column in zip(*(sizes[checkout] for checkout in cpp), strict=True)]
    figures["C++ together"] = {
        "object": bench.percent(*totals[:2]),
        "linked": bench.percent(*totals[2:]),
    }

    def saving(path: pathlib.Path) -> float:
        results = [on.evaluate(checkout.corpus, path) for checkout in cpp]
        return bench.percent(
            *(sum(r[key] for r in results) for key in ("default_size", "policy_size"))
        )

    figures["C++ object, distilled for embedding"] = saving(on.work / "imitation/policy/embedded")
    for run in ("imitation", "ppo"):
        bests = sorted((on.work / run / "earlier").iterdir())
        last = len(bests) - 1
        chosen = {bests[last * point // (_CURVE_POINTS - 1)] for point in range(_CURVE_POINTS)}
        figures[f"{run} curve"] = [
            [network.Network.load(str(path)).provenance["compiles"], saving(path)]
            for path in sorted(chosen)
        ]
    short = ("Train.rounds=1", "Imitation.modules_per_round=60", "Imitation.compiles_per_module=5")
    root = on.scratch("short")
    log = _train(root, "imitation", *_training_corpora(on), *(f"--gin_bindings={b}" for b in short))
    figures["imitation curve"].insert(0, [log["curve"][-1]["compiles"], saving(root / "policy")])
    return figures
