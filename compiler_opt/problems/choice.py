"""A decision that no channel asks about: a runner of the user's takes it, and compiles by it."""

from __future__ import annotations

from compiler_opt import errors
from compiler_opt.problems import catalogue, problem

_MOST_ACTIONS = 4096


class Choice(problem.Problem):
    """One of `actions` alternatives, numbered from 0. Its two values describe it whole."""

    has_channel = False

    def __init__(self, name: str, actions: int) -> None:
        catalogue.check_name(name)
        if type(actions) is not int or not 2 <= actions <= _MOST_ACTIONS:
            raise errors.Error(
                f"the choice {name} has {actions!r} actions. Give their number, from 2 to "
                f"{_MOST_ACTIONS}."
            )
        self.name = self.decision = name
        self.choices = actions
