"""How long each command takes, on a small input and on a large one."""

from __future__ import annotations

import functools
from typing import Any

from tools.benchmark import bench, packages, projects

_SMALL, _LARGE = "cmark", "googletest"


def _seconds(on: bench.Bench, checkout: projects.Checkout) -> dict[str, float]:
    checkout.build_baseline()
    (work := on.scratch(f"commands-{checkout.name}")).mkdir()
    build, binary = checkout.baseline, f"--binary={checkout.programs(checkout.baseline)[0]}"
    data, explore = "--data_path=corpus", "--gin_files=configs/explore.gin"
    lines = [
        ["doctor"],
        ["extract", f"--input={build}", "--output_dir=corpus", binary],
        ["collect", explore, data, "--output_path=snapshot"],
        ["snapshot", "verify", "snapshot"],
        ["train", "--gin_files=configs/credit.gin", "--snapshot_path=snapshot", "--root_dir=run"],
        ["evaluate", data, "--policy_path=run/policy", "--output_path=result.json"],
        ["compare", data, "--policy_path=run/policy", "--policy_path=builtin"],
        ["export", "--policy_path=builtin", "--output_path=model"],
        ["tune", data, "--output_path=plan", "--max_compiles_per_module=4"],
        ["report", "--input=plan", "--output_path=report.html"],
        ["explain", binary, "--cuts", "--output_path=page.html"],
        ["check", binary, "--max_size=1000000000", "--markdown=summary.md"],
    ]
    commands = {"the build": ["sh", "-c", checkout.build_command(build)]}
    commands |= {line[0]: list(map(str, projects.tool(*line))) for line in lines}
    runs = {name: functools.partial(projects.run, words, work) for name, words in commands.items()}
    return {name: bench.timed(run) for name, run in runs.items()}


def commands(on: bench.Bench) -> dict[str, Any]:
    """Each command once, on cmark and on googletest with its ten samples: [seconds, and those over
    a clean build's]. `collect` explores one episode, `train` is credit from that, and `tune` has
    four compiles for each module. `shrink` and `demo` take what they are given."""
    found = [projects.Checkout(each, on.work) for each in packages.named(f"{_SMALL} {_LARGE}")]
    times = {checkout.name: _seconds(on, checkout) for checkout in on.chosen(found)}
    return {
        project: {name: [round(s, 1), round(s / own["the build"], 2)] for name, s in own.items()}
        for project, own in times.items()
    }
