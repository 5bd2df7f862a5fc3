"""What each episode of one compile cost: each function's size or spills, and the share saved."""

from __future__ import annotations

from typing import NamedTuple

SPILL_COST = "spill_cost"


class Costs(NamedTuple):
    """A compile's text size, and by episode, the bytes and the cost that the reward counts."""

    size: int
    sizes: dict[str, int]
    costs: dict[str, float]


def saving(before: float, after: float, reward: str = "") -> float:
    """The share of a cost that went. Many functions spill nothing, so there both count 1 more."""
    floor = 1 if reward == SPILL_COST else 0
    share = 1 - (after + floor) / (before + floor)
    return share if before + floor > 0 else -share  # Lower is better below 0 too.
