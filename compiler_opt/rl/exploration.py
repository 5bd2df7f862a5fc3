"""Tries some of a compile's decisions another way, so that its reward says what they are worth.

Under the heuristic every reward is 0, and a clone of it is too sure of itself for sampling to help.
An `Explorer` overrules whoever decides, at random, and adds to the trace which decisions it
changed, the logits that it drew them from, and what each would have been with no policy.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from compiler_opt.base import progress
from compiler_opt.data import decoding
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import inputs, interface, network
from compiler_opt.problems.problem import Problem

ADVICE = "Collect with --gin_files=configs/explore.gin, or raise Collect.exploration."
_NEVER = 1e-20  # A probability. With 0, losses would be NaN.


class Exploration(NamedTuple):
    """How a run explores: the chance that a promising decision is changed, and a seed."""

    chance: float
    seed: int


class Draws:
    """One compile's random numbers, of which each kind of decision shares one.

    Were each decision drawn alone, every compile would change about the same share of every kind,
    and no reward could tell the kinds apart.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._random = problem, random.Random(f"explore {seed}").random
        self._by_kind: dict[Hashable, float] = collections.defaultdict(self._random)

    def for_decision(self, features: Mapping[str, Any]) -> float:
        kind = self._problem.kind_of(features)
        return self._random() if kind is None else self._by_kind[kind]


class Explorer:
    """Changes some of one compile's actions, and remembers which."""

    def __init__(self, problem: Problem, how: Exploration) -> None:
        self._problem, self._chance = problem, how.chance
        self._draws = Draws(problem, how.seed)
        self._explored: list[bool] = []
        self._defaults: list[int] = []
        self._logits: list[np.ndarray] = []

    def choose(
        self, features: Mapping[str, Any], usual: int, default: int, is_legal: np.ndarray
    ) -> int:
        """`usual` is the policy's action, and `default` the action with no policy."""
        others = [action for action in np.flatnonzero(is_legal).tolist() if action != usual]
        # An action's promise scales its odds, so a chance of 1 still changes every decision.
        odds = np.zeros(len(is_legal))
        for other in others:
            odds[other] = self._chance * self._problem.promise(features, other) / len(others)
        odds[usual] = 1 - self._chance if odds.any() else 1
        self._logits.append(np.log(np.maximum(odds / odds.sum(), _NEVER)))
        action = interface.pick(self._logits[-1], odds, self._draws.for_decision(features))
        self._explored.append(action != usual)
        self._defaults.append(default)
        return action

    def lists(self) -> traces.Trace:
        return {
            traces.EXPLORED: np.array(self._explored),
            traces.DEFAULT_ACTION: np.array(self._defaults),
            self._problem.logits_name: np.array(self._logits),
        }


class ExploringAdvisor(session.Advisor):
    """Answers a compiler as `advisor` does, but where its `explorer` tries something else."""

    is_learned = True

    def __init__(self, advisor: session.Advisor, problem: Problem, how: Exploration) -> None:
        self._advisor, self._problem = advisor, problem
        self._default, self.explorer = problem.default_advisor(), Explorer(problem, how)

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._advisor.start(header, stderr)
        self._default.start(header, stderr)
        self._read = interface.feature_reader(header)
        self._all = np.ones(inputs.Inputs(header.features, problem=self._problem).actions)

    def advise(self, question: session.Question) -> protocol.Advice:
        problem, features = self._problem, self._read(question.observation)
        advice = self._advisor.advise(question)
        usual, default = map(
            int, problem.actions(np.array([advice, self._default.advise(question)]))
        )
        is_legal = features[problem.mask_feature] if problem.mask_feature else self._all
        action = self.explorer.choose(features, usual, default, is_legal)
        return advice if action == usual else problem.advice(action)


class SamplingAdvisor(interface.PolicyAdvisor):
    """Samples a network's decisions with `Draws`, for a learner with one reward for all."""

    def __init__(self, advisor: network.NetworkAdvisor, seed: int) -> None:
        self._advisor, self._problem = advisor, advisor.network.problem
        self._draws = Draws(self._problem, seed)

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._advisor.start(header, stderr)
        self._read = interface.feature_reader(header)

    def advise(self, question: session.Question) -> protocol.Advice:
        self._advisor.advise(question)
        draw = self._draws.for_decision(self._read(question.observation))
        return self._problem.choose(self._advisor.scores[-1], draw)

    def sampling_lists(self) -> traces.Trace:
        return self._advisor.sampling_lists()


class Watch:
    """Warns, once, if traces that are meant to be learned from can teach nothing."""

    def __init__(self, problem: Problem, advice: str = ADVICE) -> None:
        self._problem, self._advice = problem, advice
        self.count, self._has_explored, self._has_reward = 0, False, False
        self.is_done = False

    def see(self, serialized: Iterable[bytes]) -> None:
        """Reads only as many as it needs."""
        for record in serialized:
            if self.is_done:
                return
            trace = decoding.arrays(record)
            self.count += 1
            self._has_explored |= self._is_explored(trace)
            self._has_reward |= bool(np.any(trace.get(traces.REWARD, 0)))
            self.is_done = self._has_explored and self._has_reward

    def finish(self) -> None:
        """Warns now, if there is cause."""
        if self.count and not self.is_done:
            seen = f"{self.count} traces"
            if self._has_explored:
                progress.say(
                    f"warning: every reward in {seen} is 0, though decisions were changed. Check "
                    "that they reach the compiler, and that the cost depends on them."
                )
            else:
                rewards = "" if self._has_reward else ", and every reward is 0"
                progress.say(f"warning: nothing was explored in {seen}{rewards}. {self._advice}")
        self.is_done = True

    def _is_explored(self, trace: traces.Trace) -> bool:
        if traces.EXPLORED in trace or (logits := trace.get(self._problem.logits_name)) is None:
            return bool(np.any(trace.get(traces.EXPLORED, False)))
        return bool(
            np.any(self._problem.actions(trace[self._problem.decision]) != logits.argmax(1))
        )
