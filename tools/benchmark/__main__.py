"""Measures compiler-opt on real code from Debian, and prints each figure with its method."""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import os
import pathlib

from compiler_opt.base import files, identity
from tools.benchmark import bench

# Each section's module. Later ones may use what earlier ones found.
FIGURES = {
    "shrink": "shrinking",
    "shared_library": "shrinking",
    "sqlite": "shrinking",
    "speed": "speed",
    "gcc": "gcc_builds",
    "gcc_link": "embedded_builds",
    "trusted_firmware": "embedded_builds",
    "explain": "shrinking",
    "cluster": "stack",
    "full_lto": "best_builds",
    "blind_lto": "best_builds",
    "other_targets": "other_targets",
    "no_lto": "best_builds",
    "launcher": "plans",
    "plan_cmake": "plans",
    "collect": "collecting",
    "blind": "unseen",
    "starter": "starter",
    "baselines": "learning",
    "algorithms": "learning",
    "passes": "passes",
    "registers": "registers",
    "commands": "commands",
    "pictures": "pictures",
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
SECTIONS = FIGURES | REFITS


def _run_name(*options: object) -> str:
    """Changes with the product, the benchmark or the options, so `all` knows what it has done."""
    root = pathlib.Path(__file__).parents[2]
    paths = (
        path for top in ("compiler_opt", "configs", "tools") for path in (root / top).rglob("*")
    )
    sources = sorted(path for path in paths if path.is_file() and path.suffix != ".pyc")
    return identity.fingerprint(options, [files.digest(str(path)) for path in sources])


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("sections", nargs="+", choices=["all", *SECTIONS])
    parser.add_argument("--work", default=".benchmark", help="for sources, builds and results")
    parser.add_argument("--minutes", type=float, help="to train or to tune for")
    parser.add_argument("--only", nargs="+", default=(), help="projects, for the timed sections")
    arguments = parser.parse_args()
    work = pathlib.Path(arguments.work).resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.environ["COMPILER_OPT_CACHE"] = str(work / "cache")
    run, is_whole = _run_name(arguments.minutes, arguments.only), "all" in arguments.sections
    for name in FIGURES if is_whole else arguments.sections:
        section = getattr(importlib.import_module(f"tools.benchmark.{SECTIONS[name]}"), name)
        print(f"== {name}\n{inspect.getdoc(section)}", flush=True)
        on, stamp = bench.Bench(work, arguments.minutes, arguments.only), work / f"{name}.run"
        if not (is_whole and stamp.exists() and stamp.read_text() == run):
            stamp.unlink(missing_ok=True)
            (work / f"{name}.json").write_text(json.dumps(section(on), indent=1))
            stamp.write_text(run)
        for label, value in on.figures(name).items():
            print(f"  {label}: {json.dumps(value)}", flush=True)


if __name__ == "__main__":
    main()
