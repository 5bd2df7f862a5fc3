"""A network with a gate and a skip connection, which a stack of ReLU layers does not have."""

import gin
import numpy as np


@gin.configurable
def gated(features, width=16):
    gate = features.dense(width).sigmoid()
    return np.concatenate([gate * np.tanh(features.dense(width)), features], -1)
