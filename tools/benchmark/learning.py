"""Trains for inlining with each algorithm, on the same corpora."""

from __future__ import annotations

import json
import os
import pathlib
import re
import shutil
from typing import Any

from compiler_opt.data import corpus
from compiler_opt.policies import storage
from compiler_opt.rl import collector
from compiler_opt.training import held_out, settings
from tools.benchmark import bench, packages, projects

_MAX_CURVE_POINTS = 4
# For each label: its config, its rounds, and more settings.
RUNS: dict[str, tuple[Any, ...]] = {
    "imitation": ("imitation", 5),
    "PPO": ("ppo", 40),
    "PPO, rewards by function": ("ppo", 20, "Ppo.reward='function'"),
    "DQN, rewards by function": ("dqn", 20, "Dqn.reward='function'"),
    "evolution strategies": ("es", 30),
}


def length(on: bench.Bench, rounds: int) -> str:
    """Rounds by default, so that a slower machine learns as much."""
    return f"--time_budget={on.minutes}m" if on.minutes else f"--gin_bindings=Train.rounds={rounds}"


def train(root: pathlib.Path, config: str, *flags: object) -> dict[str, Any]:
    shutil.rmtree(root, ignore_errors=True)
    command = projects.tool("train", f"--root_dir={root}", f"--gin_files=configs/{config}.gin")
    seconds = bench.timed(lambda: projects.run([*command, *flags]))
    return {**json.loads((root / "training.json").read_text()), "wall_seconds": round(seconds)}


def _held_out_filter(data: pathlib.Path) -> str:
    modules, share = corpus.load(str(data)).modules, settings.Train().held_out_share
    originals = held_out.originals((m.name, collector.content_digest(m)) for m in modules)
    tickets = {m.name: os.fsencode(originals.get(m.name, m.name)) for m in modules}
    names = [name for name, ticket in tickets.items() if held_out.lottery_number(ticket) < share]
    return "--module_filter=^(" + "|".join(map(re.escape, names)) + ")$"


def held_out_curve(log: dict[str, Any]) -> list[tuple[int, float]]:
    judged = (point for point in log["curve"] if "held_out_saving" in point)
    return [(point["compiles"], round(100 * point["held_out_saving"], 2)) for point in judged]


def _corpora(on: bench.Bench) -> list[str]:
    return [f"--data_path={checkout.corpus}" for checkout in on.checkouts(packages.BENCHMARK)]


def _clone(on: bench.Bench) -> dict[str, Any]:
    """Agreement and size are on the modules that training held out."""
    snapshot, root = on.scratch("heuristic"), on.work / "clone"
    projects.run(projects.tool("collect", f"--data_path={on.corpus}", f"--output_path={snapshot}"))
    log = train(root, "bc", f"--snapshot_path={snapshot}")
    (best,) = (point for point in log["curve"] if point["round"] == log["best_round"])
    result = on.evaluate(on.corpus, root / "policy", _held_out_filter(on.corpus))
    return {
        "seconds": log["wall_seconds"],
        "held-out modules": len(result["modules"]),
        "agreement %": round(100 * best["held_out_agreement"], 2),
        "size against the heuristic": round(result["policy_size"] / result["default_size"], 5),
    }


def _on_unseen(on: bench.Bench, root: pathlib.Path) -> list[list[float]]:
    """For some of the policies that were in turn a run's best."""
    cpp = on.checkouts(packages.named("ninja-build libjsoncpp unittest++ libsquish"))
    bests, curve = sorted((root / "earlier").iterdir()), []
    last, gaps = len(bests) - 1, _MAX_CURVE_POINTS - 1
    for path in sorted({bests[last * point // gaps] for point in range(gaps + 1)}):
        results = [on.evaluate(checkout.corpus, path) for checkout in cpp]
        sizes = (sum(result[key] for result in results) for key in ("default_size", "policy_size"))
        curve.append([storage.load(str(path)).provenance["compiles"], bench.percent(*sizes)])
    return curve


def algorithms(on: bench.Bench) -> dict[str, Any]:
    """Clones the heuristic on the five projects, and trains each algorithm but imitation from that
    clone. It gives [compiles, % of object text saved] on held-out modules, which pick the best
    round, and on four C++ projects that none was trained on."""
    figures = {"clone": _clone(on)}
    for label, (config, rounds, *bindings) in RUNS.items():
        flags = [*_corpora(on), length(on, rounds), *(f"--gin_bindings={b}" for b in bindings)]
        if config != "imitation":
            flags.append(f"--policy_path={on.work / 'clone/policy'}")
        log = train(root := on.work / "runs" / label, config, *flags)
        figures[label] = {"held-out modules": held_out_curve(log), "unseen": _on_unseen(on, root)}
    return figures
