"""Builds the runner, the cost and the problem that the user's settings name, and checks each."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress, user_code
from compiler_opt.problems import catalogue
from compiler_opt.problems import problem as problems
from compiler_opt.rl import compilation_runner


def build(setting: str, maker: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Calls the user's class or function, with an error that says what it is given."""
    try:
        return maker(*given, **named)
    except TypeError as error:
        cause = str(error).partition("\n")[0]
        raise user_code.explain(error) or errors.Error(
            f"{setting}: {user_code.name_of(maker)} cannot be built: {cause}. See "
            "docs/extending.md for what it is given, and bind its other arguments in gin."
        ) from None


def runner_from(
    maker: Callable[..., Any], arguments: Mapping[str, Any]
) -> compilation_runner.CompilationRunner:
    """`Collect.runner`'s."""
    base, runner = compilation_runner.CompilationRunner, build("Collect.runner", maker, **arguments)
    name = type(runner).__name__
    if not isinstance(runner, base):
        raise errors.Error(f"Collect.runner gave a {name}. It must extend CompilationRunner.")
    if type(runner).collect_data is not base.collect_data:
        progress.say(
            f"warning: {name} overrides collect_data, which only the recording of traces calls. "
            "`evaluate`, ES and the judging of rounds take their costs from _compile_fn."
        )
    if not hasattr(runner, "_orders"):
        raise errors.Error(f"{name}.__init__ must pass its arguments to super().__init__.")
    return runner


def cost_from(chosen: Callable[..., Any]) -> Callable[[str], float]:
    """`Collect.cost`'s function, or an object of its class."""
    cost = build("Collect.cost", chosen) if isinstance(chosen, type) else chosen
    target = cost.resolve() if isinstance(cost, user_code.Named) else cost
    try:
        inspect.signature(target).bind_partial("object.o")
    except TypeError:
        raise errors.Error(
            f"Collect.cost is {user_code.name_of(cost)}, which must be a function of an object "
            "file's path, or a class with such a __call__."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return cost


def problem_from(chosen: Any) -> problems.Problem:
    """`Collect.problem`'s. Policies and snapshots then find it by its name."""
    if isinstance(chosen, str):
        return catalogue.named(chosen)
    problem = chosen if isinstance(chosen, problems.Problem) else build("Collect.problem", chosen)
    if not isinstance(problem, problems.Problem):
        raise errors.Error(
            f"Collect.problem gave a {type(problem).__name__}. It must extend Problem."
        )
    catalogue.add(problem)
    return problem


def check_portable(setting: str, value: object) -> None:
    """Raises unless a worker can be sent the value."""
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise errors.Error(
            f"{setting}: {user_code.name_of(value)} cannot be sent to the workers: {error}. Define "
            "it at the top of a module, and have it open files and locks only when it is called."
        ) from None
