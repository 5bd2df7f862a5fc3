"""One of `rules.ATTRIBUTES`, for one function. It changes only that function's own code."""

from __future__ import annotations

from compiler_opt.plans import setting


class Attribute(setting.Setting):
    """Its name is its line in the file of rules: the function, a comma and the attribute."""

    kind = "attribute"

    def __init__(self, name: str, scope: setting.Scope = setting.Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.function = self.changes = name.partition(",")[0]

    def line(self, value: int) -> str:
        return f"{self.name}\n"
