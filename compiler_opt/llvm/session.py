"""One compile over LLVM's interactive channels, stepped by its caller.

with Session(command, [base]) as session:
    while question := session.next_question():
        session.advise(decide(question))
"""

from __future__ import annotations

import collections
import contextlib
import os
import select
import subprocess

from compiler_opt import errors
from compiler_opt.llvm import process, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_DECISIONS = 2_000_000


class Question(collections.namedtuple("Question", "channel context observation")):
    """The channel's index, the module or function at hand, and the features' raw bytes."""

    __slots__ = ()


class Episode:
    """All that was asked and answered on one channel. With no question, there may be no header."""

    def __init__(self) -> None:
        self.header = protocol.Header(())
        self.contexts: list[str | None] = []
        self.observations: list[bytes] = []
        self.decisions: list[protocol.Advice] = []


class Advisor:
    """Answers the questions on one channel of one compile."""

    is_learned = False  # A model can go astray, so a problem may set it bounds.
    takes_its_time = False  # Then the compile's deadline counts from each answer.

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        """Called before the first question. `stderr` grows as the compiler prints."""

    def advise(self, question: Question) -> protocol.Advice:
        """Returns a value of the type that the header gives for the advice."""
        raise NotImplementedError


class Replay(Advisor):
    """Gives recorded decisions again."""

    def __init__(self, decisions: Sequence[protocol.Advice]) -> None:
        self._decisions = iter(decisions)

    def advise(self, question: Question) -> protocol.Advice:
        decision = next(self._decisions, None)
        if decision is None:
            raise errors.PlanError("the compiler asks for more decisions than were recorded")
        return decision


class Session:
    """A running compiler that was told to use the channels `bases`.

    Its methods raise process.ToolError if the compiler fails, breaks a limit or breaks the
    protocol. Leaving the `with` block kills it, answered or not.
    """

    def __init__(
        self,
        command: Sequence[str],
        bases: Sequence[str],
        limits: process.Limits = process.DEFAULT_LIMITS,
        *,
        stdout: int | None = subprocess.DEVNULL,
        cwd: str | None = None,
    ) -> None:
        self.episodes = [Episode() for _ in bases]
        self._readers = [protocol.Reader() for _ in bases]
        self._waiting: collections.deque[Question] = collections.deque()
        with contextlib.ExitStack() as stack:
            self._channels = {open_fifo(b + ".out", stack)[0]: i for i, b in enumerate(bases)}
            self._answers = [open_fifo(base + ".in", stack)[1] for base in bases]
            self._compiler = stack.enter_context(
                process.Process(command, limits, cwd=cwd, stdout=stdout)
            )
            for descriptor in self._channels:
                self._compiler.watch(descriptor)
            self.close = stack.pop_all().close
        self.stderr, self.restart_clock = self._compiler.stderr, self._compiler.restart_clock

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def next_question(self) -> Question | None:
        """The question that waits for advice, or None once the compiler has succeeded."""
        waiting = self._waiting
        try:
            while not waiting:
                if (arrived := self._compiler.read()) is None:
                    self._finish()
                    return None
                channel = self._channels[arrived[0]]
                reader, episode = self._readers[channel], self.episodes[channel]
                for observation in reader.observations(arrived[1]):
                    waiting.append(Question(channel, reader.context, observation))
                if waiting and not episode.decisions:
                    if reader.header is None or reader.header.advice is None:
                        raise errors.ProtocolError("the header does not describe the advice")
                    episode.header = reader.header
        except errors.ProtocolError as error:
            raise self._broken(error) from None
        return waiting[0]

    def advise(self, advice: protocol.Advice) -> None:
        """Answers the question that `next_question` gave."""
        channel, context, observation = self._waiting[0]
        episode = self.episodes[channel]
        if len(episode.decisions) >= MAX_DECISIONS:
            raise self._compiler.failure(f"asked for more than {MAX_DECISIONS:,} decisions")
        if not episode.header.is_legal(advice, observation):  # Clang would crash, or worse.
            raise self._compiler.failure(
                f"was not sent the advice {advice}, which its mask forbids"
            )
        data, descriptor = episode.header.pack_advice(advice), self._answers[channel]
        self._waiting.popleft()
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                if not select.select([], [descriptor], [], 5)[1]:
                    raise self._broken("it does not read its advice") from None
                self._compiler.check_limits()
        episode.contexts.append(context)
        episode.observations.append(observation)
        episode.decisions.append(advice)

    def answer_all(self, *advisors: Advisor) -> None:
        """Steps the compile to its end, with one advisor for each channel."""
        try:
            while question := self.next_question():
                episode, advisor = self.episodes[question[0]], advisors[question[0]]
                if not episode.decisions:
                    advisor.start(episode.header, self.stderr)
                advice = advisor.advise(question)
                if advisor.takes_its_time:
                    self.restart_clock()
                self.advise(advice)
        except errors.ProtocolError as error:
            raise self._broken(error) from None

    def _finish(self) -> None:
        for reader, episode in zip(self._readers, self.episodes, strict=True):
            reader.finish()
            episode.header = reader.header or episode.header

    def _broken(self, how: object) -> process.ToolError:
        return self._compiler.failure(f"broke the interactive protocol: {how}")


def open_fifo(path: str, stack: contextlib.ExitStack) -> tuple[int, int]:
    # Holding both ends means that no open blocks, even if clang never comes.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # A killed run's.
    os.mkfifo(path, 0o600)
    stack.callback(os.unlink, path)
    ends = []
    for mode in (os.O_RDONLY, os.O_WRONLY):
        ends.append(os.open(path, mode | os.O_NONBLOCK))
        stack.callback(os.close, ends[-1])
    return ends[0], ends[1]
