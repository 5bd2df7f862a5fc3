"""Reads gin files and bindings."""

from __future__ import annotations

import dataclasses
import importlib
import io
import os
import re
from collections.abc import Sequence
from typing import Any

import gin

from compiler_opt import errors
from compiler_opt.base import files, installing, settings
from compiler_opt.training import catalogue

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# In the wheel, and in a checkout.
_SHIPPED = (_PACKAGE, os.path.dirname(_PACKAGE))
# Any command accepts any gin file, so every setting is registered. None of these is slow to import.
SETTINGS_MODULES = (
    "data.corpus",
    "data.snapshot.options",
    "rl.settings",
    "compiling.settings",
    "shrink.search.settings",
    "shrink.guards.settings",
    "training.settings",
)
_MAX_INCLUDE_DEPTH = 20
_INCLUDE = re.compile(r"""^include\s+(['"])(.+?)\1[ \t]*(#.*)?$""", re.M)


def apply(gin_files: Sequence[str], bindings: Sequence[str]) -> None:
    """Applies the files, then the bindings."""
    if gin_files or bindings:
        for module in SETTINGS_MODULES:
            importlib.import_module(f"compiler_opt.{module}")
    for name in gin_files:
        _parse_file(name, "", 0)
    for binding in bindings:
        _parse(binding, f"--gin_bindings={binding!r}")


def _parse_file(name: str, beside: str, depth: int) -> None:
    # Includes are followed here, because gin mistakes a relative path for a package.
    shipped = _SHIPPED if os.path.dirname(os.path.normpath(name)) == "configs" else ()
    candidates = (os.path.join(base, name) for base in (beside, "", *shipped))
    path = next(filter(os.path.exists, candidates), name)
    if depth > _MAX_INCLUDE_DEPTH:
        raise errors.Error(f"{path} includes itself.")
    text = re.sub(r"\r\n?", "\n", files.read_text(path, errors.Error))
    position = 0
    for include in [*_INCLUDE.finditer(text), None]:
        end = include.start() if include else len(text)
        _parse("\n" * text.count("\n", 0, position) + text[position:end], path)
        if include:
            _parse_file(include[2], os.path.dirname(path), depth + 1)
            position = include.end()


def _parse(text: str, name: str) -> None:
    stream = io.StringIO(text.encode(errors="surrogateescape").decode(errors="replace") + "\n")
    stream.name = name
    _import_algorithms_of(text)
    try:
        gin.parse_config(stream)
    except Exception as error:  # gin raises many kinds, and so may a module that a file imports.
        if explained := installing.explain(error):
            raise explained from None
        line = re.search(r"line (\d+)", str(error))
        position = error.args[1] if len(error.args) > 1 else None  # From Python's tokenizer.
        number = line[1] if line else position[0] if isinstance(position, tuple) else "1"
        message = str(getattr(error, "msg", None) or (error.args or [error])[0])
        raise errors.Error(
            f"{name}, line {number}: {message.partition(chr(10))[0]}\n"
            "A setting reads Name.key = value, with text in quotes. See docs/settings.md."
        ) from None
    try:
        settings.check_all()
    except errors.Error as error:
        # The message starts with the setting's name, and this text is the last to have set it.
        key = str(error).partition(" ")[0]
        number = text.count("\n", 0, max(text.rfind(key), 0)) + 1
        raise errors.Error(f"{name}, line {number}: {without_gin_suffix(error)}") from None


def _import_algorithms_of(text: str) -> None:
    """Those whose settings a text names. Others would cost the import of TensorFlow."""
    for agent, module in catalogue.modules().items():
        group = agent.capitalize()
        if re.search(rf"^\s*([\w./]+[./])?{group}\.", text, re.M) and not _is_registered(group):
            importlib.import_module(module)


def _is_registered(selector: str) -> bool:
    try:
        gin.get_configurable(selector)
    except ValueError:
        return False
    return True


def as_text() -> str:
    """A gin file of all that was set, and of the default of each setting that was not."""
    for group in settings.groups():
        bound = gin.get_bindings(group, resolve_references=False)
        for name, default in dataclasses.asdict(group()).items():
            if name not in bound:
                gin.bind_parameter(f"{group.__module__}.{group.__name__}.{name}", default)
    return str(gin.config_str())


def without_gin_suffix(error: Exception) -> str:
    """An error's message, less the trail of calls that gin appends."""
    return str(error).partition("\n  In call to configurable")[0]


def macro(name: str) -> str | None:
    """The path that a macro such as `clang_path` holds, if it is set."""
    try:
        value: Any = gin.query_parameter(f"%{name}")
    except ValueError:
        return None
    if value is not None and not isinstance(value, str):
        raise errors.Error(f"{name} must be a path in quotes, not {value!r}.")
    return value or None
