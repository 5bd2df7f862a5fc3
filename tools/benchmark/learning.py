"""Trains for inlining with each algorithm, from one start and for the same number of compiles."""

from __future__ import annotations

import concurrent.futures
import json
import pathlib
import shutil
import statistics
from typing import Any

from compiler_opt.policies import interface, loading
from tools.benchmark import bench, projects, starter

SEEDS = (0, 1, 2)
_MODULES, _ROUNDS, _JUDGED = 40, 8, 4
_COMPILES = _MODULES * _ROUNDS
_SAMPLED = (f"Ppo.modules_per_round={_MODULES}", "Ppo.straggler_patience=None")
_FLIPPED = _COMPILES // _JUDGED // 5  # Imitation compiles a module five times.
_EVERY = _ROUNDS // _JUDGED
# Runs on the corpus. For each label: its config, its rounds, and settings that only share out the
# compiles. Each is judged as often. A round fewer pays for the one by which it starts to explore.
RUNS: dict[str, tuple[Any, ...]] = {
    "PPO": ("ppo", _ROUNDS, *_SAMPLED, f"Ppo.rounds_per_evaluation={_EVERY}"),
    "PPO, with the module's reward": (
        "ppo",
        _ROUNDS - 1,
        *_SAMPLED,
        f"Ppo.rounds_per_evaluation={_EVERY}",
        "Ppo.reward='module'",
    ),
    "imitation": (
        "imitation",
        _JUDGED,
        f"Imitation.first_round_modules={_FLIPPED}",
        f"Imitation.modules_per_round={_FLIPPED}",
    ),
    "evolution strategies": (
        "es",
        _ROUNDS - 1,
        f"Es.modules_per_round={_MODULES // 2}",
        f"Es.rounds_per_evaluation={_EVERY}",
        *_SAMPLED,
    ),
    "DQN": (
        "dqn",
        _JUDGED,
        f"Ppo.modules_per_round={_COMPILES // _JUDGED}",
        "Ppo.straggler_patience=None",
    ),
}
# Runs from a snapshot that explored, each with the settings of its cost.
CREDIT_RUNS = {
    "credit": (),
    "credit, for instructions": ("import tools.benchmark.costs", "Collect.cost=@instruction_count"),
}
_ON_REQUEST = ("PPO", "evolution strategies")
_EPISODES = 2  # Of 162 modules, a few of which have no decisions.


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


def _compared(data: pathlib.Path, output: pathlib.Path, *flags: str) -> dict[str, list[float]]:
    """Each policy's saving, and the ends of its interval."""
    paths = f"--data_path={data}", f"--output_path={output}"
    projects.run(projects.tool("compare", *paths, *flags, "--num_workers=1"))
    rows = json.loads(output.read_text())["policies"]
    return {row["policy"]: [round(row[key], 2) for key in ("saved", "low", "high")] for row in rows}


def baselines(on: bench.Bench) -> dict[str, Any]:
    """The % of object text that `compare --baselines` gives on the starter corpus's test projects,
    with a 95% interval. Its rule is tuned on 32 of those very modules."""
    return _compared(starter.parts(on)["test"], on.scratch("baselines.json"), "--baselines")


def against_embedded(on: bench.Bench, policy: pathlib.Path) -> dict[str, Any]:
    paths = {"builtin": policy, "distilled": policy / interface.EMBEDDED}
    flags = (f"--policy_path={path}" for path in paths.values())
    rows = _compared(starter.parts(on)["test"], on.scratch("exported.json"), *flags)
    return {name: rows[str(path)] for name, path in paths.items()}


def exported(on: bench.Bench) -> dict[str, Any]:
    """The % of object text that the builtin policy saves on the starter corpus's test projects, and
    that its distilled copy for `export` does, with a 95% interval. Neither learned from those."""
    return against_embedded(on, pathlib.Path(loading.find(loading.BUILTIN)))


def algorithms(on: bench.Bench) -> dict[str, Any]:
    """Each algorithm trains on the starter corpus with three seeds, on one core each. Credit reads
    a snapshot that explored, and keeps its last round. The others start from one clone of the
    heuristic, and the validation projects pick their best round. `compare` then gives the % of
    object text, or of instructions, that each saves on the test projects, with a 95% interval.
    --only can also name PPO, which has each function's reward, and evolution strategies."""
    parts = starter.parts(on)
    data = f"--data_path={parts['training']}"
    labels = on.named([n for n in (*CREDIT_RUNS, *RUNS) if n not in _ON_REQUEST], _ON_REQUEST)
    clone = _clone(on, parts["training"]) if RUNS.keys() & labels else None

    def run(job: tuple[str, int]) -> dict[str, Any]:
        label, seed = job
        root = on.work / "runs" / f"{label} {seed}"
        cost = [f"--gin_bindings={binding}" for binding in CREDIT_RUNS.get(label, ())]
        flags = [f"--seed={seed}", "--num_workers=1", *cost]
        no_export = (
            "--gin_bindings=Cloning.steps_per_round=1"  # Its distilled copy is not measured.
        )
        if label in CREDIT_RUNS:
            snapshot = on.scratch(f"{label} {seed}")
            how = "--gin_files=configs/explore.gin", f"--episodes={_EPISODES}"
            projects.run(projects.tool("collect", data, f"--output_path={snapshot}", *how, *flags))
            log = train(root, "credit", f"--snapshot_path={snapshot}", *flags, no_export)
        else:
            config, rounds, *bindings = RUNS[label]
            flags += [data, f"--validation_path={parts['validation']}", f"--policy_path={clone}"]
            flags += [length(on, rounds), *(f"--gin_bindings={binding}" for binding in bindings)]
            log = train(root, config, *flags, no_export)
        policy = f"--policy_path={root}/policy"
        (test,) = _compared(parts["test"], root / "comparison.json", policy, *cost).values()
        figures = {"test": test, "validation": held_out_curve(log), "seconds": log["wall_seconds"]}
        print(f"  ({job}: {figures})", flush=True)
        return figures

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
