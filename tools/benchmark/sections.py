"""The benchmark's sections. As a program, it runs one, and writes its figures to WORK/NAME.json."""

from __future__ import annotations

import importlib
import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any

from tools.benchmark import bench

# Each section's module. These have the machine to themselves, and may use what earlier ones found.
ALONE = {
    "starter": "starter",
    "explain": "shrinking",
    "cluster": "stack",
    "plan_cmake": "plans",
    "no_lto": "best_builds",
    "launcher": "plans",
    "collect": "collecting",
    "passes": "passes",
    "commands": "commands",
    "full_lto": "best_builds",
    "blind_lto": "best_builds",
    "other_targets": "other_targets",
    "pictures": "pictures",
}
# Each of these has one core, and they run side by side. No two build in one directory, and the
# sources that they share were fetched by those above.
ON_ONE_CORE = {
    "shrink": "shrinking",
    "gcc_link": "embedded_builds",
    "trusted_firmware": "embedded_builds",
    "algorithms": "learning",
    "gcc": "gcc_builds",
    "speed": "speed",
    "sqlite": "shrinking",
    "blind": "unseen",
    "shared_library": "shrinking",
    "baselines": "learning",
    "registers": "registers",
    "exported": "learning",
}
# These fit the shipped networks again, so `all` leaves them out.
REFITS = {
    "builtin": "shipped",
    "embedded": "shipped",
    "priority": "registers",
    "install": "shipped",
    "lessons": "ranker",
    "ranker": "ranker",
}
MODULES = ALONE | ON_ONE_CORE | REFITS


def function(name: str) -> Callable[[bench.Bench], dict[str, Any]]:
    found: Callable[[bench.Bench], dict[str, Any]]
    found = getattr(importlib.import_module(f"tools.benchmark.{MODULES[name]}"), name)
    return found


def main(name: str, work: str, minutes: str, *only: str) -> None:
    on = bench.Bench(pathlib.Path(work), json.loads(minutes), only)
    (on.work / f"{name}.json").write_text(json.dumps(function(name)(on), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
