"""Takes a runner's decisions under a policy, and records them as the trainer needs."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import interface, loading
from compiler_opt.problems import choice
from compiler_opt.rl import features as own_features
from compiler_opt.rl.exploration import Exploration, Explorer


class Decider:
    """For one compile. With no policy it takes the defaults, and with a `seed` it samples."""

    def __init__(
        self,
        problem: choice.Choice,
        policy_path: str,
        seed: int | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        if not isinstance(problem, choice.Choice):
            raise errors.Error(
                "a runner that takes decisions itself must say what it decides. In its class, "
                'write: problem = Choice("NAME", actions=COUNT)'
            )
        self._problem, self._seed = problem, seed
        self._features = own_features.OwnFeatures(traces.not_features(problem))
        self._decisions: list[int] = []
        self._advisor: interface.PolicyAdvisor | None = None
        self._explorer = Explorer(problem, exploration) if exploration else None
        if policy_path:
            loading.check_problem(policy := loading.load(policy_path, problem), problem)
            self._advisor = policy.advisor(seed)

    def decide(self, features: Mapping[str, Any], default: int = 0) -> int:
        """The action, from 0, for a decision that `features` describe by name.

        `default` is what would be done with no policy.
        """
        if not isinstance(default, numbers.Integral) or not 0 <= default < self._problem.choices:
            raise errors.Error(
                f"the default action is {default!r}, and must be 0 to {self._problem.choices - 1}."
            )
        observation, action = self._features.add(features), default
        if not observation:
            raise errors.Error("a decision needs at least one feature. Give `decide` some.")
        if self._advisor is not None:
            if not self._decisions:
                self._advisor.start(protocol.Header(self._features.specs), bytearray())
            action = self._advisor.advise(session.Question(0, None, observation))
        if self._explorer:
            action = self._explorer.choose(
                features, action, default, np.ones(self._problem.choices)
            )
        self._decisions.append(int(action))
        return int(action)

    def trace(self) -> traces.Trace:
        """The features and actions so far, and how any were sampled or explored."""
        if not self._decisions:
            return {}
        trace = self._features.lists() | {self._problem.decision: np.array(self._decisions)}
        if self._explorer:
            trace |= self._explorer.lists()
        elif self._advisor is not None and self._seed is not None:
            trace |= self._advisor.sampling_lists()
        return trace
