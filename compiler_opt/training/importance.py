"""Which features a policy leans on."""

from __future__ import annotations

import numpy as np

from compiler_opt.policies import network
from compiler_opt.training import dataset


def of_features(policy: network.Network, data: dataset.Lanes) -> dict[str, float]:
    """For each feature, the share of decisions that change when its values are shuffled."""

    def changes(table: dataset.Table) -> np.ndarray:
        generator = np.random.default_rng(0)
        inputs = table["inputs"][generator.permutation(len(table["inputs"]))[:2000]]
        usual, counts = policy.logits(inputs).argmax(axis=1), [len(inputs)]
        for spec in policy.features:
            columns, shuffled = policy.inputs.columns(spec.name), inputs.copy()
            shuffled[..., columns] = generator.permutation(inputs[..., columns])
            counts.append((policy.logits(shuffled).argmax(axis=1) != usual).sum())
        return np.array(counts)

    total, *counts = data.total(changes)
    return {spec.name: float(n / total) for spec, n in zip(policy.features, counts, strict=True)}
