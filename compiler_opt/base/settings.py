"""Groups of settings: frozen records, checked when they are made.

Calling a group gives its defaults. Only `configured` reads gin.
"""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import gin

from compiler_opt import errors

if typing.TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda function: function


_T = TypeVar("_T")
_groups: list[Any] = []


def within(default: _T, lowest: float, highest: float = float("inf")) -> _T:
    """Declares a number's default and range."""
    return dataclasses.field(default=default, metadata={"range": (lowest, highest)})


def among(default: _T, choices: Callable[[], Iterable[str]]) -> _T:
    """Declares a name whose choices are looked up only when it is set."""
    return dataclasses.field(default=default, metadata={"choices": choices})


def _matches(value: object, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_matches(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is collections.abc.Sequence:
        return isinstance(value, list | tuple) and all(_matches(v, arguments[0]) for v in value)
    if origin is collections.abc.Mapping:
        return isinstance(value, dict) and all(_matches(v, arguments[1]) for v in value.values())
    return isinstance(value, int | float if hint is float else origin or hint)


def _check(self: Any) -> None:
    hints = typing.get_type_hints(type(self))
    for field in dataclasses.fields(self):
        value, label = getattr(self, field.name), f"{type(self).__name__}.{field.name}"
        if not _matches(value, hints[field.name]):
            raise errors.Error(f"{label} is {value!r}, and must be of type {field.type}.")
        if isinstance(value, str) and "choices" in field.metadata:
            if value not in (choices := sorted(field.metadata["choices"]())):
                raise errors.Error(f"{label} is {value!r}, and must be one of {choices}.")
        lowest, highest = field.metadata.get("range", (None, None))
        if value is not None and lowest is not None and not lowest <= value <= highest:
            allowed = f"at least {lowest}" if highest == float("inf") else f"{lowest} to {highest}"
            raise errors.Error(f"{label} is {value!r}, and must be {allowed}.")


@dataclass_transform(frozen_default=True)
def group(cls: type[_T]) -> type[_T]:
    """Declares a group. Its module's and its own name are how gin files refer to it."""
    cls.__post_init__ = _check  # type: ignore[attr-defined]
    _groups.append(gin.register(dataclasses.dataclass(frozen=True)(cls)))
    return _groups[-1]


def groups() -> list[Any]:
    """Those whose modules have been imported."""
    return list(_groups)


def configured(cls: type[_T], **overrides: Any) -> _T:
    """A group as gin has it. Commands call this once, and pass the record down."""
    return gin.get_configurable(cls)(**overrides)


def with_defaults(cls: type[_T], defaults: Mapping[str, Any]) -> _T:
    """As `configured`, with other defaults for what gin does not set."""
    known = {name: value for name, value in defaults.items() if name in vars(cls())}
    return cls(**known | gin.get_bindings(cls))


def check_all() -> None:
    """Raises if gin gives any group a wrong value."""
    for cls in _groups:
        # A macro may be defined later than its use.
        with contextlib.suppress(TypeError, ValueError):
            configured(cls)
