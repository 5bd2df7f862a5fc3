"""Runs tasks through `concurrent.futures.Executor`: inline, on local processes, or on Dask."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

Task = Callable[[], Any]


class Failure(NamedTuple):
    """Why one task failed. It costs that task only."""

    message: str


class CompilerPath(str):
    """In a task, a compiler of which a cluster's worker uses its own copy."""

    __slots__ = ()


class SizeToolPath(str):
    """In a task, an llvm-size. A cluster's worker that lacks it reads sizes in process."""

    __slots__ = ()


class Executor(concurrent.futures.Executor):
    """Runs picklable tasks. One whose worker is lost for good returns a Failure."""

    num_workers = 1

    def abandon(self) -> None:
        """Stops the tasks that are running now, where that is possible."""

    def __exit__(self, *exception: object) -> None:
        self.shutdown(cancel_futures=True)


class InlineExecutor(Executor):
    """Runs each task in the caller's own thread, for debugging."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


_given_cores: set[int] = set()  # In a worker that keeps to one core, those that it started with.


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """For a task that runs several tools at once, while the other workers have nothing to do."""
    with contextlib.ExitStack() as stack:
        if _given_cores:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, _given_cores)
        yield


def _serve_until_parent_dies(core: int | None) -> None:
    if core is not None:
        # A worker and its compiler take turns. On one core, neither waits for another to wake.
        with contextlib.suppress(OSError):
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, [core])
            _given_cores.update(cores)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # No traceback. The guard ends its compiler.

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Worker:
    """A pool of one, so that a process's death fails its own task and no other."""

    def __init__(self, core: int | None) -> None:
        # Forking is unsafe once TensorFlow has started threads.
        context = multiprocessing.get_context("spawn")
        self.pool = concurrent.futures.ProcessPoolExecutor(
            1, context, _serve_until_parent_dies, (core,)
        )
        self.core = core

    def kill(self) -> None:
        for process in list((self.pool._processes or {}).values()):
            process.kill()


class LocalExecutor(Executor):
    """Worker processes on this machine. A task whose worker dies is tried once more."""

    def __init__(self, num_workers: int) -> None:
        # One decision's arithmetic is far too small to share between threads.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        self.num_workers = num_workers
        self._threads = concurrent.futures.ThreadPoolExecutor(num_workers)
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._busy: set[_Worker] = set()
        # With fewer workers than cores, the system knows better which are free.
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._cores = cores if len(cores) == num_workers else set()
        self._generation = 0
        self._lock = threading.Lock()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return self._threads.submit(self._run, self._generation, fn, args, kwargs)

    def _run(self, generation: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for attempt in range(2):
            with self._lock:
                if generation != self._generation:
                    raise concurrent.futures.CancelledError
                worker = self._new_worker() if attempt or self._idle.empty() else self._idle.get()
                try:
                    future = worker.pool.submit(fn, *args, **kwargs)
                except BrokenProcessPool:
                    continue
                self._busy.add(worker)
            died = isinstance(future.exception(), BrokenProcessPool)
            with self._lock:
                self._busy.remove(worker)
                if not died and generation == self._generation:
                    self._idle.put(worker)
                    return future.result()
            worker.pool.shutdown()
        return Failure("its worker process died twice. Is the machine out of memory?")

    def _new_worker(self) -> _Worker:
        taken = {worker.core for worker in (*self._busy, *self._idle.queue)}
        return _Worker(min(self._cores - taken, default=None))

    def abandon(self) -> None:
        with self._lock:
            self._generation += 1
            for worker in self._busy:
                worker.kill()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self.abandon()
        self._threads.shutdown(cancel_futures=cancel_futures)
        while not self._idle.empty():
            worker = self._idle.get()
            worker.kill()
            worker.pool.shutdown()
