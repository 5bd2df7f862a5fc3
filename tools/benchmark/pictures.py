"""The manual's pictures, from what the other sections found."""

from __future__ import annotations

import pathlib
from typing import Any

from matplotlib import figure

from tools.benchmark import bench

_DOCS = pathlib.Path(__file__).parents[2] / "docs"


def _chart(x_label: str, y_label: str) -> tuple[figure.Figure, Any]:
    chart = figure.Figure((7, 3.2), dpi=110, layout="constrained")
    axes = chart.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return chart, axes


def _draw_tuning(on: bench.Bench) -> None:
    chart, axes = _chart("seconds of tune, on 2 cores", "saved against -Oz -flto, %")
    for name, row in on.figures("blind_lto").items():
        if isinstance(row, dict):
            axes.step(*zip((0, 0), *row["curve"], strict=True), where="post", label=name)
    chart.legend(frameon=False, loc="outside right center")
    chart.savefig(_DOCS / "tuning.png")


def pictures(on: bench.Bench) -> dict[str, Any]:
    """Draws docs/tuning.png from `blind_lto`."""
    _draw_tuning(on)
    return {}
