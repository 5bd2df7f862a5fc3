"""Measures compiler-opt on real code from Debian, and prints each figure with its method."""

from __future__ import annotations

import argparse
import concurrent.futures
import inspect
import json
import os
import pathlib
import queue
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

from compiler_opt.base import files, identity
from tools.benchmark import bench, sections


def _run_name(*options: object) -> str:
    """Changes with the product, the benchmark or the options, so `all` knows what it has done."""
    root = pathlib.Path(__file__).parents[2]
    paths = (
        path for top in ("compiler_opt", "configs", "tools") for path in (root / top).rglob("*")
    )
    sources = sorted(path for path in paths if path.is_file() and path.suffix != ".pyc")
    return identity.fingerprint(options, [files.digest(str(path)) for path in sources])


class Run:
    """Runs sections, each in a process of its own. One that fails does not stop the others."""

    def __init__(self, on: bench.Bench, *, resumes: bool) -> None:
        self._on, self._resumes, self._name = on, resumes, _run_name(on.minutes, on.only)
        self.failed: list[str] = []

    def section(self, name: str, cores: Sequence[int]) -> None:
        on, stamp, took = self._on, self._on.work / f"{name}.run", "done before"
        if not (self._resumes and stamp.exists() and stamp.read_text() == self._name):
            stamp.unlink(missing_ok=True)
            pin, started = ["taskset", "-c", ",".join(map(str, cores))], time.monotonic()
            words = [sections.__name__, name, str(on.work), json.dumps(on.minutes), *on.only]
            if subprocess.run([*pin, sys.executable, "-m", *words]).returncode:
                self.failed.append(name)
                return
            stamp.write_text(self._name)
            took = f"{(time.monotonic() - started) / 60:.1f} minutes"
        lines = [f"== {name} ({took})", str(inspect.getdoc(sections.function(name)))]
        lines += [f"  {label}: {json.dumps(value)}" for label, value in on.figures(name).items()]
        print("\n".join(lines), flush=True)

    def side_by_side(self, names: Iterable[str], cores: Sequence[int]) -> None:
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for core in cores:
            free.put(core)

        def on_a_core(name: str) -> None:
            core = free.get()
            try:
                self.section(name, [core])
            finally:
                free.put(core)

        with concurrent.futures.ThreadPoolExecutor(len(cores)) as pool:
            list(pool.map(on_a_core, names))


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("sections", nargs="+", choices=["all", *sections.MODULES])
    parser.add_argument("--work", default=".benchmark", help="for sources, builds and results")
    parser.add_argument("--minutes", type=float, help="to train or to tune for")
    parser.add_argument("--only", nargs="+", default=(), help="projects, for the timed sections")
    arguments = parser.parse_args()
    work = pathlib.Path(arguments.work).resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.environ["COMPILER_OPT_CACHE"] = str(work / "cache")
    is_whole, cores = "all" in arguments.sections, sorted(os.sched_getaffinity(0))
    run = Run(bench.Bench(work, arguments.minutes, arguments.only), resumes=is_whole)
    for name in sections.ALONE if is_whole else arguments.sections:
        run.section(name, cores[:1] if name in sections.ON_ONE_CORE else cores)
    if is_whole:
        run.side_by_side(sections.ON_ONE_CORE, cores)
    if run.failed:
        sys.exit(f"These sections failed: {', '.join(run.failed)}.")


if __name__ == "__main__":
    main()
