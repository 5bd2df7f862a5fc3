"""A setting: one thing that a plan changes. Each kind is a class in `kinds.py`."""

from __future__ import annotations

import enum
from collections.abc import Mapping


class Scope(str, enum.Enum):
    """Which commands get a setting."""

    UNIT = "unit"  # The module or the link that it was found for.
    BEFORE_LINK = "before"  # The compiles that feed a link. It stays in their bitcode.
    BUILD = "build"


class Setting:
    """One thing that a plan changes. A subclass says what it becomes: a line or an option."""

    kind = ""
    function = ""  # The function that it is for, if it is for one.
    changes = ""  # That function again, if it is the only one whose code changes.
    llvm_option = ""

    def __init__(self, name: str, scope: Scope = Scope.UNIT) -> None:
        self.name, self.scope, self._text = name, scope, f"{self.kind}:{scope.value}:{name}"

    def line(self, value: int) -> str:
        """What LLVM's `forceattrs` pass is to read."""
        return ""

    def within(self, scope: Scope) -> Setting:
        return type(self)(self.name, scope)

    @classmethod
    def parse(cls, text: str) -> Setting:
        """The setting whose `str` is `text`. Raises ValueError."""
        kind, scope, name = text.split(":", 2)
        (subclass,) = (each for each in cls.__subclasses__() if each.kind == kind)
        return subclass(name, Scope(scope))

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self._text == other._text

    def __lt__(self, other: Setting) -> bool:
        return self._text < other._text


# Each with its value. One that is only on or off has the value ON.
Settings = Mapping[Setting, int]
ON = 100_000


def in_scope(settings: Settings, scope: Scope) -> dict[Setting, int]:
    """The settings of one scope, each as the setting of a single unit."""
    return {key.within(Scope.UNIT): value for key, value in settings.items() if key.scope is scope}


def with_scope(settings: Settings, scope: Scope) -> dict[Setting, int]:
    """Moves settings into a scope, which undoes `in_scope`."""
    return {key.within(scope): value for key, value in settings.items()}
