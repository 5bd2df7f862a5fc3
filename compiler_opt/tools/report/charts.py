"""Charts, as SVG to put inside a page."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import figure, ticker

from compiler_opt.base import results

_COLOUR, _GREY = "#1565c0", "#8a94a3"


def line(x: Sequence[float], y: Sequence[float], x_label: str, y_label: str) -> str:
    axes = _axes(x_label, y_label)
    axes.plot(x, y, color=_COLOUR, marker="o" if len(x) < 40 else "", markersize=3)
    return _svg(axes)


def speed_against_size(speed: results.Speed, shipped_size: int) -> str:
    axes = _axes("bytes of text and data", f"{speed.measure}, against shipped")
    for trial in speed.tried:
        axes.vlines(trial.size, trial.cost.low, trial.cost.high, color=_GREY)
    axes.scatter([t.size for t in speed.tried], [t.cost.middle for t in speed.tried], 14, _GREY)
    axes.axhline(1 + speed.limit / 100, color="#b3261e", linestyle="--", lw=1, label="limit")
    axes.scatter(shipped_size, 1, 40, "#1c2430", "s", label="shipped", zorder=3)
    axes.scatter(speed.plan.size, speed.plan.cost.middle, 40, _COLOUR, label="the plan", zorder=3)
    if least := min(speed.tried, key=lambda trial: trial.size, default=None):
        ring = {"facecolors": "none", "edgecolors": "#ef9a3c", "zorder": 3}
        axes.scatter(least.size, least.cost.middle, 130, label="smallest", **ring)
    axes.margins(0.1)
    axes.figure.legend(
        frameon=False, loc="outside upper center", ncols=4, fontsize=9, columnspacing=1
    )
    return _svg(axes)


def intervals(rows: Sequence[tuple[float, float, float]]) -> str:
    """Each row is a saving and its interval's ends."""
    axes, places = _axes("saved, %", "policy"), range(1, len(rows) + 1)
    middles, lows, highs = zip(*rows, strict=True)
    axes.axvline(0, color=_GREY, lw=1)
    axes.hlines(places, lows, highs, color=_COLOUR)
    axes.scatter(middles, places, 30, _COLOUR)
    axes.set(yticks=places, ylim=(len(rows) + 0.6, 0.4))
    return _svg(axes)


def _axes(x_label: str, y_label: str) -> Any:
    axes = figure.Figure((4.6, 2.8), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any) -> str:
    text, salt = io.StringIO(), axes.get_ylabel() + axes.get_xlabel()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": salt}):
        axes.figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
