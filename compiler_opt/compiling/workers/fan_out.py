"""Runs one task for each module, shows progress, and keeps account of those that fail."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import math
import operator
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from compiler_opt import errors
from compiler_opt.base import progress, results, user_code
from compiler_opt.compiling.workers import executors

_Key = TypeVar("_Key")
_PRINTED_IN_FULL = 20


class FanOut:
    """One stage of a command, such as "collect". Use it in a `with` block, for its progress bar.

    A task that fails is reported and left out, and costs no other task.
    """

    def __init__(
        self,
        executor: executors.Executor,
        label: str,
        total: int | None,
        *,
        done: int = 0,
        unit: str = "modules",
    ) -> None:
        self._executor, self._total = executor, total
        self._bar = progress.Progress(label, total, unit, done)
        self.failures: list[results.FailedModule] = []
        self.finished = 0  # Failed or not.

    def __enter__(self) -> FanOut:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.__exit__(*exception)

    def run(
        self,
        tasks: Iterable[tuple[_Key, executors.Task]],
        *,
        name: Callable[[_Key], str] = operator.attrgetter("name"),
        deadline: Callable[[], float] = lambda: math.inf,
        advance: Callable[[_Key, Any], tuple[int, str]] | None = None,
    ) -> Iterator[tuple[_Key, Any]]:
        """Yields (key, result) as tasks succeed, with only a few in flight at once.

        Once `time.monotonic()` passes `deadline()`, the rest are abandoned. `advance` gives a
        result's units of progress and a note for the bar; by default each task is one unit.
        """
        for key, result in _as_finished(self._executor, iter(tasks), deadline):
            self.finished += 1
            if isinstance(result, executors.Failure):
                self._report(name(key), result.message)
                self._bar.advance(int(advance is None))
            else:
                self._bar.advance(*(advance(key, result) if advance else (1, "")))
                yield key, result

    def check(self, max_failure_share: float) -> None:
        """Ends a run in which too many modules failed."""
        if self._total and len(self.failures) > max_failure_share * self._total:
            raise errors.Error(
                f"{len(self.failures)} of {self._total} modules failed, which is more than "
                f"{max_failure_share:.0%}. Fix the failures above, or allow more with "
                "--gin_bindings=Compile.max_failure_share=1."
            )

    def _report(self, name: str, message: str) -> None:
        self.failures.append({"name": name, "message": message})
        in_full = len(self.failures) <= _PRINTED_IN_FULL
        progress.say(f"failed {name}: {message if in_full else message.partition(chr(10))[0]}")


def _attempt(task: executors.Task) -> Any:
    try:
        return task()
    except (
        subprocess.CalledProcessError,
        subprocess.TimeoutExpired,
        errors.CorpusError,
        errors.ObjectError,
        errors.ProtocolError,
    ) as error:
        stderr = getattr(error, "stderr", None) or ""
        stderr = stderr.decode(errors="replace") if isinstance(stderr, bytes) else stderr
        text = str(error)
        return executors.Failure(text if stderr.strip() in text else f"{text}\n{stderr}")
    except Exception as error:
        if explained := user_code.explain(error):
            raise explained from None
        raise


def _as_finished(
    executor: executors.Executor,
    waiting: Iterator[tuple[_Key, executors.Task]],
    deadline: Callable[[], float],
) -> Iterator[tuple[_Key, Any]]:
    running: dict[concurrent.futures.Future, _Key] = {}
    try:
        while (left := deadline() - time.monotonic()) > 0:
            for key, task in itertools.islice(waiting, 2 * executor.num_workers - len(running)):
                running[executor.submit(_attempt, task)] = key
            if not running:
                return
            done, _ = concurrent.futures.wait(
                running, min(left, 60), concurrent.futures.FIRST_COMPLETED
            )
            for future in [future for future in running if future in done]:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()
        if running:
            with contextlib.suppress(RuntimeError):
                executor.abandon()
