"""A Dask cluster on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time


@contextlib.contextmanager
def start(directory, environments):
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

    def launch(role, name, flags, extra):
        (home := directory / name).mkdir()
        with open(home / "log", "w") as log:
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *flags]
            environment = {**os.environ, "COMPILER_OPT_CACHE": str(home / "cache"), **extra}
            processes.append(subprocess.Popen(command, cwd=home, env=environment, stderr=log))

    try:
        launch("scheduler", "scheduler", ["--port=0"], {})
        for index, extra in enumerate(environments):
            flags = ["--nthreads=1", "--no-nanny", f"--name=node{index}", "--local-directory=."]
            launch("worker", f"node{index}", flags, extra)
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
