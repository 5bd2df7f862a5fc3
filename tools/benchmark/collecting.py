"""Collection: is it faithful, and what does it cost?"""

from __future__ import annotations

import concurrent.futures
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from compiler_opt.base import files
from compiler_opt.data import corpus
from compiler_opt.llvm import objects
from compiler_opt.policies import loading
from compiler_opt.problems import inlining
from compiler_opt.rl import inlining_runner
from tools.benchmark import bench, projects

_READ_BACK = """
import hashlib, sys
from compiler_opt.data import snapshot
from compiler_opt.data.tf_import import tf
traces = sorted(snapshot.read(sys.argv[1]).as_numpy_iterator())
parsed = map(tf.train.SequenceExample.FromString, traces)
steps = sum(len(trace.feature_lists.feature_list["reward"].feature) for trace in parsed)
print(len(traces), steps, hashlib.sha256(b"".join(traces)).hexdigest())
"""


def watch(command: Sequence[object]) -> dict[str, Any]:
    """Runs a command. Returns its wall time, its memory over time, and its workers' peak."""
    started, own, worker = time.perf_counter(), [], 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while True:
            try:
                own.append(process.memory_info().rss >> 20)
                worker = max([worker, *(c.memory_info().rss >> 20 for c in process.children())])
                status = process.wait(0.5)
                break
            except psutil.TimeoutExpired:
                continue
            except psutil.NoSuchProcess:
                continue
        if status:
            log.seek(0)
            sys.exit(f"failed: {command}\n{log.read().decode()[-3000:]}")
    return {"seconds": time.perf_counter() - started, "memory": own, "worker": worker}


def collect_command(data: pathlib.Path, output: pathlib.Path, *flags: str) -> list[object]:
    paths = (f"--data_path={data}", f"--output_path={output}")
    return projects.tool("collect", "--gin_files=configs/inlining.gin", *paths, *flags)


def read_back(snapshot: pathlib.Path) -> list[str]:
    return projects.run([sys.executable, "-c", _READ_BACK, snapshot]).split()


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of the processes that `work` starts and waits for, and of all that they wait for."""
    before = os.times()
    work()
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def _plainly(on: bench.Bench, output: pathlib.Path) -> Callable[[], object]:
    """Compiles every module, and leaves the Nth largest one's object at `output`N."""
    compiler = inlining_runner.InliningRunner(projects.CC, None).compiler
    modules = corpus.load(str(on.corpus)).largest_first()
    commands = [
        [*compiler.command(m.file_paths), "-o", f"{output}{i}"] for i, m in enumerate(modules)
    ]

    def run() -> None:
        with concurrent.futures.ThreadPoolExecutor(projects.WORKERS) as pool:
            list(pool.map(lambda command: subprocess.run(command, check=True), commands))

    return run


def _forget_default_sizes() -> None:
    for path in pathlib.Path(files.cache_dir()).glob("sizes-*"):
        path.unlink()


def costs(on: bench.Bench, output: pathlib.Path) -> dict[str, Any]:
    """`collect`'s time. It leaves the plain objects, as `_plainly` does."""
    plainly, workers = _plainly(on, output), []

    def collecting(name: str, *flags: str) -> None:
        workers.append(watch(collect_command(on.corpus, on.scratch(name), *flags))["worker"])

    ratios: dict[str, list[float]] = {"heuristic": [], "network": [], "call sites": []}
    plain = []
    for _ in range(3):
        _forget_default_sizes()
        heuristic = cpu_seconds(lambda: collecting("heuristic"))
        plain.append(cpu_seconds(plainly))
        network = cpu_seconds(lambda: collecting("network", "--policy_path=builtin"))
        sites = cpu_seconds(lambda: collecting("sites", "--gin_bindings=Collect.call_sites=True"))
        ratios["call sites"].append(round(sites / plain[-1], 3))
        ratios["heuristic"].append(round(heuristic / plain[-1], 3))
        ratios["network"].append(round(network / plain[-1], 3))
    return {
        "plain CPU seconds": round(statistics.median(plain), 1),
        **{
            f"{name} CPU ratio": [statistics.median(found), found] for name, found in ratios.items()
        },
        "largest worker, MB": max(workers),
    }


def collect(on: bench.Bench) -> dict[str, Any]:
    """On the five projects' modules. A ratio is the CPU time of `collect` and all that it starts,
    against the same -cc1 commands run plainly with as many workers. They take turns, and each
    ratio is the median of three turns. The heuristic starts with no default size known, so
    llvm-size checks them all, and the network, which is `builtin`, reuses them.
    Host time is the CPU time of the process that answers, over whole compiles."""
    modules = corpus.load(str(on.corpus)).largest_first()
    runner = inlining_runner.InliningRunner(projects.CC, projects.LLVM_SIZE)
    output = on.scratch("object.o")
    cost = costs(on, output)
    traces, decisions, _ = read_back(on.work / "scratch/heuristic")
    digests = set()
    for workers in (1, 2):
        sampling = ("--policy_path=builtin", "--gin_bindings=Collect.sample=True", "--seed=5")
        snapshot = on.scratch("sampled")
        projects.run(collect_command(on.corpus, snapshot, *sampling, f"--num_workers={workers}"))
        digests.add(read_back(snapshot)[2])
    sizes = same = 0
    host = {"heuristic": [0.0, 0], "network": [0.0, 0]}
    for index, module in enumerate(modules):
        project, _, name = module.name.partition("/")
        built = objects.text_size(str(on.work / project / "build" / name), projects.LLVM_SIZE)
        sizes += built == objects.text_size(f"{output}{index}")
        for kind, advisor in (
            ("heuristic", inlining.INLINING.default_advisor()),
            ("network", loading.load("builtin").advisor()),
        ):
            started = time.process_time()
            with runner.compiler.compile(module.file_paths, advisor) as (path, episode, _):
                host[kind][0] += time.process_time() - started
                host[kind][1] += len(episode.decisions)
                if kind == "heuristic":
                    same += files.digest(path) == files.digest(f"{output}{index}")
        os.unlink(f"{output}{index}")
    return {
        "modules": len(modules),
        "traces and decisions read back": [int(traces), int(decisions)],
        "default size equals the project's own object's": sizes,
        "the heuristic through the channel is byte-identical": same,
        "same sampled traces with 1 and 2 workers": len(digests) == 1,
        **cost,
        **{f"{name} host µs a decision": round(1e6 * t / n, 1) for name, (t, n) in host.items()},
    }
