"""Whether the calls to a function are inlined."""

from __future__ import annotations

from compiler_opt.compiling import rules, setting


class InliningRule(setting.Setting):
    """Its value is the cost below which a call is inlined, or `rules.ALWAYS` or `rules.NEVER`."""

    kind = "rule"

    def __init__(self, name: str, scope: setting.Scope = setting.Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.function = name

    def line(self, value: int) -> str:
        return rules.line(self.name, value)
