"""Compares policies on the modules that all of them compiled, with bootstrap intervals."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from compiler_opt import errors
from compiler_opt.base import results

_RESAMPLES, _PERCENTILES, _REGRESSIONS = 2000, (2.5, 97.5), 10


class Interval(NamedTuple):
    """In percent of the heuristic's total."""

    saved: float
    low: float
    high: float


def compare(evaluations: Mapping[str, results.Evaluation], seed: int) -> dict[str, Any]:
    """The result as it is stored. Each resample draws the same modules for every policy."""
    rows = [{row["name"]: row for row in each["modules"]} for each in evaluations.values()]
    names = sorted(set(rows[0]).intersection(*rows))
    default = np.array([rows[0][name]["default_size"] for name in names], float)
    if not default.any():
        raise errors.Error("no module with a cost compiled under every policy. Leave one out.")
    saved = default - np.array([[own[name]["policy_size"] for name in names] for own in rows])
    generator, count = np.random.default_rng(seed), len(names)
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    resampled = np.array([_percent(saved[:, drawn], default[drawn]) for drawn in draws])
    whole = _percent(saved, default)

    def interval(weights: np.ndarray) -> dict[str, float]:
        low, high = np.percentile(resampled @ weights, _PERCENTILES).tolist()
        return Interval(float(whole @ weights), low, high)._asdict()

    labels, each = list(evaluations), np.eye(len(rows))
    policies = [
        {
            "policy": label,
            **interval(each[at]),
            "policy_size": sum(rows[at][name]["policy_size"] for name in names),
            "wins": int((saved[at] > 0).sum()),
            "losses": int((saved[at] < 0).sum()),
            "ties": int((saved[at] == 0).sum()),
            "regressions": [
                rows[at][names[i]] for i in saved[at].argsort()[:_REGRESSIONS] if saved[at, i] < 0
            ],
            "failures": evaluations[label]["failures"],
        }
        for at, label in enumerate(labels)
    ]
    ranked = np.argsort(-whole, kind="stable").tolist()
    first = evaluations[labels[0]]
    return {
        "format_version": results.FORMAT_VERSION,
        "kind": "comparison",
        "counts": first["counts"],
        "compared": count,
        "left_out": len({f["name"] for each in evaluations.values() for f in each["failures"]}),
        "default_size": sum(rows[0][name]["default_size"] for name in names),
        "policies": [policies[at] for at in ranked],
        "pairs": [
            {"policy": labels[a], "against": labels[b], **interval(each[a] - each[b])}
            for a, b in itertools.combinations(ranked, 2)
        ],
        "settings": {k: v for k, v in first["settings"].items() if k != "policy"} | {"seed": seed},
    }


def _percent(saved: np.ndarray, default: np.ndarray) -> np.ndarray:
    return 100 * saved.sum(axis=1) / (abs(default.sum()) or 1)
