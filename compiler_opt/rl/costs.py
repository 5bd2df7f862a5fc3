"""What each episode of one compile cost: the module's size, or each function's size or spills."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler_opt.llvm import link_output, protocol, remarks, session
from compiler_opt.problems import problem as problems
from compiler_opt.rl import problem_runner

SPILL_COST = "spill_cost"


class Costs(NamedTuple):
    """A compile's text size, and by episode, the bytes and the cost that the reward counts."""

    size: int
    sizes: dict[str, int]
    costs: dict[str, float]


def episode_name(problem: problems.Problem, context: str | None) -> str:
    """The symbol of the function that a question is about, or "" if a module is one episode."""
    if not problem.is_per_function:
        return ""
    return re.sub(link_output.PROMOTED, "", (context or "").lstrip("\x01"))


class ByEpisode(session.Advisor):
    """Has a new advisor for each episode, which it asks for by name."""

    is_learned = True

    def __init__(
        self, problem: problems.Problem, new_advisor: Callable[[str], session.Advisor]
    ) -> None:
        self._problem, self._new_advisor = problem, new_advisor
        self._context: object = self
        self.seen: list[str] = []

    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        self._header, self._stderr = header, stderr

    def advise(self, question: session.Question) -> protocol.Advice:
        if question.context != self._context:
            self._context = question.context
            self.seen.append(episode_name(self._problem, question.context))
            self._advisor = self._new_advisor(self.seen[-1])
            self._advisor.start(self._header, self._stderr)
        return self._advisor.advise(question)


def measure(
    runner: problem_runner.ProblemRunner,
    file_paths: Sequence[str],
    advisor: session.Advisor | None,
    reward: str,
) -> tuple[Costs, session.Episode]:
    """Compiles a module, plainly if there is no advisor."""
    recorded = remarks.SPILL_PASSES if reward == SPILL_COST else ""
    with runner.compile(file_paths, advisor, recorded) as done:
        size = runner.text_size(done.object_path, file_paths, is_default=advisor is None)
        sizes = {"": size}
        if runner.problem.is_per_function:
            # An alias has no bytes of its own.
            sizes = {n: p.size or p.symbol_size for n, p in done.pieces().items() if p.symbol_size}
        costs: dict[str, float] = dict(sizes)
        if recorded:
            spills = remarks.spill_costs(done.records())
            costs = {name: spills.get(name, 0.0) for name in sizes}
    return Costs(size, sizes, costs), done.episode


def saving(before: float, after: float, reward: str) -> float:
    """The share of a cost that went. Many functions spill nothing, so there both count 1 more."""
    floor = reward == SPILL_COST
    return 1 - (after + floor) / (before + floor)
