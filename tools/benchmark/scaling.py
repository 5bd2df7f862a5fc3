"""The store's speed, very large corpora, and clusters."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from compiler_opt.data import corpus, snapshot
from compiler_opt.data.snapshot import options, writer
from compiler_opt.testing import fakes
from tools.benchmark import bench, collecting, projects


def store(on: bench.Bench) -> dict[str, Any]:
    """Reads 30 copies of the benchmark's traces with `snapshot.read`, checks included, and with a
    bare Dataset.load of the same files. Then reads a second epoch through `apply` and through
    Dataset.snapshot. Each speed ratio is ours over TensorFlow's, by the CPU time of all threads:
    the median, lowest and highest of seven pairs of runs, which take turns to go first."""
    from compiler_opt.data.tf_import import tf

    source = on.scratch("store")
    projects.run(collecting.collect_command(on.corpus, source))
    traces = list(snapshot.read(str(source)).as_numpy_iterator())
    figures = {}
    for compression in (None, "GZIP", "SNAPPY"):
        path = str(on.scratch("copies"))
        with writer.Writer(path, "", options.Snapshot(compression=compression)) as run:
            for trace in traces * 30:
                run.add(trace)
            run.commit({})
        figures[f"read, {compression or 'uncompressed'}"] = _compare_passes(
            functools.partial(snapshot.read, path),
            functools.partial(tf.data.Dataset.load, path, compression=compression),
        )
    inputs = {
        "10,000 integers": tf.data.Dataset.range(10_000),
        "the traces": tf.data.Dataset.from_tensor_slices(traces).repeat(30),
    }
    for name, dataset in inputs.items():
        # TensorFlow cannot read back the largest traces that it compresses with SNAPPY.
        ours = dataset.apply(snapshot.snapshot(str(on.scratch("applied")), compression=None))
        theirs = dataset.snapshot(str(on.scratch("snapshotted")), compression=None)
        figures[f"second epoch, {name}"] = _compare_passes(ours.__iter__, theirs.__iter__)
    return figures


def _compare_passes(
    ours: Callable[[], Iterable[Any]], theirs: Callable[[], Iterable[Any]]
) -> dict[str, Any]:
    seconds: dict[Any, list[float]] = {ours: [], theirs: []}
    for turn in range(8):
        for start in (ours, theirs) if turn % 2 else (theirs, ours):
            before = time.process_time()
            collections.deque(start(), maxlen=0)
            if turn:  # The first pair warms up, and is the epoch that a snapshot writes.
                seconds[start].append(time.process_time() - before)
    ratios = [other / own for own, other in zip(seconds[ours], seconds[theirs], strict=True)]
    return {
        "CPU seconds": [round(statistics.median(each), 3) for each in seconds.values()],
        "speed ratio": [round(pick(ratios), 2) for pick in (statistics.median, min, max)],
    }


def scale(on: bench.Bench) -> dict[str, Any]:
    """`collect` with the tests' fake compiler on 5,000 and 50,000 modules. Memory is the collecting
    process's, in MB; `flat` gives it at each fifth of the larger run."""
    compiler, runs = fakes.install(on.scratch("fake")), []
    for count in (5_000, 50_000):
        names = {f"{index // 500}/{index}": "ok" for index in range(count)}
        data = fakes.write_corpus(on.scratch("large"), compiler, names)
        runs.append(collecting.watch(collecting.collect_command(data, on.scratch("traces"))))
    memory = runs[1]["memory"]
    return {
        "seconds to open 50,000": round(
            bench.timed(lambda: corpus.load(str(data)).largest_first()), 2
        ),
        "seconds": [round(run["seconds"], 1) for run in runs],
        "time ratio": round(runs[1]["seconds"] / runs[0]["seconds"], 2),
        "peak memory": [max(run["memory"]) for run in runs],
        "memory ratio": round(max(memory) / max(runs[0]["memory"]), 2),
        "flat": [memory[(len(memory) - 3) * fifth // 5] for fifth in range(1, 6)],
    }


@contextlib.contextmanager
def dask_cluster(
    directory: pathlib.Path, environments: list[dict[str, str]]
) -> Iterator[tuple[str, list[subprocess.Popen[bytes]]]]:
    """A scheduler on loopback, and a worker in its own directory for each environment."""
    import distributed

    directory.mkdir(parents=True, exist_ok=True)
    record = directory / "scheduler.json"
    common = [
        "--host=127.0.0.1",
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
        f"--scheduler-file={record}",
    ]
    processes = []

    def start(role: str, name: str, flags: list[str], extra: dict[str, str]) -> None:
        (home := directory / name).mkdir()
        with open(home / "log", "w") as log:
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *flags]
            environment = {**os.environ, "COMPILER_OPT_CACHE": str(home / "cache"), **extra}
            processes.append(subprocess.Popen(command, cwd=home, env=environment, stderr=log))

    try:
        start("scheduler", "scheduler", ["--port=0"], {})
        for index, extra in enumerate(environments):
            flags = ["--nthreads=1", "--no-nanny", f"--name=node{index}", "--local-directory=."]
            start("worker", f"node{index}", flags, extra)
        deadline = time.monotonic() + 60
        while not (record.exists() and record.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.1)
        address = json.loads(record.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(len(environments), 60)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def cluster(on: bench.Bench) -> dict[str, Any]:
    """`collect` on a Dask scheduler and two workers on loopback, against two local processes. The
    first run sends every module; the second finds them cached. Then a worker is killed midway."""
    local, remote = on.scratch("local"), on.scratch("remote")
    base = collecting.watch(collecting.collect_command(on.corpus, local, "--num_workers=2"))[
        "seconds"
    ]
    with dask_cluster(on.scratch("cluster"), [{}, {}]) as (address, workers):
        command = collecting.collect_command(
            on.corpus,
            remote,
            f"--scheduler_address={address}",
            "--gin_bindings=Snapshot.mode='write'",
        )
        ratios = [round(collecting.watch(command)["seconds"] / base, 3) for _ in range(2)]
        expected, whole = collecting.read_back(local), collecting.read_back(remote)
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as run:
            time.sleep(base / 2)
            workers[0].kill()
    return {
        "local seconds": round(base, 1),
        "time ratio, cold and warm": ratios,
        "same traces": whole == expected,
        "same traces with a worker killed": not run.returncode
        and collecting.read_back(remote) == expected,
    }
