"""PPO: compile with a sampling policy, and make the decisions that did well likelier.

Each decision's return is its own reward, undiscounted and unsummed. Given a snapshot, every round
trains on the same traces.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler_opt.data import trace as traces
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.problems import problem as problems
from compiler_opt.training import (
    agents,
    compile_rounds,
    dataset,
    initialisation,
    learner,
)
from compiler_opt.training.algorithms import cloning, interface, judging
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

with quietly():
    from tf_agents.agents import PPOAgent

_REWARD_SCALE = 100  # Percent, so that the critic's targets are near 1.
_FEW_DECISIONS = 100


class Pace(NamedTuple):
    """The settings whose defaults depend on the reward."""

    steps_per_round: int
    learning_rate: float
    learning_rate_decay: float
    importance_ratio_clipping: float
    entropy_regularization: float
    initial_exploration: float


# A module's one reward is noisy, so it allows only a few steps in each round. A decision's own
# reward allows many, and without the decay they undo what earlier rounds have learned.
_PACES = {
    "module": Pace(60, 2e-3, 1.0, 0.4, 0.003, 0.4),
    "function": Pace(300, 1.5e-3, 0.93, 0.4, 0.25, 0.2),
    "registers": Pace(60, 3e-4, 1.0, 0.2, 0.003, 0.03),
}


class PpoAlgorithm(interface.Algorithm):
    learner: learner.GradientLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._how = context.settings.ppo
        reward = compile_rounds.reward_for(context, self._how.reward)
        chosen = {name: getattr(self._how, name) for name in Pace._fields}
        pace = _PACES["registers" if context.problem.is_per_function else reward]
        self._is_by_module = pace is _PACES["module"]
        self._pace = pace._replace(**{n: v for n, v in chosen.items() if v is not None})
        self._data: dataset.Lanes | None = None
        if not context.snapshot_paths:
            self.gathers_data, self.default_rounds = True, 100
            self.rounds_per_evaluation = self._how.rounds_per_evaluation
            self._rounds = compile_rounds.CompileRounds(context, reward)

    def begin(self, position: Position) -> interface.Start:
        context, warm = self.context, self.context.warm_network()
        if self.gathers_data:
            chance = self._pace.initial_exploration
            if chance and self._is_by_module and cloning.wants_unsure_start(context):
                return cloning.unsure_start(context, chance, position)[0]
            warm = cloning.warm_start(context, position)
            start = initialisation.without_margins(warm)
            # The moving averages start with the policy that is trained, not with this one.
            trial = dataclasses.replace(position, sizes={}, averages={})
            data = self._collect(start, trial)
            position.compiles = trial.compiles
            return interface.Start(softened(start, data, self._pace.initial_exploration), warm)
        if warm:
            self._read(warm.inputs)
            return interface.Start(initialisation.without_margins(warm), warm)
        inputs = initialisation.embeddable_inputs(context)
        return interface.Start(initialisation.fresh_network(context, inputs, self._read(inputs)))

    def set_up(self, start: network.Network) -> None:
        context = self.context
        agent = functools.partial(PpoAgent, how=self._pace, seed=context.seed)
        self.learner = learner.GradientLearner(
            context.placement, context.settings.train, start, agent
        )

    def run_round(self, position: Position) -> interface.Figures:
        how = self._pace
        if self.gathers_data:
            data, stream = self._collect(self.policy, position), position.round
        else:
            data, stream = self.training_data(position), 0
        steps = position.take_steps(how.steps_per_round)
        rate = learner.decayed(how.learning_rate, how.learning_rate_decay, position.round)
        return self.learner.train(data, steps, rate, [self.context.seed, stream])

    def judge(self, policy: network.Network) -> interface.Verdict:
        if self.gathers_data:
            return judging.by_size(policy, self.context)
        return interface.Verdict(None, {})  # Stored traces cannot say what other decisions give.

    def training_data(self, position: Position) -> dataset.Lanes:
        if self._data is not None:
            return self._data
        if self.gathers_data:
            return self._collect(self.policy, position)
        return self._read(self.policy.inputs)

    def _read(self, inputs: network_inputs.Inputs) -> dataset.Lanes:
        data = self._load(self.context.snapshot_paths, inputs)
        self._data = data.split(self.context.settings.train.held_out_share).training
        return self._data

    def _collect(self, policy: network.Network, position: Position) -> dataset.Lanes:
        paths = self._rounds.sample(policy, position)
        # One round has so few rewards that a network would learn their luck by heart.
        self._data = self._load(paths if self._is_by_module else paths[-1:], policy.inputs)
        return self._data

    def _load(self, paths: Sequence[str], inputs: network_inputs.Inputs) -> dataset.Lanes:
        if not self._is_by_module:
            return self.context.load(paths, inputs, examples)
        return balanced(self.context.load(paths, inputs, examples_of_a_module))


ALGORITHM = PpoAlgorithm


def softened(policy: network.Network, data: dataset.Lanes, exploration: float) -> network.Network:
    """Scales the logits down until that share of samples differs from the greedy choice.

    A clone is too sure of itself to explore.
    """
    factors = 0.9 ** np.arange(100)

    def deviations(table: dataset.Table) -> np.ndarray:
        logits = table["logits"].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        return np.array([(1 - 1 / np.exp(logits * f).sum(axis=1)).sum() for f in factors])

    factor = np.float32(factors[np.argmax(data.total(deviations) / len(data) >= exploration)])
    *hidden, (kernel, bias) = policy.layers
    return dataclasses.replace(policy, layers=(*hidden, (kernel * factor, bias * factor)))


def examples(trace: traces.Trace, problem: problems.Problem) -> dataset.Table:
    """Each decision, with the logits that it was drawn from and its return."""
    if problem.logits_name not in trace or traces.REWARD not in trace:
        raise dataset.Unusable(
            "PPO learns from a sampling policy's traces. Give --data_path, or collect with "
            "--policy_path and --gin_bindings=Collect.sample=True. A runner of your own must "
            "return the trace of its `decider`, or of its base class."
        )
    return {
        **dataset.decisions_taken(trace, problem),
        "logits": trace[problem.logits_name].astype(np.float32),
        "return": (percent := (_REWARD_SCALE * trace[traces.REWARD][:, 0]).astype(np.float32)),
        "percent": percent,
    }


def examples_of_a_module(trace: traces.Trace, problem: problems.Problem) -> dataset.Table:
    """The more decisions share one reward, the less it says of each, and the less each weighs.

    A return counts by its square root, so that one ruinous compile cannot hide the others.
    """
    table = examples(trace, problem)
    return table | {
        "weight": table["weight"] / max(len(table["weight"]), _FEW_DECISIONS),
        "return": np.sign(table["return"]) * abs(table["return"]) ** 0.5,
    }


def balanced(data: dataset.Lanes) -> dataset.Lanes:
    """With weights of 1 on average, and standardised returns.

    With returns far from 0, the critic's gradient is so large that clipping leaves the actor none.
    """
    weight, first, second = data.total(
        lambda t: np.array([t["weight"] @ t["return"].astype(float) ** power for power in range(3)])
    )
    mean = first / weight
    spread = max(second / weight - mean**2, 1e-12) ** 0.5
    return data.map(
        lambda table: {
            **table,
            "weight": (table["weight"] * len(data) / weight).astype(np.float32),
            "return": ((table["return"] - mean) / spread).clip(-3, 3).astype(np.float32),
        }
    )


class PpoAgent(agents.Agent):
    """The clipped loss, and a critic of the actor's shape."""

    def __init__(self, start: network.Network, optimizer: Any, how: Pace, seed: int) -> None:
        super().__init__(start)
        self._critic = agents.Critic(start, seed + 1, "critic")
        self.variables += self._critic.arrays
        # The agent's normalisers, adaptive KL and clipping all work per replica, so are not used.
        self._agent = PPOAgent(
            self.time_step_spec,
            self.action_spec,
            optimizer,
            self.actor,
            self._critic,
            importance_ratio_clipping=how.importance_ratio_clipping,
            entropy_regularization=how.entropy_regularization,
            normalize_rewards=False,
            normalize_observations=False,
            initial_adaptive_kl_beta=0.0,
            kl_cutoff_factor=0.0,
        )
        self._clipping = how.importance_ratio_clipping

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        inputs, decisions, weights = batch["inputs"], batch["decision"], batch["weight"]
        advantages = tf.stop_gradient(batch["return"] - self._critic.head(inputs))
        old = tf.nn.log_softmax(batch["logits"])
        taken = tf.one_hot(decisions, old.shape[1])
        info = self._agent.get_loss(
            agents.time_steps(inputs),
            decisions,
            tf.reduce_sum(old * taken, 1),
            batch["return"],
            _standardised(advantages, weights),
            {"logits": batch["logits"]},
            weights,
            train_step=None,
            debug_summaries=False,
            training=True,
        )
        new = tf.nn.log_softmax(self.actor.logits(inputs))
        ratio = tf.exp(tf.reduce_sum((new - old) * taken, 1))
        return info.loss, {
            "kl": tf.reduce_sum(tf.exp(old) * (old - new), 1),
            "entropy": -tf.reduce_sum(tf.exp(new) * new, 1),
            "clip_fraction": tf.abs(ratio - 1) > self._clipping,
            "return_percent": batch["percent"],
        }


def _standardised(values: Any, weights: Any) -> Any:
    """By the moments of the global batch. Each replica's own would make results differ."""
    sums = tf.stack([tf.reduce_sum(weights), tf.reduce_sum(values * weights)])
    count, total = tf.unstack(agents.all_sum(sums))
    centred = values - tf.math.divide_no_nan(total, count)
    variance = tf.math.divide_no_nan(agents.all_sum(tf.reduce_sum(centred**2 * weights)), count)
    return centred / tf.sqrt(variance + 1e-6)
