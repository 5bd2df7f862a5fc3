"""Credit: learn what each decision is worth, from one reward for each compile.

A compile that explored differs from the default one in a few decisions, and costs more or less.
If their effects add up, then

    default cost - cost = the sum, over those decisions, of worth(action) - worth(default action)

A network's logits are fitted as `worth`, by regression, and the policy takes the action that is
worth most. Decisions that were left alone cancel, so they add no noise. That is why this needs
hundreds of compiles, where giving each decision its whole compile's reward needs far more.

What `Problem.promise` thinks little of is seldom tried, so the network would only guess its worth,
and one wrong guess can cost more than all else saves. It counts as a loss until shown otherwise.

Given corpora, each round explores around the latest policy, and trains on all rounds so far.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import progress, settings
from compiler_opt.data import trace as traces
from compiler_opt.data.tf_import import tf
from compiler_opt.policies.inputs import Inputs
from compiler_opt.policies.network import Network
from compiler_opt.problems.problem import Problem
from compiler_opt.rl import exploration
from compiler_opt.training import agents, compile_rounds, dataset, initialisation, learner
from compiler_opt.training.algorithms import interface, judging
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

_RATE_SHARES = (1, 1, 0.3, 0.1)
_LARGE_MISS = 0.25  # Beyond it the loss is linear, so that one odd compile cannot decide the fit.
_LEAST_DOUBTED_LOSS = 0.25


@settings.group
class Credit:
    """For credit."""

    steps_per_round: int = settings.within(1000, 1)  # A step takes whole compiles.
    learning_rate: float = settings.within(5e-3, 0)  # It falls to a tenth within each round.
    # It is divided by the number of compiles, as `caution` is.
    weight_decay: float = settings.within(4.0, 0)
    # How firmly to hold that inlining a large callee, which is seldom tried, loses. Lower it for a
    # cost that such inlining helps.
    caution: float = settings.within(200.0, 0)
    # What leaving the heuristic must be worth, where a typical decision moves the cost by about 1.
    margin: float = settings.within(0.05, 0)
    # How much more, to refuse a call that it inlines.
    refusal_margin: float = settings.within(0.3, 0)
    snapshots_kept: int = settings.within(50, 1)  # On corpora, each round trains on all of them.


class CreditAlgorithm(interface.Algorithm):
    """Reads snapshots that explored, or collects one in each round."""

    learner: learner.GradientLearner
    default_rounds = 2

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._how = context.settings.of(Credit)
        self._data: dataset.Lanes | None = None
        if not context.snapshot_paths:
            self.gathers_data, self.default_rounds = True, 10
            self._rounds = compile_rounds.CompileRounds(context)
        elif context.given_policy_path:
            progress.say("warning: credit learns from the snapshot alone, not from --policy_path.")

    def begin(self, position: Position) -> interface.Start:
        context, inputs = self.context, initialisation.local_inputs(self.context)
        data = self._load(inputs, position)
        given = context.warm_network() if self.gathers_data else None
        fresh = initialisation.fresh_network(context, inputs, data, initialisation.SMALL_NETWORK)
        return interface.Start(fresh, given)

    def set_up(self, start: Network) -> None:
        # A row of `packed` holds many decisions, so a batch takes only one from each lane.
        how = dataclasses.replace(self.context.settings.train, batch_size=1)
        with self.context.placement.strategy.scope():
            self._compiles = tf.Variable(1.0, trainable=False)
        agent = functools.partial(CreditAgent, how=self._how, compiles=self._compiles)
        self.learner = learner.GradientLearner(self.context.placement, how, start, agent)

    def run_round(self, position: Position) -> interface.Figures:
        how = self._how
        if self.gathers_data and position.round:
            self._data = None  # The first round's traces were collected to begin with.
        data = packed(self.training_data(position), self.context.settings.train.batch_size)
        self._compiles.assign(max(_count_compiles(data), 1))
        # New data needs large steps again, so the rate falls within each round.
        for share in _RATE_SHARES:
            steps = position.take_steps(math.ceil(how.steps_per_round / len(_RATE_SHARES)))
            figures = self.learner.train(
                data, steps, share * how.learning_rate, [self.context.seed]
            )
        return figures

    @property
    def policy(self) -> Network:
        trained, how = self.learner.policy, self._how
        if not trained.uses_default:
            return trained
        return dataclasses.replace(trained, margin=how.margin, refusal_margin=how.refusal_margin)

    def judge(self, policy: Network) -> interface.Verdict:
        if self.gathers_data:
            return judging.by_size(policy, self.context)
        return interface.Verdict(None, {})  # Stored traces cannot say what other decisions give.

    def training_data(self, position: Position) -> dataset.Lanes:
        return self._data or self._load(self.policy.inputs, position)

    def _load(self, inputs: Inputs, position: Position) -> dataset.Lanes:
        context, paths = self.context, self.context.snapshot_paths
        if self.gathers_data:
            explored = self.policy if position.round else None
            paths = self._rounds.explore(explored, position, self._how.snapshots_kept)
        data = context.load(paths, inputs, examples)
        if not (compiles := _count_compiles(data)):
            raise errors.TrainingError(
                f"every decision in {paths[-1]} is the default one, so nothing shows what another "
                f"is worth. {exploration.ADVICE}"
            )
        # Costs come in any unit. A typical decision is now worth about 1.
        typical = data.total(lambda table: np.array([abs(table["gain"]) @ table["weight"] ** 1.5]))
        unit = np.float32(typical[0] / compiles or 1)
        self._data = data.map(lambda table: {**table, "gain": table["gain"] / unit})
        return self._data


ALGORITHM = CreditAlgorithm


def examples(trace: traces.Trace, problem: Problem) -> dataset.Table:
    """Each decision with its default, and its whole compile's gain.

    The decisions that differ from their default share a weight of 1, and the others have none.
    """
    defaults = trace.get(traces.DEFAULT_ACTION, trace.get(problem.default_feature))
    # The costs give the gain exactly. The reward is against a moving average, so it has the luck of
    # earlier compiles in it, but it is all that an imported trace has.
    gains = trace.get(dataset.COST_SAVED, trace.get(traces.REWARD))
    if defaults is None or gains is None or (traces.HISTORY in trace and len(gains)):
        raise dataset.Unusable(
            f"credit learns from whole compiles that explored. {exploration.ADVICE}"
        )
    table = dataset.decisions_taken(trace, problem)
    is_changed = table["decision"] != defaults[:, 0]
    if problem.default_feature:
        table |= _doubts(trace, problem, defaults[:, 0], is_changed)
    return table | {
        "default": defaults[:, 0].astype(np.int32),
        "gain": gains[:, 0].astype(np.float32),
        "weight": (is_changed / max(is_changed.sum(), 1)).astype(np.float32),
        "is_first": (is_changed & (is_changed.cumsum() == 1)).astype(np.int32),
    }


def _doubts(
    trace: traces.Trace, problem: Problem, defaults: np.ndarray, is_changed: np.ndarray
) -> dataset.Table:
    """Gives each changed decision another to carry, whose default is 0, and how far 1 is doubted.

    Those are spread evenly over the compile, and so include what was never tried.
    """
    steps, doubts = np.zeros(len(defaults), int), np.zeros(len(defaults), np.float32)
    if len(refused := np.flatnonzero(defaults == 0)):
        for rank, row in enumerate(carriers := np.flatnonzero(is_changed)):
            steps[row] = step = refused[int((rank + 0.5) * len(refused) / len(carriers))]
            features = {name: np.squeeze(rows[step])[()] for name, rows in trace.items()}
            doubts[row] = (1 - problem.promise(features, 1)) ** 4
    return {"doubted_step": steps, "doubt": doubts}


def _count_compiles(data: dataset.Lanes) -> int:
    """Those in which a decision differs from its default."""
    return int(data.total(lambda table: np.array([table["is_first"].sum()]))[0])


def packed(data: dataset.Lanes, batch_size: int) -> dataset.Lanes:
    """The changed decisions, in padded rows of whole compiles, so that no batch splits a sum."""

    def lengths(table: dataset.Table) -> np.ndarray:
        return np.bincount(table["is_first"].cumsum(), minlength=1)[1:]

    data = data.map(lambda t: {name: column[t["weight"] > 0] for name, column in t.items()})
    longest = data.gather(lambda table: np.array([lengths(table).max(initial=0)])).max()
    width = max(int(longest), batch_size // data.count, 1)

    def pack(table: dataset.Table) -> dataset.Table:
        places, end = list[int](), 0
        for length in lengths(table):
            if end % width + length > width:
                end += -end % width
            places += range(end, end + length)
            end += length
        result, rows = {}, -(-end // width)
        for name, column in table.items():
            padded = np.zeros((rows * width, *column.shape[1:]), column.dtype)
            padded[places] = column
            result[name] = padded.reshape(rows, width, *column.shape[1:])
        return result

    return data.map(pack)


def _logit_unit(problem: Problem) -> float:
    """Priority's logits are a narrow bell, whose far ends are not worth hundreds of decisions."""
    return float(np.ptp(problem.logits(np.zeros((1, problem.outputs)))) or 1)


