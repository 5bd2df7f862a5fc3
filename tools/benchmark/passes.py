"""Passes-v0: how fast it steps, and what a greedy search finds in it."""

from __future__ import annotations

import concurrent.futures
import random
import time
from typing import Any

from compiler_opt.data import corpus
from compiler_opt.rl import passes_env
from tools.benchmark import bench, projects, starter

_MODULES, _RANDOM_STEPS, _MOST_STEPS = 8, 30, 4


def _greedy(data: str, name: str) -> tuple[int, int]:
    env = passes_env.PassesEnv(data)
    env.reset(options={"module": name})
    info = env.step(env.action_names.index(passes_env.OWN_PIPELINE))[4]
    for _ in range(_MOST_STEPS):
        sizes = {a: env.size_after(a) or info["policy_size"] for a in range(len(env.action_names))}
        if sizes[best := min(sizes, key=sizes.__getitem__)] >= info["policy_size"]:
            break
        info = env.step(best)[4]
    return info["default_size"], info["policy_size"]


def _steps_a_second(env: passes_env.PassesEnv, names: list[str]) -> float:
    generator, seconds, steps = random.Random(0), 0.0, 0
    with env:
        for name in names:
            env.reset(options={"module": name})
            started = time.perf_counter()
            for _ in range(_RANDOM_STEPS):
                steps += 1
                if env.step(generator.randrange(2, len(env.action_names)))[3]:
                    break
            seconds += time.perf_counter() - started
    return round(steps / seconds, 1)


def passes(on: bench.Bench) -> dict[str, Any]:
    """On eight random modules of the starter corpus's test projects. Steps are random passes from
    the unoptimised IR, on one core. The search starts with the module's own -Oz pipeline, and then
    takes the best action for as long as one saves bytes, up to four times."""
    data = str(starter.parts(on)["test"])
    names = random.Random(0).sample([module.name for module in corpus.load(data).modules], _MODULES)
    speeds = {
        cost or "object text": _steps_a_second(passes_env.PassesEnv(data, cost=cost), names)
        for cost in (None, passes_env.IR_INSTRUCTIONS)
    }
    with concurrent.futures.ProcessPoolExecutor(projects.WORKERS) as pool:
        sizes = list(pool.map(_greedy, [data] * len(names), names))
    return {
        "steps a second": speeds,
        "-Oz and greedy bytes": sizes,
        "saved %": bench.percent(*map(sum, zip(*sizes, strict=True))),
    }
