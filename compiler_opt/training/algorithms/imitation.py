"""Imitation: flip the policy's own decisions, measure each flip, and clone the better side.

Each decision weighs the bytes at stake, so the best fit prefers a decision exactly when it is
expected to save bytes. Given corpora, each round measures more flips, and trains on all so far.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from compiler_opt import errors
from compiler_opt.data import trace as traces
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import network
from compiler_opt.problems import problem as problems
from compiler_opt.training import dataset, flip_rounds, initialisation, learner, settings
from compiler_opt.training.algorithms import cloning, interface, judging
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

_TYPICAL_BYTES = 40
_AMPLE_DECISIONS = 25_000


class ImitationAlgorithm(interface.Algorithm):
    learner: learner.GradientLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        for workspace in context.workspaces:
            workspace.require_sizes("imitation", "Use configs/credit.gin.")
        if not context.problem.default_feature:
            raise errors.TrainingError(
                f"imitation flips the compiler's own decisions, which it does not report for "
                f"{context.problem.name}. Use configs/es.gin, ppo.gin or dqn.gin."
            )
        self._how = context.settings.imitation
        self._split: dataset.Split | None = None
        if not context.snapshot_paths:
            self.gathers_data, self.default_rounds = True, 7
            buckets = context.settings.ppo.size_buckets
            self._rounds = flip_rounds.FlipRounds(context.corpora, self._how, buckets)

    def begin(self, position: Position) -> interface.Start:
        context, how = self.context, self._how
        if warm := context.warm_network():
            if context.snapshot_paths:
                self._load(warm.inputs, position)
            return interface.Start(initialisation.without_margins(warm), warm)
        features = initialisation.allowed_features(context)
        uses_link = any(workspace.is_linked for workspace in context.workspaces)
        inputs = network_inputs.Inputs(
            features, how.uses_history, how.uses_language, uses_link, context.problem
        )
        data = self._load(inputs, position)
        return interface.Start(initialisation.fresh_network(context, inputs, data))

    def set_up(self, start: network.Network) -> None:
        context = self.context
        agent = functools.partial(cloning.CloningAgent, weight_decay=self._how.weight_decay)
        self.learner = learner.GradientLearner(
            context.placement, context.settings.train, start, agent
        )

    def run_round(self, position: Position) -> interface.Figures:
        how = self._how
        if self.gathers_data and position.round:
            self._split = None  # The first round's flips were measured to begin with.
        data = self.training_data(position)
        rate = learner.decayed(how.learning_rate, how.learning_rate_decay, position.round)
        stream = [self.context.seed, position.round if self.gathers_data else 0]
        return self.learner.train(data, position.take_steps(how.steps_per_round), rate, stream)

    @property
    def policy(self) -> network.Network:
        trained, how = self.learner.policy, self._how
        if not trained.uses_default:
            return trained
        return dataclasses.replace(
            trained,
            margin=how.margin,
            refusal_margin=how.refusal_margin,
            max_survivor_cost=how.max_survivor_cost,
        )

    def judge(self, policy: network.Network) -> interface.Verdict:
        if self.gathers_data:
            return judging.by_size(policy, self.context)
        assert self._split is not None
        return judging.by_agreement(policy, self._split.for_judging)

    def training_data(self, position: Position) -> dataset.Lanes:
        return self._split.training if self._split else self._load(self.policy.inputs, position)

    def _load(self, inputs: network_inputs.Inputs, position: Position) -> dataset.Lanes:
        context = self.context
        paths = context.snapshot_paths or self._measure(position)
        data = context.load(paths, inputs, functools.partial(examples, self._how))
        # Against the same weight decay, less data should count for less.
        factor = np.float32(np.clip((len(data) / _AMPLE_DECISIONS) ** 0.5, 0.3, 1))
        data = data.map(lambda table: {**table, "weight": table["weight"] * factor})
        # Rounds hold no held-out module.
        self._split = data.split(0 if self.gathers_data else context.settings.train.held_out_share)
        return self._split.training

    def _measure(self, position: Position) -> list[str]:
        """Measures one more round, and returns the snapshots of all that are kept."""
        context = self.context
        path, seconds = context.directory.round_path(position.round + 1), context.seconds_left()

        def measure() -> None:
            flipped = context.stored(self.policy) if position.round else context.given_policy_path
            self._rounds.measure(path, flipped, position, seconds)

        context.on_chief(measure)
        return context.directory.keep_rounds(self._how.snapshots_kept)


ALGORITHM = ImitationAlgorithm


def examples(
    how: settings.Imitation, trace: traces.Trace, problem: problems.Problem
) -> dataset.Table:
    """The better side of each flip, and its weight."""
    if traces.HISTORY not in trace:
        raise dataset.Unusable(
            "imitation learns from measured flips. Give --data_path, or a snapshot from "
            "`tune --snapshot_path`."
        )
    linked, in_object = trace[traces.REWARD][:, 0], trace[traces.OBJECT_REWARD][:, 0]
    saved = linked + how.object_share * (in_object - linked)
    if traces.SHARED_REWARD in trace:  # An older snapshot has none.
        saved = saved + how.shared_share * trace[traces.SHARED_REWARD][:, 0]
    stake = np.clip(np.abs(saved), how.unmeasured_bytes, how.max_bytes_at_stake)
    return {
        "decision": dataset.decisions_taken(trace, problem)["decision"] ^ (saved < 0),
        "weight": (stake / _TYPICAL_BYTES).astype(np.float32),
    }
