"""Trains for inlining with each algorithm, from one start and for the same number of compiles."""

from __future__ import annotations

import concurrent.futures
import json
import pathlib
import shutil
import statistics
from typing import Any

from tools.benchmark import bench, projects, starter

SEEDS = (0, 1, 2)
_MODULES, _ROUNDS, _JUDGED = 40, 8, 4
_COMPILES = _MODULES * _ROUNDS
_SAMPLED = (f"Ppo.modules_per_round={_MODULES}", "Ppo.straggler_patience=None")
_FLIPPED = _COMPILES // _JUDGED // 5  # Imitation compiles a module five times.
_EVERY = _ROUNDS // _JUDGED
# For each label: its config, its rounds, and more settings. Each is judged as often.
RUNS: dict[str, tuple[Any, ...]] = {
    "PPO": ("ppo", _ROUNDS, *_SAMPLED, f"Ppo.rounds_per_evaluation={_EVERY}"),
    "imitation": (
        "imitation",
        _JUDGED,
        f"Imitation.first_round_modules={_FLIPPED}",
        f"Imitation.modules_per_round={_FLIPPED}",
    ),
    "evolution strategies": (
        "es",
        _ROUNDS,
        f"Es.modules_per_round={_MODULES // 2}",
        f"Es.rounds_per_evaluation={_EVERY}",
        *_SAMPLED,
    ),
    "DQN": (
        "dqn",
        _JUDGED,
        f"Ppo.modules_per_round={_COMPILES // _JUDGED}",
        "Ppo.straggler_patience=None",
        "Dqn.reward='function'",
    ),
}
RUNS["PPO, with MLGO's reward"] = (*RUNS["PPO"], "Ppo.reward='module'")
RUNS["PPO, for longer"] = ("ppo", 30, "Ppo.straggler_patience=None", "Ppo.rounds_per_evaluation=3")


def length(on: bench.Bench, rounds: int) -> str:
    """Rounds by default, so that a slower machine learns as much."""
    return f"--time_budget={on.minutes}m" if on.minutes else f"--gin_bindings=Train.rounds={rounds}"


def train(root: pathlib.Path, config: str, *flags: object) -> dict[str, Any]:
    shutil.rmtree(root, ignore_errors=True)
    command = projects.tool("train", f"--root_dir={root}", f"--gin_files=configs/{config}.gin")
    seconds = bench.timed(lambda: projects.run([*command, *flags]))
    return {**json.loads((root / "training.json").read_text()), "wall_seconds": round(seconds)}


def held_out_curve(log: dict[str, Any]) -> list[tuple[int, float]]:
    judged = (point for point in log["curve"] if "held_out_saving" in point)
    return [(point["compiles"], round(100 * point["held_out_saving"], 2)) for point in judged]


def _clone(on: bench.Bench, data: pathlib.Path) -> pathlib.Path:
    if not (policy := on.work / "clone/policy").exists():
        snapshot = on.scratch("heuristic")
        projects.run(projects.tool("collect", f"--data_path={data}", f"--output_path={snapshot}"))
        train(policy.parent, "bc", f"--snapshot_path={snapshot}")
    return policy


def algorithms(on: bench.Bench) -> dict[str, Any]:
    """Each algorithm starts from one clone of the heuristic, and trains on the starter corpus with
    three seeds, on one core each. The validation projects pick its best round. `compare` then gives
    the % of object text that it saves on the test projects, with a 95% interval."""
    parts = starter.parts(on)
    flags = [f"--data_path={parts['training']}", f"--validation_path={parts['validation']}"]
    flags += [f"--policy_path={_clone(on, parts['training'])}", "--num_workers=1"]

    def run(job: tuple[str, int]) -> dict[str, Any]:
        (config, rounds, *bindings), root = RUNS[job[0]], on.work / "runs" / f"{job[0]} {job[1]}"
        more = [f"--seed={job[1]}", length(on, rounds), *(f"--gin_bindings={b}" for b in bindings)]
        log, found = train(root, config, *flags, *more), root / "comparison.json"
        paths = [f"--data_path={parts['test']}", f"--policy_path={root}/policy"]
        projects.run(projects.tool("compare", *paths, f"--output_path={found}", "--num_workers=1"))
        (row,) = json.loads(found.read_text())["policies"]
        test = [round(row[key], 2) for key in ("saved", "low", "high")]
        figures = {"test": test, "validation": held_out_curve(log), "seconds": log["wall_seconds"]}
        print(f"  ({job}: {figures})", flush=True)
        return figures

    labels = on.named(list(RUNS))
    jobs = [(label, seed) for label in labels for seed in SEEDS]
    with concurrent.futures.ThreadPoolExecutor(projects.WORKERS) as pool:
        rows = dict(zip(jobs, pool.map(run, jobs), strict=True))
    return {
        label: {
            "median": statistics.median(rows[label, seed]["test"][0] for seed in SEEDS),
            "seeds": [rows[label, seed] for seed in SEEDS],
        }
        for label in labels
    }
