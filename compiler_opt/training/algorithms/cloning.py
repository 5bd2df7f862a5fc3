"""Behavioural cloning: learn to take the decisions in a snapshot.

Given corpora, it first records that snapshot, under the given policy or else the heuristic.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np

from compiler_opt.base import progress
from compiler_opt.data import trace as traces
from compiler_opt.data.snapshot import manifest
from compiler_opt.data.tf_import import quietly, tf
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.problems import problem as problems
from compiler_opt.rl import collector
from compiler_opt.training import agents, compile_rounds, dataset, initialisation, learner
from compiler_opt.training.algorithms import interface, judging
from compiler_opt.training.context import Context, FitContext
from compiler_opt.training.position import Position

with quietly():
    from tf_agents import trajectories
    from tf_agents.agents import BehavioralCloningAgent

_ROUNDS_OF_A_CLONE = 12


class CloningAlgorithm(interface.Algorithm):
    learner: learner.GradientLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._path = os.path.join(context.directory.path, "cloned")
        self._split: dataset.Split | None = None

    @property
    def uses_rewards(self) -> bool:  # type: ignore[override]
        return type(self).examples is not CloningAlgorithm.examples

    def begin(self, position: Position) -> interface.Start:
        if warm := self.context.warm_network():
            self.data(warm.inputs, position)
            return interface.Start(initialisation.without_margins(warm))
        return interface.Start(self.fresh_network(position))

    def fresh_network(self, position: Position) -> network.Network:
        context = self.context
        inputs = initialisation.embeddable_inputs(context)
        return initialisation.fresh_network(context, inputs, self.data(inputs, position).training)

    def set_up(self, start: network.Network) -> None:
        self.learner = _learner(self.context, start)

    def run_round(self, position: Position) -> interface.Figures:
        how, data = self.context.settings.cloning, self.training_data(position)
        rate = learner.decayed(how.learning_rate, how.learning_rate_decay, position.round)
        steps = position.take_steps(how.steps_per_round)
        return self.learner.train(data, steps, rate, [self.context.seed, 0])

    def judge(self, policy: network.Network) -> interface.Verdict:
        return judging.by_agreement(policy, self.data(policy.inputs, Position()).for_judging)

    def training_data(self, position: Position) -> dataset.Lanes:
        return self.data(self.policy.inputs, position).training

    def examples(self, trace: traces.Trace, problem: problems.Problem) -> dataset.Table:
        """What to learn from a trace."""
        return dataset.decisions_taken(trace, problem)

    def data(self, inputs: network_inputs.Inputs, position: Position) -> dataset.Split:
        if self._split is None:
            self._record_if_missing(position)
            data = self.context.load(
                self.context.snapshot_paths or [self._path], inputs, self.examples
            )
            self._split = data.split(self.context.settings.train.held_out_share)
        return self._split

    def _record_if_missing(self, position: Position) -> None:
        def record() -> None:
            if not manifest.exists(self._path):
                rounds = compile_rounds.CompileRounds(self.context)
                rounds.collect_all(self._path, self.context.given_policy_path, position)

        if not self.context.snapshot_paths:
            self.context.on_chief(record)


ALGORITHM = CloningAlgorithm


class CloningAgent(agents.Agent):
    """Weighted cross-entropy, with any weight decay on the kernels."""

    def __init__(self, start: network.Network, optimizer: Any, weight_decay: float = 0.0) -> None:
        super().__init__(start)
        self._weight_decay = weight_decay
        self._agent = BehavioralCloningAgent(
            self.time_step_spec, self.action_spec, self.actor, optimizer
        )

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        steps, decisions = agents.time_steps(batch["inputs"]), batch["decision"]
        experience = trajectories.from_transition(steps, trajectories.PolicyStep(decisions), steps)
        loss = self._agent.loss(experience, batch["weight"], training=True).loss
        if self._weight_decay:
            penalty = tf.add_n([tf.nn.l2_loss(kernel) for kernel, _ in self.actor.dense_layers])
            loss += tf.nn.scale_regularization_loss(self._weight_decay * penalty)
        chosen = tf.argmax(self.actor.logits(batch["inputs"]), 1, tf.int32)
        return loss, {"agreement": chosen == decisions}


def clone(context: FitContext, start: network.Network, data: dataset.Lanes) -> network.Network:
    """Fits a network to some decisions as a step of other work, with no checkpoints or judging."""
    how, student = context.settings.cloning, _learner(context, start)
    for number in range(_ROUNDS_OF_A_CLONE):
        steps = range(number * how.steps_per_round, (number + 1) * how.steps_per_round)
        rate = learner.decayed(how.learning_rate, how.learning_rate_decay, number)
        student.train(data, steps, rate, [context.seed])
    return student.policy


def starts_afresh(context: Context) -> bool:
    """Whether `warm_start` gives random weights."""
    return not (context.given_policy_path or context.settings.train.starts_from_clone)


def warm_start(context: Context, position: Position) -> network.Network:
    """The given network, or else a clone: from scratch, a learner would spend long catching up."""
    if warm := context.warm_network():
        return warm
    cloner = CloningAlgorithm(context)
    if starts_afresh(context):
        return cloner.fresh_network(position)
    is_guess = collector.has_stand_in(context.workspaces[0])
    own = "the heuristic's stand-in" if is_guess else "the heuristic"
    progress.say(f"Cloning {context.given_policy_path or own} to start from.")
    fresh = cloner.fresh_network(position)
    return clone(context, fresh, cloner.data(fresh.inputs, position).training)


def wants_unsure_start(context: Context) -> bool:
    """Random weights are unsure already, and registers have too many actions to try blindly."""
    return not (starts_afresh(context) or context.problem.is_per_function)


def unsure_start(
    context: Context, chance: float, position: Position
) -> tuple[interface.Start, dataset.Lanes]:
    """A network that samples as `Collect.exploration` explores around the start, and its data.

    A clone's logits lie so far apart that neither sampling nor a small step changes a decision.
    This takes the same decisions, but is near to changing them wherever that may pay.
    """
    # The moving averages start with the policy that is trained, not with this one.
    trial = dataclasses.replace(position, sizes={}, averages={})
    path = compile_rounds.CompileRounds(context).explore(None, trial, 1, chance)[-1]
    position.compiles, warm = trial.compiles, context.warm_network()
    if warm and warm.provenance.get("agent") != "bc":
        start = initialisation.without_margins(warm)
        data = context.load([path], start.inputs, _with_chances)
    else:  # A clone is made again, small, and with the heuristic's decision as an input.
        data = context.load([path], inputs := initialisation.local_inputs(context), _with_chances)
        start = initialisation.fresh_network(context, inputs, data, initialisation.SMALL_NETWORK)
    student = learner.GradientLearner(context.placement, context.settings.train, start, _Copier)
    for steps, rate in ((range(600), 5e-3), (range(600, 900), 1e-3)):
        student.train(data, steps, rate, [context.seed])
    return interface.Start(student.policy, warm or student.policy), data


def _with_chances(trace: traces.Trace, problem: problems.Problem) -> dataset.Table:
    if problem.logits_name not in trace:
        raise dataset.Unusable("a runner must return the trace of its `decider` or its base class.")
    chances = np.exp(trace[problem.logits_name], dtype=np.float32)
    return dataset.decisions_taken(trace, problem) | {"chances": chances}


class _Copier(agents.Agent):
    def __init__(self, start: network.Network, optimizer: Any) -> None:
        super().__init__(start)

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        logits = self.actor.logits(batch["inputs"])
        surprise = -tf.reduce_sum(batch["chances"] * tf.nn.log_softmax(logits), 1)
        return tf.nn.compute_average_loss(surprise, batch["weight"]), {}


def _learner(context: FitContext, start: network.Network) -> learner.GradientLearner:
    return learner.GradientLearner(context.placement, context.settings.train, start, CloningAgent)
