"""Finds algorithms by name, without importing TensorFlow until one is needed.

An algorithm is the ALGORITHM of the file in `algorithms/` that `Train.agent` names. Settings of its
own are a group in that file, with the file's name capitalised.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
from typing import Any

_AGENTS = {"cloning": "bc"}  # Where a file and its value of `Train.agent` differ.
_NOT_ALGORITHMS = ("interface", "judging")


def modules() -> dict[str, str]:
    """Each algorithm's, by the value of `Train.agent`."""
    listed = pkgutil.iter_modules([os.path.join(os.path.dirname(__file__), "algorithms")])
    return {
        _AGENTS.get(name, name): f"{__package__}.algorithms.{name}"
        for _, name, _ in listed
        if name not in _NOT_ALGORITHMS
    }


def load_all() -> dict[str, Any]:
    """Each algorithm's class. Importing them registers their settings."""
    return {agent: importlib.import_module(name).ALGORITHM for agent, name in modules().items()}