class CreditAgent(agents.Agent):
    """A Huber loss on each compile's sum, with weight decay, and a hinge on what is doubted."""

    def __init__(self, start: Network, optimizer: Any, how: Credit, compiles: Any) -> None:
        super().__init__(start)
        self._how, self._compiles = how, compiles

    def loss(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        flat = {name: tf.reshape(rows, [-1, *rows.shape[2:]]) for name, rows in batch.items()}
        logits, weight = self.actor.logits(flat["inputs"]), flat["weight"]
        taken, default = (tf.one_hot(flat[n], logits.shape[1]) for n in ("decision", "default"))
        worth = tf.reduce_sum(logits * (taken - default), 1) / _logit_unit(self.actor.problem)
        compiles = tf.cumsum(flat["is_first"])
        sums = tf.math.unsorted_segment_sum(worth, compiles, worth.shape[0] + 1)
        # The error of a sum of n terms grows as n**0.5 if they are independent, and as n if not.
        miss = (tf.gather(sums, compiles) - flat["gain"]) * weight**0.75
        huber = tf.keras.losses.huber(0.0, miss[:, None], delta=_LARGE_MISS)
        mean = tf.math.divide_no_nan(
            tf.tensordot(huber, weight, 1), agents.all_sum(tf.reduce_sum(weight))
        )
        penalty = tf.add_n([tf.nn.l2_loss(kernel) for kernel, _ in self.actor.dense_layers])
        prior = tf.nn.scale_regularization_loss(self._how.weight_decay * penalty)
        if "doubt" in flat:
            prior += self._how.caution * self._hope(flat)
        # The loss is a mean, and more compiles should count for more against the prior.
        return mean + prior / self._compiles, {}

    def _hope(self, flat: dict[str, Any]) -> Any:
        """How far the doubted actions are from being thought a loss, on average."""
        logits = self.actor.logits(flat["doubted_inputs"])
        hope = tf.nn.relu(logits[:, 1] - logits[:, 0] + _LEAST_DOUBTED_LOSS)
        count = agents.all_sum(tf.reduce_sum(tf.sign(flat["weight"])))
        return tf.math.divide_no_nan(tf.tensordot(hope, flat["doubt"], 1), count)
