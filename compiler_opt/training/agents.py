"""Our network as tf-agents needs it, and what a gradient step needs of an agent."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import graph, network
from compiler_opt.training import initialisation

with quietly():
    import tensorflow_probability as tfp
    from tf_agents import networks, specs, trajectories

Layers = Sequence[tuple[np.ndarray, np.ndarray]]


def _relu(values: Any, zero: Any) -> Any:
    return tf.nn.relu(values)  # tf.maximum has a gradient of 1 at zero.


class Perceptron(networks.Network):
    """A network of the design of `like`, over variables. A subclass says what its outputs mean."""

    def __init__(self, like: network.Network, layers: Layers, name: str) -> None:
        super().__init__(tf.TensorSpec(like.inputs.shape, tf.float32), name=name)
        self.problem = like.problem
        # A function, because Keras would wrap each tuple of the graph to look for variables.
        self._run_graph = functools.partial(graph.run, like.graph, tf=tf) if like.graph else None
        self.arrays = [tf.Variable(array, dtype=tf.float32) for layer in layers for array in layer]

    @property
    def dense_layers(self) -> list[tuple[Any, Any]]:
        return list(zip(self.arrays[::2], self.arrays[1::2], strict=True))

    def outputs(self, values: Any) -> Any:
        if self._run_graph:
            return self._run_graph(values, self.dense_layers)
        return network.forward(values, self.dense_layers, _relu)

    def head(self, rows: Any) -> Any:
        raise NotImplementedError

    def call(
        self, observation: Any, step_type: Any = (), network_state: Any = (), training: bool = False
    ) -> Any:
        return self.head(observation), network_state


class Actor(Perceptron):
    """The policy that is being trained."""

    def logits(self, rows: Any) -> Any:
        return network.as_logits(self.problem, self.outputs(rows), rows)

    def head(self, rows: Any) -> Any:
        return tfp.distributions.Categorical(logits=self.logits(rows), dtype=tf.int32)


class Critic(Perceptron):
    """Values an observation, whatever is decided. It has the hidden layers of the policy."""

    def __init__(self, like: network.Network, seed: int, name: str) -> None:
        *hidden, (width, _) = (kernel.shape for kernel, _ in like.layers)
        super().__init__(like, initialisation.drawn_layers([*hidden, (width, 1)], seed), name)

    def head(self, rows: Any) -> Any:
        values = self.outputs(rows)[..., 0]
        if not self.problem.mask_feature:
            return values
        legal = rows[..., -1]
        return tf.math.divide_no_nan(tf.reduce_sum(values * legal, -1), tf.reduce_sum(legal, -1))


class Agent:
    """The variables to train and their loss. The actor's become the policy."""

    def __init__(self, start: network.Network) -> None:
        self.actor = Actor(start, start.layers, "actor")
        self.variables = list(self.actor.arrays)
        self.time_step_spec = trajectories.time_step_spec(self.actor.input_tensor_spec)
        self.action_spec = specs.BoundedTensorSpec((), tf.int32, 0, start.inputs.actions - 1)

    def begin_round(self) -> None:
        """Called outside any step, before each round of them."""

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns this replica's part of the global batch's mean loss, and values to log."""
        raise NotImplementedError


def time_steps(inputs: Any) -> Any:
    """A batch of observations, each in the middle of an episode."""
    zeros = tf.zeros(inputs.shape[:1])
    return trajectories.TimeStep(tf.ones_like(zeros, tf.int32), zeros, zeros, inputs)


def all_sum(value: Any) -> Any:
    """Adds a value up over the replicas, inside a step."""
    return tf.distribute.get_replica_context().all_reduce("SUM", value)
