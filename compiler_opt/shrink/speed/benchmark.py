"""Runs the user's benchmark, on the binaries that the tree holds or on others in their place."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import resource
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.builds import shell, swapping
from compiler_opt.shrink.speed import counters

_COST = re.compile(r"^[ \t]*cost[ \t]*:(.*)$", re.I | re.M)
_NUMBER = re.compile(r"(\d{1,3}(,\d{3})+|\d+)(\.\d*)?(e[+-]?\d+)?|\.\d+", re.I | re.A)
_NO_PLAN = {"COMPILER_OPT_PLAN": "", "COMPILER_OPT_POLICY": ""}


class BenchmarkError(errors.Error):
    """The benchmark failed, hung or printed a cost that cannot be read."""


class Run(NamedTuple):
    """One run of a benchmark. `cost` is the command's own.

    `is_cost_hidden` says that it printed more after one.
    """

    cost: float | None
    instructions: int | None
    cpu_seconds: float
    seconds: float
    is_cost_hidden: bool = False


@dataclasses.dataclass
class Benchmark:
    """The user's command, and the deadline of one run.

    With `pipefail`, a pipeline fails if any of its commands does, and not only its last.
    """

    command: str
    seconds: float
    event: tuple[int, int] = counters.INSTRUCTIONS
    pipefail: bool = False

    def run(self, variables: Mapping[str, str] | None = None) -> Run:
        """Raises BenchmarkError."""
        command = self.command
        if self.pipefail:  # Not every /bin/sh has it.
            command = shlex.join(["exec", "bash", "--posix", "-o", "pipefail", "-c", command])
        used, started, counter = _cpu_seconds(), time.monotonic(), counters.Counter(self.event)
        try:
            ending, printed = shell.run(command, _NO_PLAN | {**(variables or {})}, self.seconds)
        finally:
            instructions = counter.stop()
        times = _cpu_seconds() - used, time.monotonic() - started
        if ending:
            raise BenchmarkError(f"--benchmark_command {ending}:\n{printed}".rstrip(":\n"))
        cost = own_cost(printed)
        return Run(cost, instructions, *times, cost is None and bool(_COST.search(printed)))


def own_cost(printed: str) -> float | None:
    """That of a last line `cost: N`. Raises BenchmarkError if N is anything but a cost."""
    last = printed.lstrip("\ufeff").rstrip().rpartition("\n")[2]
    if not (match := _COST.match(last)):
        return None
    text = match[1].strip()
    if not _NUMBER.fullmatch(text) or not 0 < float(text.replace(",", "")) < math.inf:
        raise BenchmarkError(
            f"--benchmark_command ended with {last.strip()[:200]!r}. Make its last line `cost: N`, "
            "where N is a number above 0 with no unit, such as 1200 or 0.25."
        )
    return float(text.replace(",", ""))


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def copies(binaries: Sequence[str], scratch: str) -> dict[str, str]:
    """By the real path of each binary, a copy of it as it is now."""
    directory, paths = tempfile.mkdtemp(dir=scratch), map(os.path.realpath, binaries)
    return {path: shutil.copy2(path, f"{directory}/{at}") for at, path in enumerate(paths)}


def put(stored: Mapping[str, str]) -> None:
    """Undoes `copies`."""
    for path, copy in stored.items():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        shutil.copy2(copy, path)


@contextlib.contextmanager
def set_aside(binaries: Sequence[str]) -> Iterator[dict[str, str]]:
    """Takes the binaries out of the tree for a while. Yields where each is, as `copies` does."""
    with contextlib.ExitStack() as stack:
        paths = set(map(os.path.realpath, binaries))
        yield {path: stack.enter_context(swapping.set_aside(path)) for path in paths}
