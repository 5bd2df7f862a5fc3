"""Finds problems by name. Each is the PROBLEM of a file beside this one."""

from __future__ import annotations

import importlib
import os
from collections.abc import Container

from compiler_opt import errors
from compiler_opt.problems import problem


def _in_file(name: str) -> problem.Problem | None:
    if not (name.isidentifier() and os.path.isfile(f"{os.path.dirname(__file__)}/{name}.py")):
        return None
    return getattr(importlib.import_module(f"{__package__}.{name}"), "PROBLEM", None)


def problems() -> list[problem.Problem]:
    """Every problem, by name."""
    names = sorted(name.removesuffix(".py") for name in os.listdir(os.path.dirname(__file__)))
    return list(filter(None, map(_in_file, names)))


def named(name: str) -> problem.Problem:
    """Raises Error if there is no such problem."""
    if (found := _in_file(name)) is None:
        known = ", ".join(each.name for each in problems())
        raise errors.Error(f"there is no problem {name!r}. Choose from: {known}.")
    return found


def deciding(names: Container[object]) -> problem.Problem | None:
    """The problem whose decision is among the names in a trace or a model."""
    return next((found for found in problems() if found.decision in names), None)
