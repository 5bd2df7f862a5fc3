"""Typed records as JSON. msgspec checks the types. `json` does the text, which may not be UTF-8."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from compiler_opt import errors
from compiler_opt.base import files

_Record = TypeVar("_Record")


def plain(record: object) -> Any:
    """As lists, dicts and scalars. A type that msgspec does not know is stored as its `str`."""
    return msgspec.to_builtins(record, enc_hook=str)


def write(path: str, record: object, indent: int | None = None) -> None:
    """Atomically."""
    files.write_atomically(path, f"{json.dumps(plain(record), indent=indent)}\n".encode())


def convert(
    value: object, kind: type[_Record], path: str, error: Callable[[str], errors.Error]
) -> _Record:
    """Undoes `plain`, through the `parse` of any type that msgspec does not know."""
    try:
        return msgspec.convert(value, kind, dec_hook=lambda custom, text: custom.parse(str(text)))
    except (msgspec.ValidationError, UnicodeError) as cause:
        raise error(f"{path} is damaged: {cause}.") from None
