"""The one loop that answers a compiler's questions: for collecting, tuning and deploying."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys

from compiler_opt import errors
from compiler_opt.llvm import process, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

HEURISTIC_FEATURE = "inlining_default"
MAX_DECISIONS = 2_000_000
# LLVM stops asking, and inlining, once the IR has grown by this factor. Its own limit of 2
# would stop the heuristic itself on small modules.
UNLIMITED_GROWTH = 1000


def inliner_flags(base: str, growth_limit: float = UNLIMITED_GROWTH) -> list[str]:
    """Flags that make clang, as a driver or as -cc1, ask about inlining on the channel `base`."""
    options = (
        "-enable-ml-inliner=release",
        f"-inliner-interactive-channel-base={base}",
        "-inliner-interactive-include-default",
        f"-ml-advisor-size-increase-threshold={growth_limit}",
    )
    return [argument for option in options for argument in ("-mllvm", option)]


class Advisor:
    """Answers the questions of one compile. This one never inlines."""

    growth_limit: float = UNLIMITED_GROWTH

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        """Called before the first question. `stderr` grows as the compiler prints."""

    def advise(self, observation: bytes) -> int | bytes:
        """Returns the advice for the raw tensors: a whole number, or a raw tensor."""
        return 0


class Heuristic(Advisor):
    """Decides as clang would."""

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        if HEURISTIC_FEATURE not in header.spans:
            raise errors.ProtocolError(f"the header has no {HEURISTIC_FEATURE}")
        self._span = header.spans[HEURISTIC_FEATURE]

    def advise(self, observation: bytes) -> int:
        return 1 if any(observation[self._span]) else 0


class Replay(Advisor):
    """Gives recorded decisions again."""

    def __init__(self, decisions: Sequence[int]) -> None:
        self._decisions = iter(decisions)

    def advise(self, observation: bytes) -> int:
        decision = next(self._decisions, None)
        if decision is None:
            raise errors.PlanError("the compiler asks for more decisions than were recorded")
        return decision


class Episode:
    """All that was asked and answered in one compile. With no question, there may be no header."""

    def __init__(self) -> None:
        self.header = protocol.Header(())
        self.observations: list[bytes] = []
        self.decisions: list[int | bytes] = []
        self.stderr = b""


def run(
    command: Sequence[str],
    base: str,
    advisor: Advisor,
    limits: process.Limits = process.DEFAULT_LIMITS,
    *,
    stdout: int | None = subprocess.DEVNULL,
) -> Episode:
    """Runs a compiler that was told to use the channel `base`, and answers it.

    Raises process.ToolError if it fails, breaks a limit or breaks the protocol.
    """
    with contextlib.ExitStack() as stack:
        questions, _ = _open_fifo(base + ".out", stack)
        _, answers = _open_fifo(base + ".in", stack)
        compiler = stack.enter_context(process.Process(command, limits, stdout=stdout))
        episode, reader = Episode(), protocol.Reader()
        try:
            compiler.wait(questions, _answerer(compiler, reader, advisor, episode, answers))
            reader.finish()
        except errors.ProtocolError as error:
            raise compiler.failure(f"broke the interactive protocol: {error}") from None
        episode.header = reader.header or episode.header
        episode.stderr = bytes(compiler.stderr)
        return episode


def _open_fifo(path: str, stack: contextlib.ExitStack) -> tuple[int, int]:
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


def _answerer(
    compiler: process.Process,
    reader: protocol.Reader,
    advisor: Advisor,
    episode: Episode,
    answers: int,
) -> Callable[[bytes], None]:
    observations, decisions = episode.observations, episode.decisions
    encoded: dict[int, bytes] = {}

    def begin() -> None:
        if reader.header is None or reader.header.advice is None:
            raise errors.ProtocolError("the header does not describe the advice")
        encoded.update({n: n.to_bytes(reader.header.advice.nbytes, sys.byteorder) for n in (0, 1)})
        advisor.start(reader.header, compiler.stderr)

    def on_data(data: bytes) -> None:
        for observation in reader.observations(data):
            if not decisions:
                begin()
            elif len(decisions) >= MAX_DECISIONS:
                raise compiler.failure(f"asked for more than {MAX_DECISIONS:,} decisions")
            advice = advisor.advise(observation)
            if isinstance(advice, bytes):
                raw = advice
            else:
                raw = encoded.get(advice) or advice.to_bytes(len(encoded[0]), sys.byteorder)
            _send(compiler, answers, raw)
            observations.append(observation)
            decisions.append(advice)

    return on_data


def _send(compiler: process.Process, descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            if not select.select([], [descriptor], [], 5)[1]:
                raise errors.ProtocolError("it does not read its advice") from None
            compiler.check_limits()
