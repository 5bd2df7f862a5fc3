"""A policy that is a Python file, such as a rule, a tree or an agent from another library.

    def decide(features):
        return features["inlining_default"] or features["callee_users"] == 1

The file may name its problem, as in `PROBLEM = "priority"`.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import inputs, interface
from compiler_opt.problems import catalogue, inlining
from compiler_opt.problems.problem import Problem


class PythonFile:
    """A user's file, which is run once. Like a script, it can import the modules beside it."""

    def __init__(self, path: str) -> None:
        self.path, module = path, types.ModuleType("compiler_opt_policy")
        module.__file__, sys.modules[module.__name__] = path, module
        if (directory := os.path.dirname(path)) not in sys.path:
            sys.path.append(directory)
        with self.blamed():
            exec(compile(files.read_bytes(path), path, "exec", dont_inherit=True), vars(module))
        if not callable(decide := getattr(module, "decide", None)):
            raise errors.PolicyError(f"{path} is not a policy. Give it a `def decide(features)`.")
        self.decide: Callable[[dict[str, Any]], Any] = decide
        self._problem_name = getattr(module, "PROBLEM", None)

    def taking(self, asked: Problem | None) -> PythonPolicy:
        """As a policy for its own problem, or if it names none, for the one that is `asked`."""
        asked = asked or inlining.INLINING
        is_asked = self._problem_name in (None, asked.name)
        return PythonPolicy(self, asked if is_asked else catalogue.named(str(self._problem_name)))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns what the file's code raises into an error that names its line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            stack = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in stack if frame.filename == self.path]
            raise errors.PolicyError(
                f"{self.path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            ) from None


class _Features(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise LookupError(f"there is no feature {name!r}. There are: {', '.join(self)}")


class PythonPolicy(interface.PolicyAdvisor):
    """A file's answers to one problem. It has no logits, so it is never sampled."""

    features = ()  # It is given all that there are.
    max_survivor_cost = None

    def __init__(self, file: PythonFile, problem: Problem) -> None:
        self._file, self.problem = file, problem

    def advisor(
        self, seed: int | None = None, *, is_c: bool = False, is_link: bool = False
    ) -> interface.PolicyAdvisor:
        return PythonPolicy(self._file, self.problem)

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._read = interface.feature_reader(header)
        count = inputs.Inputs(header.features, problem=self.problem).actions
        self._choices = [self.problem.advice(action) for action in range(count)]

    def advise(self, question: session.Question) -> protocol.Advice:
        features, choices = _Features(self._read(question.observation)), self._choices
        if mask := self.problem.mask_feature:
            choices = [choices[action] for action in np.flatnonzero(features[mask])]
        with self._file.blamed():
            given = self._file.decide(features)
        if isinstance(given, np.generic | np.ndarray) and given.size == 1:
            given = given.item()
        is_amount = isinstance(choices[0], float)
        if isinstance(given, numbers.Real):
            if is_amount and float(given) >= 0:
                return min(float(given), max(choices))
            if given in choices:
                return int(float(given))
        wanted = "a number that is 0 or more" if is_amount else f"one of {choices}"
        raise errors.PolicyError(
            f"decide in {self._file.path} returned {given!r:.80}. This {self.problem.name} "
            f"decision must be {wanted:.200}."
        )

    def sampling_lists(self) -> traces.Trace:
        return {}
