"""Divides the questions of one compile into episodes: the module, or each of its functions."""

from __future__ import annotations

import re
from collections.abc import Callable

from compiler_opt.llvm import link_output, protocol, session
from compiler_opt.problems.problem import Problem


def episode_name(problem: Problem, context: str | None) -> str:
    """The symbol of the function that a question is about, or "" if a module is one episode."""
    if not problem.is_per_function:
        return ""
    return re.sub(link_output.PROMOTED, "", (context or "").lstrip("\x01"))


class ByEpisode(session.Advisor):
    """An advisor that hands each episode to a new one, which `new_advisor` makes for its name."""

    is_learned = True

    def __init__(self, problem: Problem, new_advisor: Callable[[str], session.Advisor]) -> None:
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
