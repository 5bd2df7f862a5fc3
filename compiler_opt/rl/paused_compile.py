"""One run of any runner, paused at each decision until its caller answers.

A runner owns its loop, and so does an agent. So the runner gets a thread of its own, and a policy
that passes each question out.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import interface, loading
from compiler_opt.problems import problem as problems
from compiler_opt.rl import compilation_runner

_STOP = object()
_PATIENCE_SECONDS = 5


class Asked(NamedTuple):
    """A question, and the header that describes its observation."""

    header: protocol.Header
    question: session.Question


class _Stopped(BaseException):
    """Unwinds the runner, which ends its compiler."""


class PausedCompile(interface.PolicyAdvisor):
    """Call `wait`, and then `answer` until it gives a cost. It is the runner's policy too."""

    features = ()
    max_survivor_cost = None
    takes_its_time = True

    def __init__(
        self,
        runner: compilation_runner.CompilationRunner,
        problem: problems.Problem,
        file_paths: Sequence[str],
    ) -> None:
        self.problem = problem
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(runner, file_paths), daemon=True)
        self._thread.start()

    def wait(self) -> Asked | float:
        """The next question, or at the end the cost. Raises what the runner raised."""
        event = self._events.get()
        if isinstance(event, BaseException):
            raise event
        return event

    def answer(self, advice: protocol.Advice) -> Asked | float:
        self._answers.put(advice)
        return self.wait()

    def close(self) -> None:
        """Ends the compile, at once if it waits for an answer and else at its next question."""
        self._answers.put(_STOP)
        if threading.current_thread() is not self._thread:  # The collector may run on any thread.
            self._thread.join(_PATIENCE_SECONDS)

    def _run(self, runner: compilation_runner.CompilationRunner, paths: Sequence[str]) -> None:
        path = loading.InMemory("(the agent)")
        path.policy = self
        try:
            self._events.put(compilation_runner.run(runner, paths, path, reward_only=True)[1])
        except BaseException as error:
            self._events.put(error)

    def advisor(
        self, seed: int | None = None, *, is_c: bool = False, is_link: bool = False
    ) -> interface.PolicyAdvisor:
        return self

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._header = header

    def advise(self, question: session.Question) -> protocol.Advice:
        self._events.put(Asked(self._header, question))
        if (advice := self._answers.get()) is _STOP:
            raise _Stopped
        return advice

    def sampling_lists(self) -> traces.Trace:
        return {}
