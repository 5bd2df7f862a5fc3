"""One of those in `plans/attributes.py`, for one function. It changes only that function's code."""

from __future__ import annotations

from compiler_opt.compiling import attributes, setting


class Attribute(setting.Setting):
    """Its name is its line in the file of rules: the function, a comma and the attribute."""

    kind = "attribute"

    def __init__(self, name: str, scope: setting.Scope = setting.Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.function, _, attribute = name.partition(",")
        self.changes = self.function
        self.own_features, self.parts = attributes.split(attribute)

    def line(self, value: int) -> str:
        return f"{self.name}\n"
