"""DQN: learn what each action is worth from stored traces, and take the best.

An action's value is the observation's value plus a multiple of the policy's log-probability, so
the policy is an ordinary network. Traces say nothing of the actions that they never took, so a
little cloning holds the policy to theirs. Given corpora, each round explores around the policy,
and adds a snapshot to replay.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from compiler_opt.base import settings
from compiler_opt.data import trace as traces
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.problems import problem as problems
from compiler_opt.training import agents, compile_rounds, dataset, initialisation, learner
from compiler_opt.training.algorithms import cloning, interface, judging
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

with quietly():
    from tf_agents import networks, trajectories
    from tf_agents.agents import DqnAgent


@settings.group
class Dqn:
    """For DQN."""

    # Each step of a trace has its whole compile's reward, so the default adds no later step's.
    discount: float = settings.within(0.0, 0, 1)
    # An action's value for each logit, with rewards scaled to a root mean square of 1.
    temperature: float = settings.within(0.1, 1e-6)
    # How firmly the policy is held to the decisions in the traces.
    cloning_weight: float = settings.within(0.002, 0)
    steps_per_round: int = settings.within(500, 1)  # The target network is copied once a round.
    learning_rate: float = settings.within(1e-3, 0)
    reward: Literal[None, "module", "function"] = None  # As `Ppo.reward`.
    snapshots_kept: int = settings.within(10, 1)  # On corpora, the rounds that are replayed.


class DqnAlgorithm(interface.Algorithm):
    learner: learner.GradientLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._how = context.settings.of(Dqn)
        self._split: dataset.Split | None = None
        if not context.snapshot_paths:
            self.gathers_data = True
            reward = compile_rounds.reward_for(context, self._how.reward)
            self._rounds = compile_rounds.CompileRounds(context, reward)

    def begin(self, position: Position) -> interface.Start:
        context = self.context
        if (
            warm := cloning.warm_start(context, position)
            if self.gathers_data
            else context.warm_network()
        ):
            return interface.Start(initialisation.without_margins(warm), warm)
        inputs = initialisation.embeddable_inputs(context)
        data = self._load(context.snapshot_paths, inputs).training
        return interface.Start(initialisation.fresh_network(context, inputs, data))

    def set_up(self, start: network.Network) -> None:
        context = self.context
        agent = functools.partial(QAgent, how=self._how, seed=context.seed)
        self.learner = learner.GradientLearner(
            context.placement, context.settings.train, start, agent
        )

    def run_round(self, position: Position) -> interface.Figures:
        how = self._how
        if self.gathers_data:
            self._split = None
        data, steps = self.training_data(position), position.take_steps(how.steps_per_round)
        stream = [self.context.seed, position.round if self.gathers_data else 0]
        return self.learner.train(data, steps, how.learning_rate, stream)

    def judge(self, policy: network.Network) -> interface.Verdict:
        if self.gathers_data:
            return judging.by_size(policy, self.context)
        return interface.Verdict(None, {})  # Stored traces cannot say what other decisions give.

    def training_data(self, position: Position) -> dataset.Lanes:
        if self._split is not None:
            return self._split.training
        paths, how = self.context.snapshot_paths, self._how
        if self.gathers_data:
            paths = self._rounds.explore(self.policy, position, how.snapshots_kept)
        return self._load(paths, self.policy.inputs).training

    def _load(self, paths: Sequence[str], inputs: network_inputs.Inputs) -> dataset.Split:
        data = self.context.load(paths, inputs, functools.partial(examples, self._how.discount))
        # Rewards come as shares, bytes or costs, so they are scaled to a root mean square of 1.
        squares = data.total(lambda table: np.array([table["reward"] @ table["reward"]]))[0]
        scale = np.float32((squares / len(data)) ** 0.5 or 1)
        data = data.map(lambda table: {**table, "reward": table["reward"] / scale})
        share = 0 if self.gathers_data else self.context.settings.train.held_out_share
        self._split = data.split(share)
        return self._split


ALGORITHM = DqnAlgorithm


def examples(discount: float, trace: traces.Trace, problem: problems.Problem) -> dataset.Table:
    """Each step with its reward and the next step. The last has none, and nor has a flip."""
    if traces.REWARD not in trace:
        raise dataset.Unusable("DQN learns from rewards, and these traces have none.")
    steps = np.arange(1, len(trace[traces.REWARD]) + 1)
    goes_on = (steps < len(steps)) & (traces.HISTORY not in trace)
    table = {
        **dataset.decisions_taken(trace, problem),
        "reward": trace[traces.REWARD][:, 0].astype(np.float32),
        "discount": (discount * goes_on).astype(np.float32),
    }
    # With no discount the next step counts for nothing, and would only double the memory.
    return table | ({"next_step": np.minimum(steps, len(steps) - 1)} if discount else {})


class _Values(networks.Network):
    """Each action's value."""

    def __init__(self, actor: agents.Actor, critic: agents.Critic, how: Dqn, name: str) -> None:
        super().__init__(actor.input_tensor_spec, name=name)
        self.actor, self.critic, self._temperature = actor, critic, how.temperature
        for part in (actor, critic):
            part.create_variables()  # Until then, tf-agents will not list them.

    def call(
        self, observation: Any, step_type: Any = (), network_state: Any = (), training: bool = False
    ) -> Any:
        leads = tf.nn.log_softmax(self.actor.logits(observation))
        return self.critic.head(observation)[:, None] + self._temperature * leads, network_state


class QAgent(agents.Agent):
    """tf-agents' temporal-difference loss, against the network as it was when the round began."""

    def __init__(self, start: network.Network, optimizer: Any, how: Dqn, seed: int) -> None:
        super().__init__(start)
        self._cloning_weight = how.cloning_weight
        values, target = (
            _Values(actor, agents.Critic(start, seed + 1, f"{name}_critic"), how, name)
            for name, actor in (
                ("values", self.actor),
                ("target", agents.Actor(start, start.layers, "target_actor")),
            )
        )
        self.variables += values.critic.arrays
        self._target_variables = [*target.actor.arrays, *target.critic.arrays]
        self._agent = DqnAgent(
            self.time_step_spec, self.action_spec, values, optimizer, target_q_network=target
        )

    def begin_round(self) -> None:
        for target, variable in zip(self._target_variables, self.variables, strict=True):
            target.assign(variable)

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        inputs, decisions, weights = batch["inputs"], batch["decision"], batch["weight"]
        following = agents.time_steps(batch.get("next_inputs", inputs))
        transition = trajectories.Transition(
            agents.time_steps(inputs),
            trajectories.PolicyStep(decisions),
            following._replace(reward=batch["reward"], discount=batch["discount"]),
        )
        info = self._agent.loss(transition, weights, training=True)
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(
            decisions, self.actor.logits(inputs)
        )
        held = self._cloning_weight * tf.nn.compute_average_loss(surprise, weights)
        return info.loss + held, {"td_loss": info.extra.td_loss, "cloning_loss": surprise}
