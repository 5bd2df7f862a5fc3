"""Renders a plan's, an evaluation's or a training run's result as one self-contained page."""

from __future__ import annotations

import os
from typing import Any

import jinja2
import numpy as np

from compiler_opt import errors
from compiler_opt.base import records, results, views
from compiler_opt.llvm import demangle
from compiler_opt.tools.report import charts, treemap

# A curve's key, its label and its scale.
_LEARNING_CURVES = (
    ("held_out_saving", "held-out saving, %", 100),
    ("held_out_agreement", "held-out agreement, %", 100),
    ("held_out_loss", "held-out loss", 1),
    ("loss", "training loss", 1),
    ("return_percent", "reward, %", 1),
    ("entropy", "entropy", 1),
    ("kl", "KL divergence", 1),
)


def _charts(result: dict[str, Any]) -> list[str]:
    curve = result.get("curve", [])
    if result["kind"] == "training":
        axis = "compiles" if len({point["compiles"] for point in curve}) > 1 else "round"
        wanted = [(axis, *entry) for entry in _LEARNING_CURVES]
    else:
        wanted = [(axis, "saved", "bytes saved", 1) for axis in ("compiles", "seconds")]
    drawn = []
    for axis, key, label, scale in wanted:
        if points := [point for point in curve if key in point]:
            x, y = [p[axis] for p in points], [p[key] * scale for p in points]
            drawn.append(charts.line(x, y, axis, label))
    return drawn


def _late_share(curve: list[dict[str, float]]) -> float | None:
    """How much of a search's saving came in the second half of its compiles."""
    if len(curve) < 3 or not curve[-1].get("saved"):
        return None
    compiles, saved = ([point[key] for point in curve] for key in ("compiles", "saved"))
    return float(1 - np.interp((compiles[0] + compiles[-1]) / 2, compiles, saved) / saved[-1])


def _shipped_size(result: dict[str, Any]) -> int:
    return int(result["steps"][0]["text"] + result["steps"][0]["data"])


def _by_saving(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: row["policy_size"] - row["default_size"])


def _by_option(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row["option"], []).append(row)
    merged: list[dict[str, Any]] = [
        {
            "option": option,
            "saved": sum(row["saved"] for row in group),
            "module": group[0]["module"] if len(group) == 1 else f"{len(group)} modules",
        }
        for option, group in groups.items()
    ]
    return sorted(merged, key=lambda row: -row["saved"])


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "demangle": demangle.demangle,
        "bytes": "{:,}".format,
        "by_saving": _by_saving,
        "by_option": _by_option,
        "treemap": lambda found: treemap.trees(os.path.basename(found.binary), found.leaves),
    }
    return environment.get_template(name)


def explain(found: views.Explanation) -> str:
    """The page for one binary."""
    return _template("explain.html").render(found=found)


def comparison(result: dict[str, Any]) -> str:
    """The page for what `compare` found."""
    chart = charts.intervals(
        [(row["saved"], row["low"], row["high"]) for row in result["policies"]]
    )
    return _template("comparison.html").render(result=result, chart=chart)


def render(path: str) -> str:
    """The page for a result's file, or for the directory of a plan or a training run."""
    result = results.load(path)
    try:
        if result.get("kind") == "comparison":
            return comparison(result)
        best: dict[str, float] = next(
            (p for p in result.get("curve", []) if p.get("round") == result.get("best_round")), {}
        )
        speed = result.get("speed")
        speed = speed and records.convert(speed, results.Speed, path, errors.Error)
        return _template("page.html").render(
            explanations=records.convert(
                result.get("binaries", []), list[views.Explanation], path, errors.Error
            ),
            result=result,
            charts=_charts(result),
            late_share=_late_share(result.get("curve", [])),
            best=best,
            speed=speed,
            speed_chart=speed and charts.speed_against_size(speed, _shipped_size(result)),
        )
    except (jinja2.UndefinedError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise errors.Error(f"{path} is not a result of tune, evaluate or train: {error}") from None
