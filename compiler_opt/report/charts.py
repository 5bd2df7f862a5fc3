"""Charts, as SVG to put inside a page."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
from matplotlib import figure, ticker

_COLOUR = "#1565c0"


def line(x: Sequence[float], y: Sequence[float], x_label: str, y_label: str) -> str:
    chart = figure.Figure((4.6, 2.8), layout="constrained")
    axes = chart.subplots()
    axes.plot(x, y, color=_COLOUR, marker="o" if len(x) < 40 else "", markersize=3)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": y_label + x_label}):
        chart.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
