"""Finds problems by name. Each is the PROBLEM of a file beside this one, or the user's own."""

from __future__ import annotations

import importlib
import os
from collections.abc import Container

from compiler_opt import errors
from compiler_opt.problems import problem

_added: dict[str, problem.Problem] = {}


def _in_file(name: str) -> problem.Problem | None:
    if not (name.isidentifier() and os.path.isfile(f"{os.path.dirname(__file__)}/{name}.py")):
        return None
    return getattr(importlib.import_module(f"{__package__}.{name}"), "PROBLEM", None)


def problems() -> list[problem.Problem]:
    """Every problem of ours, by name."""
    names = sorted(name.removesuffix(".py") for name in os.listdir(os.path.dirname(__file__)))
    return list(filter(None, map(_in_file, names)))


def names() -> list[str]:
    """Those of our problems."""
    return [each.name for each in problems()]


def check_name(name: object) -> None:
    """Raises unless the user's problem may be called so."""
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or _in_file(name):
        raise errors.Error(
            f"a problem of your own cannot have the name {name!r}. Give it one of letters, digits "
            f"and underscores that is none of: {', '.join(names())}."
        )


def add(own: problem.Problem) -> None:
    """Makes the user's problem known in this process. One of ours is known already."""
    name, kind = getattr(own, "name", ""), type(own)
    if kind is type(_in_file(str(name))):
        return
    check_name(name)
    needed = ("decision", "probe_module", "options", "default_advisor") if own.has_channel else ()
    for hook in needed:
        is_inherited = getattr(kind, hook, None) is getattr(problem.Problem, hook, None)
        if is_inherited and hook not in vars(own):
            raise errors.Error(f"{kind.__name__} needs `{hook}`. See docs/extending.md.")
    _added[name] = own


def named(name: str) -> problem.Problem:
    """Raises Error if there is no such problem."""
    if (each := _in_file(name) or _added.get(name)) is None:
        raise errors.Error(
            f"there is no problem {name!r}. Choose from: {', '.join(names())}. If it is your own, "
            "give its module and Collect.problem=@CLASS in gin, which compiler-opt-cc cannot read."
        )
    return each


def deciding(lists: Container[object]) -> problem.Problem | None:
    """The problem whose decision is among the names in a trace or a model."""
    known = [*problems(), *_added.values()]
    return next((each for each in known if each.decision in lists), None)
