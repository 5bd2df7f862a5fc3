"""The two ways to judge a policy on held-out modules."""

from __future__ import annotations

import numpy as np

from compiler_opt.policies import network
from compiler_opt.rl import costs
from compiler_opt.training import dataset
from compiler_opt.training.algorithms.interface import Verdict
from compiler_opt.training.context import Context


def by_agreement(policy: network.Network, data: dataset.Lanes) -> Verdict:
    """By its cross-entropy on stored decisions."""

    def sums(table: dataset.Table) -> np.ndarray:
        logits, weight = policy.logits(table["inputs"].astype(np.float64)), table["weight"]
        leads = logits - np.take_along_axis(logits, table["decision"][:, None], 1)
        agrees = (leads >= 0).sum(axis=1) == 1
        return np.array([weight @ np.logaddexp.reduce(leads, 1), weight @ agrees, weight.sum()])

    loss, agreed, weight = data.total(sums).tolist()
    figures = {"held_out_loss": loss / weight, "held_out_agreement": agreed / weight}
    return Verdict(loss / weight, figures)


def by_size(policy: network.Network, context: Context) -> Verdict:
    """By compiling with it."""
    sizes = np.zeros(2)
    context.on_chief(lambda: np.copyto(sizes, context.judges.sizes_under(context.stored(policy))))
    default, size = context.placement.sum(sizes).tolist()
    figures = {
        "held_out_saving": (saving := costs.saving(default, size)),
        "held_out_default_size": default,
        "held_out_policy_size": size,
    }
    return Verdict(1 - saving, figures)
