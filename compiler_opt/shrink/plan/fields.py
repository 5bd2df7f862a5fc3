"""Reads the fields of plan.json by their types. Each raises a ValueError that names its field.

msgspec would do this, but its import would slow every compile under the launcher.
"""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_KINDS = {str: "text", int: "a number", bool: "true or false", list: "a list", dict: "an object"}


def take(record: dict[str, Any], key: str, kind: type) -> Any:
    """A field, or the empty value of its kind if it is absent."""
    value = record.get(key, kind())
    return value if isinstance(value, kind) else _refuse(value, f'"{key}"', kind)


def need(record: dict[str, Any], key: str, kind: type = str) -> Any:
    """A field that may not be absent."""
    if key not in record:
        raise ValueError(f'"{key}" is missing')
    return take(record, key, kind)


def items(record: dict[str, Any], key: str, kind: type = str) -> list[Any]:
    """A list, whose items are all of one kind."""
    for item in (values := take(record, key, list)):
        if not isinstance(item, kind):
            _refuse(item, f'an item of "{key}"', kind)
    return list(values)


def _refuse(value: object, name: str, kind: type) -> NoReturn:
    raise ValueError(f"{name} is {json.dumps(value)[:100]}, and must be {_KINDS[kind]}")
