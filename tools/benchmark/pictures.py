"""The manual's pictures, from what the other sections found."""

from __future__ import annotations

import pathlib
from typing import Any

from matplotlib import figure

from tools.benchmark import bench, projects

_DOCS = pathlib.Path(__file__).parents[2] / "docs"
_COLOURS = ("#1565c0", "#ef9a3c", "#9aa5b1")


def _chart(x_label: str, y_label: str) -> tuple[figure.Figure, Any]:
    chart = figure.Figure((7, 3.2), dpi=110, layout="constrained")
    axes = chart.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return chart, axes


def _draw_tuning(on: bench.Bench) -> None:
    names = [project.package for project in projects.BENCHMARK]
    chart, axes = _chart("", "linked text saved against -Oz, %")
    bars = (
        ("tune, 60 compiles a module", "tune", "linked %"),
        ("one flip a compile, 21 compiles", "rivals", "one flip %"),
        ("best -inline-threshold", "rivals", "threshold %"),
    )
    for index, (label, section, key) in enumerate(bars):
        places = [at + 0.28 * (index - 1) for at in range(len(names))]
        heights = [on.figures(section)[name][key] for name in names]
        drawn = axes.bar(places, heights, 0.26, label=label, color=_COLOURS[index])
        axes.bar_label(drawn, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(names)), names)
    axes.legend(frameon=False)
    chart.savefig(_DOCS / "tuning.png")


def _draw_learning(on: bench.Bench) -> None:
    chart, axes = _chart("compiles spent on training", "object text saved on unseen C++, %")
    for run, label, colour in zip(
        ("imitation", "ppo"), ("imitation", "PPO"), _COLOURS, strict=False
    ):
        axes.plot(
            *zip(*on.figures("curves")[run], strict=True),
            "o-",
            label=label,
            color=colour,
        )
    axes.set_xscale("log")
    axes.legend(frameon=False)
    chart.savefig(_DOCS / "learning.png")


def pictures(on: bench.Bench) -> dict[str, Any]:
    """Draws docs/tuning.png and docs/learning.png."""
    _draw_tuning(on)
    _draw_learning(on)
    return {"written": ["docs/tuning.png", "docs/learning.png"]}
