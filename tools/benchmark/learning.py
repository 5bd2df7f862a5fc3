"""Trains for inlining with each algorithm, on the same corpora."""

from __future__ import annotations

import json
import os
import pathlib
import re
import shutil
from typing import Any

from compiler_opt.data import corpus
from compiler_opt.rl import collector
from compiler_opt.training import held_out, settings
from tools.benchmark import bench, packages, projects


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


def clone(on: bench.Bench) -> dict[str, Any]:
    """Clones the heuristic from the benchmark corpus's snapshot, without inlining_default.
    Agreement and size are on the modules that training held out."""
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


def _from_clone(on: bench.Bench, name: str, config: str, *flags: str) -> dict[str, Any]:
    start = f"--policy_path={on.work / 'clone/policy'}"
    log = train(on.work / name, config, *_corpora(on), start, *flags)
    return {"seconds": log["wall_seconds"], "held-out modules": held_out_curve(log)}


def ppo(on: bench.Bench) -> dict[str, Any]:
    """PPO with whole-module rewards on the five projects, warm-started from `clone`.
    It gives [compiles, % of object text saved] on held-out modules, which pick the best round."""
    return _from_clone(on, "ppo", "ppo", length(on, 40))


def ppo_by_function(on: bench.Bench) -> dict[str, Any]:
    """As `ppo`, with a reward for each function and half the rounds."""
    return _from_clone(
        on, "ppo_by_function", "ppo", length(on, 20), "--gin_bindings=Ppo.reward='function'"
    )


def imitation(on: bench.Bench) -> dict[str, Any]:
    """As `ppo`, by five rounds of imitation, which needs no clone."""
    log = train(on.work / "imitation", "imitation", *_corpora(on), length(on, 5))
    return {"seconds": log["wall_seconds"], "held-out modules": held_out_curve(log)}


def es(on: bench.Bench) -> dict[str, Any]:
    """As `ppo`, by evolution strategies."""
    return _from_clone(on, "es", "es", length(on, 30))


def dqn(on: bench.Bench) -> dict[str, Any]:
    """As `ppo_by_function`, by DQN."""
    return _from_clone(on, "dqn", "dqn", length(on, 20), "--gin_bindings=Dqn.reward='function'")
