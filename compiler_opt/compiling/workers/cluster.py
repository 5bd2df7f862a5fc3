"""Runs tasks on a Dask cluster whose workers share no files with us.

A task is pickled with each input file replaced by its hash. A worker that lacks one says so, is
sent it, and keeps it. A compiler or a linker is replaced by its version, and each worker uses its
own copy.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import io
import logging
import os
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import distributed

from compiler_opt import errors
from compiler_opt.base import files, identity
from compiler_opt.compiling.workers import executors, runner_tools
from compiler_opt.data import carried, corpus, links
from compiler_opt.llvm import lld, toolchain
from compiler_opt.policies import loading

_PATIENCE_SECONDS = 60  # With no worker at all.
_ATTEMPTS = 6
# Before Python 3.11, Dask's TimeoutError is not the built-in one, and so is no OSError.
_DASK_ERRORS = (OSError, distributed.TimeoutError, concurrent.futures.CancelledError)
Bundles = dict[str, dict[str, bytes]]  # By hash, the content of each file by name.


class _Missing(NamedTuple):
    hashes: list[str]


@functools.lru_cache(maxsize=4096)
def _hash(paths: tuple[str, ...], stamps: object) -> str:
    return identity.fingerprint([os.path.splitext(p)[1] for p in paths], files.digest(*paths))


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.inputs: dict[str, dict[str, str]] = {}  # By hash, the path of each file by name.

    def persistent_id(self, value: object) -> tuple[str, ...] | None:
        if isinstance(value, executors.CompilerPath):
            return "compiler", str(value), toolchain.inspect(value).version
        if isinstance(value, runner_tools.ToolPath):
            version = toolchain.inspect(value.compiler).version
            return "tool", value.tool, str(value.compiler), version
        if isinstance(value, executors.SizeToolPath):
            return "size", str(value)
        if isinstance(value, links.LinkerPath):
            return "linker", str(value), lld.version(value)
        if isinstance(value, links.Directory):
            self.inputs[os.path.basename(value)] = carried.contents(value)
            return "input", os.path.basename(value)
        if isinstance(value, loading.Directory):
            paths = {os.path.basename(path): path for path in loading.file_paths(value)}
            is_file = os.path.isfile(value)  # A policy in Python.
            return "input", self._add(paths), os.path.basename(value) if is_file else ""
        if isinstance(value, corpus.Local) and os.path.isfile(value):
            name = "module" + os.path.splitext(value)[1]
            if name.endswith(".cmd"):
                self._add_carried_files(value)
            return "input", self._add({name: value}), name
        return None

    def _add_carried_files(self, command_path: str) -> None:
        # The directory's name is a hash already. Stored under it, it is found as in the corpus.
        if place := carried.find(corpus.read_command(command_path), command_path):
            self.inputs[os.path.basename(place[0])] = carried.contents(place[0])

    def _add(self, paths: dict[str, str]) -> str:
        stamps = tuple((s.st_ino, s.st_mtime_ns) for s in map(os.stat, paths.values()))
        key = _hash(tuple(paths.values()), stamps)
        self.inputs[key] = paths
        return key


class _Unpacker(pickle.Unpickler):
    """Reads tasks from the client, which Dask already lets run any code here."""

    def __init__(self, task: bytes, store: str) -> None:
        super().__init__(io.BytesIO(task))
        self._store = store

    def persistent_load(self, value: tuple[str, ...]) -> str | None:
        kind, *fields = value
        if kind == "compiler":
            return _own_compiler(*fields)
        if kind == "tool":
            return runner_tools.find(fields[0], _own_compiler(*fields[1:]))
        if kind == "linker":
            return _own_tool("ld.lld", fields[0], fields[1], lld.version)
        return toolchain.which(fields[0]) if kind == "size" else os.path.join(self._store, *fields)


def _own_compiler(path: str, version: str) -> str:
    return _own_tool("clang", path, version, lambda each: toolchain.inspect(each).version)


def _own_tool(name: str, path: str, version: str, version_of: Callable[[str], str]) -> str:
    """This worker's "clang" or "ld.lld" of the version that the client has at `path`."""
    short = name.removeprefix("ld.")
    chosen = os.environ.get(variable := f"COMPILER_OPT_{short.upper()}")
    if not chosen and toolchain.which(path) and version and version_of(path) == version:
        return path
    paths = [chosen] if chosen else [*toolchain.installed(name), toolchain.bundled_clang()]
    by_version = {version_of(each): each for each in reversed(paths) if each}
    if version and version in by_version:
        return toolchain.locate(by_version[version], variable)
    worker = distributed.get_worker()
    raise errors.ToolchainError(
        f"worker {worker.name} ({worker.address}) has "
        f"{' and '.join(filter(None, by_version)) or f'no {short}'}, and this run uses "
        f"{version or path}. Install that there, name it in {variable}, or remove the worker."
    )


