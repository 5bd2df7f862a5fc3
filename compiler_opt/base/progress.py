"""Progress: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """Prints a line to stderr without breaking a bar."""
    if tqdm := sys.modules.get("tqdm"):  # Until it is imported, there is no bar.
        tqdm.tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr)


class Progress:
    """One stage's progress, shown for the length of a `with` block."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, done
        self._printed = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            import tqdm  # It takes as long to import as NumPy, and workers never draw a bar.

            self._bar = tqdm.tqdm(desc=label, total=total, unit=unit, initial=done, leave=False)

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            total = f"/{self._total}" if self._total else ""
            say(f"{self._label}: {self._done}{total} {self._unit}{', ' if note else ''}{note}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def duration(seconds: float) -> str:
    """As --time_budget takes it."""
    return f"{seconds:.0f}s" if seconds < 120 else f"{round(seconds / 60, 1):g}m"


def time_left(deadline: float) -> str:
    """The end of a line of progress, if there is a deadline by `time.monotonic`."""
    seconds = max(deadline - time.monotonic(), 0)
    return "" if seconds == float("inf") else f", {duration(seconds)} left"


def cost_change(before: float, after: float) -> str:
    """As `size_change`, for a cost in the user's own unit, which may be fractional."""
    share = abs((before - after) / before) if before else 0
    direction = "lower" if after <= before else "higher"
    return f"{before:,.10g} -> {after:,.10g} ({abs(before - after):,.6g} {direction}, {share:.2%})"


def size_change(before: int, after: int) -> str:
    """Words for a change in size, as every command prints it."""
    share = abs(before - after) / before if before else 0
    direction = "smaller" if after <= before else "larger"
    return f"{before:,} -> {after:,} bytes ({abs(before - after):,} {direction}, {share:.2%})"
