"""Chooses where training runs: one device, several, several machines, or a TPU."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.training import replicas


class Placement:
    """A strategy, and this process's part in it."""

    def __init__(
        self, strategy: Any, *, is_chief: bool = True, spans_processes: bool = False
    ) -> None:
        self.strategy, self.is_chief, self.spans_processes = strategy, is_chief, spans_processes
        self.local_ids = replicas.local_ids(strategy)
        with strategy.scope():
            self.num_replicas = replicas.num_replicas()

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Adds an array up over all processes. It waits for them, so it is also a barrier."""
        if not self.spans_processes:
            return values
        values = np.asarray(values, np.float64)
        parts = [values * (index == 0) for index in range(len(self.local_ids))]
        packed = replicas.pack(parts, self.strategy)
        return np.asarray(self.strategy.reduce("SUM", packed, axis=None))

    def from_chief(self, value: float) -> float:
        return float(self.sum(np.array([value if self.is_chief else 0.0]))[0])


def create(num_replicas: int | None = None, tpu: str | None = None) -> Placement:
    """Call it before any other use of TensorFlow, which fixes the devices."""
    if tpu is not None:
        return Placement(_tpu(tpu, num_replicas))
    with quietly():
        accelerators = tf.config.list_physical_devices("GPU")
    if os.environ.get("TF_CONFIG"):
        return _multi_worker(num_replicas)
    if accelerators and (num_replicas or 1) > len(accelerators):
        raise errors.TrainingError(
            f"--num_replicas is {num_replicas}, and there are {len(accelerators)} GPUs."
        )
    kind, count = "GPU" if accelerators else "CPU", num_replicas or 1
    if count == 1:
        return Placement(tf.distribute.OneDeviceStrategy(f"/{kind}:0"))
    if not accelerators:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    return Placement(tf.distribute.MirroredStrategy([f"/{kind}:{index}" for index in range(count)]))


def _multi_worker(num_replicas: int | None) -> Placement:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, kind, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        cluster[kind][index]
    except (ValueError, LookupError, TypeError) as error:
        raise errors.TrainingError(
            f"TF_CONFIG is not usable ({error!r}). It reads like: "
            '{"cluster": {"worker": ["a:1234", "b:1234"]}, "task": {"type": "worker", "index": 0}}'
        ) from None
    with quietly():
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    _check_count(strategy, num_replicas, "TF_CONFIG")
    is_chief = kind == "chief" or ("chief" not in cluster and index == 0)
    return Placement(strategy, is_chief=is_chief, spans_processes=True)


def _tpu(name: str, num_replicas: int | None) -> Any:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, OSError, RuntimeError, ValueError, ImportError) as error:
        cause = str(getattr(error, "message", error)).partition("\n")[0]
        raise errors.TrainingError(
            f"cannot use the TPU {name!r}: {cause}\nSet its VM up with tools/tpu_setup.py."
        ) from None
    _check_count(strategy, num_replicas, f"the TPU {name!r}")
    return strategy


def _check_count(strategy: Any, wanted: int | None, source: str) -> None:
    if wanted not in (None, strategy.num_replicas_in_sync):
        raise errors.TrainingError(
            f"--num_replicas is {wanted}, and {source} gives {strategy.num_replicas_in_sync}. "
            "Leave the flag out."
        )