def _on_worker(task: bytes, hashes: list[str], bundles: Bundles) -> tuple[str, bytes]:
    worker = distributed.get_worker()
    store = os.path.join(worker.local_directory, "compiler-opt")
    try:
        _keep(bundles, store)
        missing = [key for key in hashes if not os.path.isdir(os.path.join(store, key))]
        result = _Missing(missing) if missing else _Unpacker(task, store).load()()
    except errors.Error as error:
        result = error
    except _DASK_ERRORS as error:
        # Raised through Dask, the task's own would look like trouble with the scheduler.
        result = errors.Error(f"a task failed on worker {worker.name} ({worker.address}): {error}")
    # As bytes, because Dask would walk through a large result looking for arrays.
    return worker.address, pickle.dumps(result)


def _keep(bundles: Bundles, store: str) -> None:
    os.makedirs(store, exist_ok=True)
    for key, contents in bundles.items():
        staging = tempfile.mkdtemp(dir=store)
        for name, content in contents.items():
            files.write_atomically(os.path.join(staging, name), content)
        try:
            os.rename(staging, os.path.join(store, key))
        except OSError:  # Another thread stored it first.
            shutil.rmtree(staging)


def _installed_code() -> Callable[[], str]:
    """A function that describes a machine's copy of this package, whichever release that is."""

    # Nested, so that Dask sends its code: another release may not have this module.
    def describe() -> str:
        import hashlib
        import importlib.util
        import pathlib

        if importlib.util.find_spec("compiler_opt") is None:
            return "no compiler-opt"
        package = importlib.import_module("compiler_opt")
        code = hashlib.sha256()
        for path in sorted(pathlib.Path(package.__path__[0]).rglob("*.py")):
            code.update(path.read_bytes())
        return f"compiler-opt {package.__version__} (code {code.hexdigest()[:8]})"

    return describe


class DaskExecutor(executors.Executor):
    """The workers of a running Dask cluster. One with other code than ours stops the run."""

    def __init__(self, address: str) -> None:
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            with contextlib.ExitStack() as on_failure:
                self._client = distributed.Client(address, timeout=10, set_as_default=False)
                on_failure.callback(self._client.close, timeout=5)
                self._client.wait_for_workers(1, _PATIENCE_SECONDS)
                on_failure.pop_all()
        except (OSError, distributed.TimeoutError, ValueError, TypeError, RuntimeError) as error:
            raise errors.Error(
                f"cannot use the Dask cluster at {address}: {error}. "
                "Check that `dask scheduler` and at least one `dask worker` are running."
            ) from None
        self._code, self._checked = _installed_code()(), set[str]()
        try:
            self._check_workers()
        except errors.Error:
            self._client.close(timeout=5)
            raise
        self.num_workers = sum(self._client.nthreads().values())
        self._threads = concurrent.futures.ThreadPoolExecutor(2 * self.num_workers)
        self._sent: set[str] = set()
        self._abandoned = threading.Event()

    def _check_workers(self) -> None:
        for address, code in self._client.run(_installed_code(), on_error="ignore").items():
            if code != self._code:
                workers = self._client.scheduler.identity
                name = self._client.sync(workers)["workers"].get(address, {}).get("name")
                raise errors.Error(
                    f"worker {name} ({address}) has {code}, and this run has {self._code}. "
                    "Install the same there and restart the worker, or remove it."
                )
            self._checked.add(address)

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future:
        return self._threads.submit(
            self._run, functools.partial(fn, *args, **kwargs), self._abandoned
        )

    def _run(self, task: executors.Task, abandoned: threading.Event) -> Any:
        packer = _Packer(packed := io.BytesIO())
        packer.dump(task)
        needed, worker = [key for key in packer.inputs if key not in self._sent], None
        self._sent.update(needed)
        for _ in range(_ATTEMPTS):
            bundles = {
                key: {name: files.read_bytes(path) for name, path in packer.inputs[key].items()}
                for key in needed
            }
            future = self._client.submit(
                functools.partial(_on_worker, packed.getvalue(), list(packer.inputs), bundles),
                key=f"compile-{os.urandom(8).hex()}",
                workers=worker and [worker],
                allow_other_workers=worker is not None,
            )
            try:
                worker, answer = self._wait(future, abandoned)
            except distributed.KilledWorker:
                break
            if worker not in self._checked:
                self._check_workers()
            result = pickle.loads(answer)
            if isinstance(result, errors.Error):
                raise result
            if not isinstance(result, _Missing):
                return result
            needed = list({*needed, *result.hashes})
        return executors.Failure("every worker that took it died. Are they out of memory?")

    def _wait(self, future: Any, abandoned: threading.Event) -> tuple[str, bytes]:
        last_seen = time.monotonic()
        while not abandoned.is_set():
            try:
                return future.result(timeout=1)
            except (TimeoutError, distributed.TimeoutError):
                if self._client.status == "running" and self._client.nthreads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > _PATIENCE_SECONDS:
                    raise errors.Error("the Dask cluster has lost all its workers.") from None
            except (OSError, concurrent.futures.CancelledError):
                raise errors.Error("the connection to the Dask scheduler was lost.") from None
            except Exception:
                self._check_workers()  # One that joined later may be unable to read the task.
                raise
        future.cancel()
        raise concurrent.futures.CancelledError

    def abandon(self) -> None:
        """A compile that has started runs on to its end, and its result is dropped."""
        self._abandoned.set()
        self._abandoned = threading.Event()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self.abandon()
        self._threads.shutdown(cancel_futures=cancel_futures)
        self._client.close(timeout=5)
