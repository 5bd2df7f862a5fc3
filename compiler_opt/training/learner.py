"""One gradient step, on every replica, for any agent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import network
from compiler_opt.training import agents, dataset, replicas, settings, strategy


def decayed(learning_rate: float, decay: float, round_number: int) -> float:
    """A round's learning rate. It never falls so far that a long run stops learning."""
    return learning_rate * max(decay**round_number, 0.03)


class GradientLearner:
    """Trains an agent with Adam. `make_agent` gets the first network and the optimizer."""

    def __init__(
        self,
        placement: strategy.Placement,
        how: settings.Train,
        start: network.Network,
        make_agent: Callable[[network.Network, Any], agents.Agent],
    ) -> None:
        self._placement, self._start, self._how = placement, start, how
        with placement.strategy.scope():
            # A small epsilon would magnify rounding, which differs with the number of replicas.
            self._optimizer = tf.keras.optimizers.Adam(epsilon=1e-4, jit_compile=False)
            self._agent = make_agent(start, self._optimizer)
            self._optimizer.build(self._agent.variables)
        self._variables = [*self._agent.variables, *self._optimizer.variables]
        # TPUStrategy compiles by itself, and collectives on CPUs cannot be compiled.
        compiles = self._how.jit_compile and placement.num_replicas == 1
        self._step = tf.function(self._distributed_step, jit_compile=compiles, autograph=False)
        self._is_traced = False

    def replica_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Trains on this replica's part of a batch, and returns its sums for the log."""
        with tf.GradientTape() as tape:
            loss, logged = self._agent.loss(batch)
        variables = self._agent.variables
        gradients = agents.all_sum(tape.gradient(loss, variables))
        gradients, _ = tf.clip_by_global_norm(gradients, self._how.gradient_clipping)
        self._optimizer.apply_gradients(
            zip(gradients, variables, strict=True), skip_gradients_aggregation=True
        )
        real = tf.cast(batch["weight"] > 0, tf.float32)
        sums = {name: tf.reduce_sum(tf.cast(v, tf.float32) * real) for name, v in logged.items()}
        mine = tf.one_hot(replicas.replica_id(), replicas.num_replicas())
        return {**sums, "loss": loss, "decisions": mine * tf.reduce_sum(real)}

    def _distributed_step(self, batch: Any) -> dict[str, Any]:
        sums = self._placement.strategy.run(self.replica_step, (batch,))
        return {
            name: self._placement.strategy.reduce("SUM", v, axis=None) for name, v in sums.items()
        }

    def train(
        self, data: dataset.Lanes, steps: range, learning_rate: float, seed: Sequence[int]
    ) -> dict[str, float]:
        """Returns the means of what the steps logged."""
        self._optimizer.learning_rate.assign(learning_rate)
        self._agent.begin_round()
        totals: dict[str, Any] = {}
        for step in steps:
            batches = data.batches(step, self._how.batch_size, seed)
            for batch in batches:
                for name in filter(lambda name: name.endswith("inputs"), batch):
                    batch[name] = (batch[name] - self._start.mean) / self._start.scale
            packed = replicas.pack(batches, self._placement.strategy)
            if self._is_traced:
                sums = self._step(packed)
            else:
                with quietly():  # XLA announces itself.
                    sums, self._is_traced = self._step(packed), True
            totals = {name: totals.get(name, 0) + value.numpy() for name, value in sums.items()}
            if not math.isfinite(totals["loss"]):
                raise errors.TrainingError(
                    f"the loss is {totals['loss']} at step {step}. Lower the learning rate, and "
                    "check that the traces' rewards and features are finite."
                )
        loss, decisions = totals.pop("loss"), totals.pop("decisions")
        return {
            "loss": float(loss) / len(steps),
            **{name: float(total / max(decisions.sum(), 1)) for name, total in totals.items()},
            **{f"decisions/replica_{index}": float(n) for index, n in enumerate(decisions)},
        }

    @property
    def policy(self) -> network.Network:
        layers = tuple((k.numpy(), bias.numpy()) for k, bias in self._agent.actor.dense_layers)
        return dataclasses.replace(self._start, layers=layers)

    @property
    def state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._variables]

    def restore(self, state: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.assign(value)
