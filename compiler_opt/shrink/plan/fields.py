"""Reads the fields of plan.json by their types. Each raises a ValueError that names its field.

msgspec would do this, but its import would slow every compile under the launcher.
"""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KINDS = {str: "text", int: "a number", bool: "true or false", list: "a list", dict: "an object"}


def take(record: dict[str, Any], key: str, kind: type) -> Any:
    """A field, or the empty value of its kind if it is absent."""
    return _checked(record.get(key, kind()), f'"{key}"', kind)


def need(record: dict[str, Any], key: str, kind: type = str) -> Any:
    """A field that may not be absent."""
    if key not in record:
        raise ValueError(f'"{key}" is missing')
    return take(record, key, kind)


def items(record: dict[str, Any], key: str, kind: type = str) -> list[Any]:
    """A list, whose items are all of one kind."""
    return [_checked(item, f'an item of "{key}"', kind) for item in take(record, key, list)]


def _checked(value: object, name: str, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {json.dumps(value)[:100]}, and must be {_KINDS[kind]}")
    return value
