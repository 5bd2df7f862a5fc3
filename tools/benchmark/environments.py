"""The Gymnasium environments: their speed, and an agent from another library."""

from __future__ import annotations

import json
import pathlib
import re
import sys
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import env_checker

from compiler_opt.data.snapshot import manifest
from compiler_opt.rl import collector
from tools.benchmark import bench, collecting, packages, projects

_ROOT = pathlib.Path(__file__).parents[2]
_AFTER_THE_EXAMPLE = "print(model.get_env().envs[0].get_episode_rewards())"


def _environment(name: str, data: pathlib.Path) -> gymnasium.Env:
    return gymnasium.make(f"compiler_opt.rl.gym_env:{name}-v0", data_path=data)


def _stepping(data: pathlib.Path, names: list[str]) -> tuple[int, float]:
    """The steps and seconds of following the heuristic through some modules."""
    steps, started = 0, time.perf_counter()
    with _environment("Inlining", data) as env:
        default = env.get_wrapper_attr("feature_names").index("inlining_default")
        for name in names:
            observation, is_over = env.reset(options={"module": name})[0], False
            while not is_over:
                observation, _, is_over, _, _ = env.step(int(observation[default] > 0))
                steps += 1
    return steps, time.perf_counter() - started


def _other_agent(on: bench.Bench, checkout: projects.Checkout) -> dict[str, Any]:
    """It gets a virtual environment of its own, with no TensorFlow."""
    venv = on.work / "other-agent"
    if not venv.exists():
        projects.run([sys.executable, "-m", "venv", venv])
        needs = ("torch==2.13.0", "stable-baselines3", "gin-config", "psutil", "tqdm", "absl-py")
        projects.run([venv / "bin/pip", "install", *needs])
    (example,) = re.findall(r"```python\n(.*?)```", (_ROOT / "docs/gymnasium.md").read_text(), re.S)
    command = [venv / "bin/python", "-c", example + _AFTER_THE_EXAMPLE]
    shown, log = projects.run(command, checkout.root, {"PYTHONPATH": str(_ROOT)}).splitlines()
    rewards = np.array(json.loads(log))
    quarters = [round(100 * part.mean(), 2) for part in np.array_split(rewards, 4)]
    return {"printed": shown, "episodes": len(rewards), "mean % saved, by quarter": quarters}


def gym(on: bench.Bench) -> dict[str, Any]:
    """On leveldb. Gymnasium's check_env runs on each environment. Steps a second are those of an
    agent that follows the heuristic through each module, against `collect` with one worker, in wall
    time and in three turns. Then the example in docs/gymnasium.md runs as it is written."""
    (checkout,) = on.checkouts(packages.named("leveldb"))
    for name in ("Inlining", "Eviction", "Priority"):
        with _environment(name, checkout.corpus) as env:
            env_checker.check_env(env.unwrapped)
    turns = []
    for _ in range(3):
        command = collecting.collect_command(checkout.corpus, traces := on.scratch("traces"))
        ours = bench.timed(lambda: projects.run([*command, "--num_workers=1"]))  # noqa: B023
        records = collector.records_of(manifest.load(str(traces)))
        steps, seconds = _stepping(checkout.corpus, [r.name for r in records if r.traces])
        turns.append((steps / ours, steps / seconds))
    return {
        "steps a second, collect's and the environment's": np.median(turns, 0).round().tolist(),
        "ratios": sorted(round(ours / its, 2) for ours, its in turns),
        "Stable-Baselines3": _other_agent(on, checkout),
    }
