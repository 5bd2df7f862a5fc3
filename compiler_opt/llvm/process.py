"""Runs a tool so that it has a deadline and a memory cap, and cannot outlive its host."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import shlex
import signal
import subprocess
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# Clang spins for ever once its host is gone. The shell's stdin is a pipe that only the host
# holds, so however the host dies, the read returns and the whole process group is killed.
# Unlike prctl, this works on macOS and reaches a launcher's children.
_GUARD = """exec 3<&0 </dev/null
(read _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
"$@" 3<&-
status=$?
kill -s KILL $!
wait 2>/dev/null
exit $status"""

_CHECK_SECONDS, _CHECK_MILLISECONDS = 0.5, 500
_SHOWN_STDERR_BYTES = 16 << 10
_MAX_STDOUT_BYTES, _MAX_STDERR_BYTES = 256 << 20, 32 << 20


class Limits(collections.namedtuple("Limits", "seconds memory_bytes", defaults=(300.0, 8 << 30))):
    """What one compile may use. None lifts a limit."""


DEFAULT_LIMITS = Limits()


class ToolError(subprocess.CalledProcessError):
    """A tool failed or was stopped. `cmd` reproduces it and `stderr` is what it printed."""

    def __init__(self, returncode: int, cmd: Sequence[str], stderr: str, reason: str) -> None:
        super().__init__(returncode, list(cmd), None, stderr)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ToolError, (self.returncode, self.cmd, self.stderr, self.reason)

    def __str__(self) -> str:
        return f"{self.reason}\n{self.stderr.rstrip()}\ncommand: {shlex.join(self.cmd)}"


class Process:
    """A running tool. Leaving the `with` block kills all that it started."""

    def __init__(
        self,
        command: Sequence[str],
        limits: Limits = DEFAULT_LIMITS,
        *,
        cwd: str | None = None,
        stdout: int | None = subprocess.PIPE,
    ) -> None:
        self.command = list(command)
        self.stdout = bytearray()
        self.stderr = bytearray()
        self._limits = limits
        self._started = time.monotonic()
        self._next_check = self._started + _CHECK_SECONDS
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "compiler-opt", *command],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=cwd,
            start_new_session=True,
        )
        self._poll = select.poll()
        self._sinks: dict[int, bytearray] = {}  # For each stream that is still open.
        for stream, sink in ((self._shell.stdout, self.stdout), (self._shell.stderr, self.stderr)):
            if stream is not None:
                self._poll.register(stream, select.POLLIN)
                self._sinks[stream.fileno()] = sink

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.__exit__(None, None, None)

    def restart_clock(self) -> None:
        """Counts the deadline from now, for a host that takes its own time between answers."""
        self._started = time.monotonic()

    def watch(self, descriptor: int) -> None:
        """Makes `read` return what the tool sends to a descriptor."""
        self._poll.register(descriptor, select.POLLIN)

    def wait(self) -> None:
        """Waits for success."""
        while self.read():
            pass

    def read(self) -> tuple[int, bytes] | None:
        """The next (watched descriptor, data), or None once the tool has succeeded.

        By then, `stderr` has all that the tool printed before it sent the data.
        """
        poll, sinks = self._poll.poll, self._sinks
        while True:
            if time.monotonic() >= self._next_check:
                self.check_limits()
            events = poll(_CHECK_MILLISECONDS if sinks else 0)
            printed = False
            for ready, _ in events:
                if ready in sinks:
                    printed = True
                    self._drain(ready)
            if events and not printed:
                return events[0][0], os.read(events[0][0], 1 << 16)
            if not events and (not sinks or self._shell.poll() is not None):
                # The shell holds the streams to its end, so this does not block.
                self._shell.wait()
                break
        status = self._shell.returncode
        if status > 128 or status < 0:
            number = status - 128 if status > 0 else -status
            raise self.failure(f"was killed by signal {number}", -number)
        if status:
            raise self.failure(f"exited with status {status}", status)
        return None

    def failure(self, what: str, returncode: int = -signal.SIGKILL) -> ToolError:
        text = self.stderr
        if len(text) > _SHOWN_STDERR_BYTES:
            half = _SHOWN_STDERR_BYTES // 2
            text = text[:half] + b"\n[...]\n" + text[-half:]
        reason = f"{os.path.basename(self.command[0])} {what}"
        return ToolError(returncode, self.command, text.decode(errors="replace"), reason)

    def check_limits(self) -> None:
        now = time.monotonic()
        self._next_check = now + _CHECK_SECONDS
        seconds, memory = self._limits
        if seconds is not None and now - self._started > seconds:
            raise self.failure(f"ran past its deadline of {seconds:.3g} s")
        if memory is not None and self._resident_bytes() > memory:
            raise self.failure(f"used more than its memory cap of {memory >> 20} MB")

    def _drain(self, descriptor: int) -> None:
        data, sink = os.read(descriptor, 1 << 16), self._sinks[descriptor]
        if not data:
            self._poll.unregister(descriptor)
            del self._sinks[descriptor]
        sink.extend(data)
        if len(sink) > (_MAX_STDOUT_BYTES if sink is self.stdout else _MAX_STDERR_BYTES):
            raise self.failure("printed without end")

    def _resident_bytes(self) -> int:
        # Polled, because macOS ignores setrlimit for memory.
        import psutil

        try:
            children = psutil.Process(self._shell.pid).children(recursive=True)
            return sum(child.memory_info().rss for child in children)
        except psutil.Error:
            return 0


def run(command: Sequence[str], limits: Limits = DEFAULT_LIMITS, cwd: str | None = None) -> Process:
    """Runs a tool to its end. Raises ToolError unless it succeeds."""
    with Process(command, limits, cwd=cwd) as process:
        process.wait()
    return process
