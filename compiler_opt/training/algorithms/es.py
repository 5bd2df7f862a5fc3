"""Evolution strategies: add noise to the weights, compile, and move towards the noise that paid.

Each noise is tried added and taken away, so all that the two compiles share cancels. Where each
function is an episode, each gets its own noise, and one pair of compiles gives many samples. No
gradient passes through the network, and no trace is kept.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Sequence

import numpy as np

from compiler_opt import errors
from compiler_opt.base import settings
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.policies import network
from compiler_opt.rl import perturbation
from compiler_opt.training import compile_rounds, corpora, dataset, learner
from compiler_opt.training.algorithms import cloning, interface, judging
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position

# The learning rate, and the share of earlier rounds' directions that a step keeps. Noise around an
# unsure start is held small, so its steps are longer, and must be quicker to turn.
_USUAL_PACE, _UNSURE_PACE = (0.3, 0.7), (1.0, 0.3)
_NOISES_TRIED, _DRAWS = 20, 9
_SHARE_CHANGED, _NOISE_STEP, _NOISE_RANGE = 0.35, 1.15, (0.01, 4.0)
_UNSURENESS = 0.4  # The chance of another decision, under the copy that it starts from.


@settings.group
class Es:
    """For evolution strategies."""

    modules_per_round: int = settings.within(32, 1)  # Each is compiled twice.
    # As a share of each layer's typical weight at the start.
    noise: float = settings.within(0.1, 1e-6)
    noise_from_scratch: float = settings.within(0.5, 1e-6)  # For a start from random weights.
    # The noise is raised until it changes this share of the start's decisions: 0.1, or 0.01 for
    # register allocation and from random weights. In the first case it then rises or falls each
    # round, so as to change about a third of the compiles.
    initial_exploration: float | None = settings.within(None, 0, 0.45)
    # In deviations of the noise: 1, or 0.3 for register allocation and from random weights.
    learning_rate: float | None = settings.within(None, 0)
    learning_rate_decay: float = settings.within(0.97, 0, 1)
    rounds_per_evaluation: int = settings.within(5, 1)


def deviations(policy: network.Network, noise: float) -> np.ndarray:
    """Of each weight's noise. A layer is disturbed in proportion to its own weights."""
    return np.concatenate(
        [
            np.full(kernel.size + bias.size, noise * max(np.mean(kernel**2) ** 0.5, 0.01), "f4")
            for kernel, bias in policy.layers
        ]
    )


def enough_noise(policy: network.Network, data: dataset.Lanes, least: float, share: float) -> float:
    """Raises the noise until it changes that share of decisions. A clone is too sure for less."""
    weights, noises = perturbation.flat(policy), least * 1.2 ** np.arange(_NOISES_TRIED)
    draws = [perturbation.noise(seed, "", len(weights)) for seed in range(_DRAWS)]

    def changed(noise: float, table: dataset.Table) -> np.ndarray:
        rows, spread = table["inputs"], deviations(policy, noise)
        moved = (perturbation.with_weights(policy, weights + spread * draw) for draw in draws)
        usual = policy.logits(rows).argmax(1)
        return np.array([(other.logits(rows).argmax(1) != usual).sum() for other in moved])

    for noise in noises:
        # The median, since a rare draw changes nearly all.
        if np.median(data.total(functools.partial(changed, noise))) >= share * len(data):
            break
    return float(noise)


class Weights:
    """A network's weights, the direction in which they have lately moved, and their noise."""

    def __init__(self, start: network.Network, noise: float) -> None:
        self._start, weights = start, perturbation.flat(start).astype(np.float32)
        self.state = [weights, np.zeros_like(weights), deviations(start, noise)]

    @property
    def deviations(self) -> np.ndarray:
        return self.state[2]

    @property
    def policy(self) -> network.Network:
        return perturbation.with_weights(self._start, self.state[0])

    def restore(self, state: Sequence[np.ndarray]) -> None:
        self.state = list(state)

    def step(self, direction: np.ndarray, rate: float, kept: float) -> None:
        """`rate` is in deviations of the noise."""
        weights, momentum, _ = self.state
        momentum = (kept * momentum + (1 - kept) * direction).astype(np.float32)
        self.state[:2] = weights + np.float32(rate) * self.deviations * momentum, momentum

    def scale_noise(self, factor: float) -> None:
        least, most = (deviations(self.policy, noise) for noise in _NOISE_RANGE)
        self.state[2] = np.clip(self.deviations * np.float32(factor), least, most)


