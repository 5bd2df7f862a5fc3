"""The row that each trial of flags leaves in the result, and its words."""

from __future__ import annotations

from collections.abc import Sequence

from compiler_opt.base.results import FlagTrial, Outcome, RepairRound
from compiler_opt.shrink.guards import stack, turns
from compiler_opt.shrink.plan import build_flags

NO_TIME = "there was no time."
LIFTED_BY = {
    stack.GUARD: "--max_stack BYTES if there is stack to spare (--accept ROOT if it has no bound)",
    turns.GUARD: "--accept REGEX for a recursion that stays shallow",
}


def make(
    names: Sequence[str],
    outcome: Outcome,
    reason: str = "",
    saved: float | None = None,
    repairs: Sequence[RepairRound] = (),
) -> FlagTrial:
    """For the flags of some names."""
    flags, gain = build_flags.describe(names), None if saved is None else int(saved)
    return FlagTrial([*names], flags, outcome, reason.strip(), gain, [*repairs])


def allowing(names: Sequence[str]) -> str:
    """What a user types to allow some flags."""
    return " ".join(f"--allow {name}" for name in names)


def describe(row: FlagTrial) -> str:
    """A trial in one line."""
    saved = row.saved or 0
    would = f"would {'save' if saved >= 0 else 'add'} {abs(saved):,} bytes"
    outcome = {
        Outcome.USED: f"saves {saved:,} bytes.",
        Outcome.NO_GAIN: f"{would}.",
        Outcome.BROKE: "dropped, since",
        Outcome.REFUSED: f"{would}, and is refused, since" if row.saved else "refused, since",
        Outcome.NOT_ALLOWED: f"{would} with {allowing(row.names)}.",
        Outcome.NOT_TRIED: "not tried, since",
    }[row.outcome]
    return f"{row.flags}: {outcome} {row.reason}".rstrip()
