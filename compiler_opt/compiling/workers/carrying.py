"""Sends the user's own code along with each task."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any

from compiler_opt.base import user_code
from compiler_opt.compiling.workers import executors
from compiler_opt.policies import loading


class _Installer:
    """Installs the code as it is unpickled, which is before the task that needs its classes."""

    def __init__(self, code: user_code.UserCode) -> None:
        self._code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self._code,)


def _install(code: user_code.UserCode) -> None:
    if user_code.install(code):
        loading.forget()  # A policy holds its problem, which may be an earlier run's.


def _call(installer: object, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class CarryingExecutor(executors.Executor):
    """Another executor, whose workers get the user's modules and their gin bindings."""

    def __init__(self, executor: executors.Executor, code: user_code.UserCode) -> None:
        self._executor, self._installer = executor, _Installer(code)
        self.num_workers = executor.num_workers

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future:
        return self._executor.submit(_call, self._installer, fn, *args, **kwargs)

    def abandon(self) -> None:
        self._executor.abandon()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._executor.shutdown(wait, cancel_futures=cancel_futures)
