"""Features that the user's own code works out, in the form in which a compiler sends its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.data import trace as traces
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import interface
from compiler_opt.problems import problem as problems


class OwnFeatures:
    """Those of one compile. All are stored as floats, so no module can change their type."""

    def __init__(self, taken_names: Collection[str]) -> None:
        self._taken_names = taken_names
        self.specs: list[protocol.TensorSpec] = []
        self._observations: list[bytes] = []

    def add(self, features: Mapping[str, Any]) -> bytes:
        """Records one decision's, and returns them as a raw observation."""
        try:
            arrays = {name: np.asarray(features[name], np.float32) for name in sorted(features)}
            if not all(name.isidentifier() and array.size for name, array in arrays.items()):
                raise ValueError
        except (TypeError, ValueError, AttributeError, LookupError):
            raise errors.Error(
                f"the runner gave the features {features!r:.200}. They must be a dict from names, "
                "such as `num_calls`, to a number or a list of numbers."
            ) from None
        specs = [protocol.TensorSpec(name, "float", (a.size,)) for name, a in arrays.items()]
        if taken := arrays.keys() & self._taken_names:
            raise errors.Error(f"a trace has a list {min(taken)} already. Rename that feature.")
        if self._observations and specs != self.specs:
            raise errors.Error(
                f"the runner's feature {min(set(specs) ^ set(self.specs)).name} is missing from "
                "some decisions, or differs in length. Give every decision the same features."
            )
        self.specs = specs
        self._observations.append(b"".join(array.tobytes() for array in arrays.values()))
        return self._observations[-1]

    def lists(self) -> traces.Trace:
        return traces.from_observations(protocol.Header(self.specs), self._observations)


class Extended(session.Advisor):
    """Shows `advisor` the compiler's features, and those that `describe` makes of them."""

    def __init__(
        self,
        advisor: session.Advisor,
        problem: problems.Problem,
        describe: Callable[[dict[str, Any]], Mapping[str, Any]],
    ) -> None:
        self.advisor, self._problem, self._describe = advisor, problem, describe
        self.is_learned, self.takes_its_time = advisor.is_learned, advisor.takes_its_time

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._header, self._stderr, self._is_started = header, stderr, False
        self._read = interface.feature_reader(header)
        self.own = OwnFeatures({*header.spans, *traces.not_features(self._problem)})

    def advise(self, question: session.Question) -> protocol.Advice:
        added = self.own.add(self._describe(self._read(question.observation)))
        if not self._is_started:
            whole = protocol.Header([*self._header.features, *self.own.specs], self._header.advice)
            self.advisor.start(whole, self._stderr)
            self._is_started = True
        return self.advisor.advise(question._replace(observation=question.observation + added))