def direction(gains: Sequence[float], noises: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The noises, weighted by what each gained. If gains are chance, its elements are normal.

    A gain counts by its square root, so that one large episode cannot decide a round.
    """
    weights = [math.copysign(abs(gain) ** 0.5, gain) for gain in gains]
    total = sum((w * noise for w, noise in zip(weights, noises, strict=True)), np.zeros(size))
    return total / (math.hypot(*weights) or 1)


class EsAlgorithm(interface.Algorithm):
    learner: Weights
    gathers_data, default_rounds = True, 50

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.snapshot_paths:
            raise errors.TrainingError(
                "evolution strategies learn only by compiling. Give --data_path."
            )
        self._how = context.settings.of(Es)
        self.rounds_per_evaluation = self._how.rounds_per_evaluation
        self._noise = (
            self._how.noise_from_scratch if cloning.starts_afresh(context) else self._how.noise
        )

    def begin(self, position: Position) -> interface.Start:
        context, how = self.context, self._how
        if cloning.wants_unsure_start(context):
            start, data = cloning.unsure_start(context, _UNSURENESS, position)
            share = 0.1
        else:
            start = interface.Start(warm := cloning.warm_start(context, position), warm)
            data = self._sample(warm, dataclasses.replace(position, sizes={}, averages={}))
            share = 0.01
        share = share if how.initial_exploration is None else how.initial_exploration
        self._noise = enough_noise(start.network, data, self._noise, share)
        return start

    def set_up(self, start: network.Network) -> None:
        self.learner = Weights(start, self._noise)  # A checkpoint has its own noise.

    def run_round(self, position: Position) -> interface.Figures:
        context, how = self.context, self._how
        totals = np.zeros(len(self.learner.deviations) + 2)
        context.on_chief(lambda: np.copyto(totals, self._measure(position)))
        totals = context.placement.sum(totals)
        is_unsure = cloning.wants_unsure_start(context)
        rate, kept = _UNSURE_PACE if is_unsure else _USUAL_PACE
        rate = rate if how.learning_rate is None else how.learning_rate
        rate = learner.decayed(rate, how.learning_rate_decay, position.round)
        self.learner.step(totals[:-2], rate, kept)
        # Noise that changes few compiles teaches nothing. Noise that changes most reaches past the
        # doubtful decisions to those that are right, and teaches only to withstand it.
        if is_unsure:
            is_quiet = totals[-1] < _SHARE_CHANGED * totals[-2]
            self.learner.scale_noise(_NOISE_STEP if is_quiet else 1 / _NOISE_STEP)
        position.take_steps(1)
        return {"episodes": totals[-2], "episodes_changed": totals[-1]}

    def _measure(self, position: Position) -> np.ndarray:
        """The direction, then the number of episodes and of those that the noise changed."""
        context, data, size = self.context, self.context.corpora, len(self.learner.deviations)
        generator, path = data.generator(position), data.checked_policy(context.stored(self.policy))
        useful = [member for member in data.training if position.sizes.get(member.key, [1])[0]]
        buckets = context.settings.ppo.size_buckets
        members = corpora.sample_by_size(useful, self._how.modules_per_round, buckets, generator)
        seeds = {member: generator.getrandbits(32) for member in members}

        def task(member: corpora.Member) -> executors.Task:
            workspace = data.workspaces[member.corpus_index]
            given = member.module.file_paths, path, self.learner.deviations, seeds[member]
            if not workspace.is_by_function:
                return functools.partial(perturbation.measure_module, workspace.runner(), *given)
            runner, reward = workspace.problem_runner(), workspace.collecting.reward
            return functools.partial(perturbation.measure_functions, runner, *given, reward)

        tasks = {member: task(member) for member in members}
        deadline = time.monotonic() + context.seconds_left()
        with fan_out.FanOut(data.executor, "measure", len(tasks)) as stage:
            results = dict(stage.run(tasks.items(), deadline=lambda: deadline))
        gains, noises, episodes = [], [], 0
        for member, pairs in data.succeeded(members, results, stage):
            position.compiles, episodes = position.compiles + 1 + bool(pairs), episodes + len(pairs)
            if not pairs:
                position.sizes[member.key] = [0, 0]  # It has no decisions, and is not drawn again.
            for name, pair in pairs.items():
                if gain := pair.subtracted - pair.added:
                    gains.append(gain)
                    noises.append(perturbation.noise(seeds[member], name, size))
        return np.append(direction(gains, noises, size), [episodes, len(gains)])

    def judge(self, policy: network.Network) -> interface.Verdict:
        return judging.by_size(policy, self.context)

    def training_data(self, position: Position) -> dataset.Lanes:
        """It has kept none, so one more round of modules is recorded."""
        return self._sample(self.policy, position)

    def _sample(self, policy: network.Network, position: Position) -> dataset.Lanes:
        paths = compile_rounds.CompileRounds(self.context, warns=False).sample(policy, position)
        return self.context.load(paths[-1:], policy.inputs, dataset.decisions_taken)


ALGORITHM = EsAlgorithm
