"""The kinds of `Setting` that a plan stores."""

from __future__ import annotations

from compiler_opt.compiling import attributes, rules
from compiler_opt.compiling.setting import Scope, Setting


class LlvmOption(Setting):
    """One of those in `llvm_options.py`, for a module or a link. Its name is the option."""

    kind = "option"

    def __init__(self, name: str, scope: Scope = Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.llvm_option = name


class InliningRule(Setting):
    """Whether the calls to the function of this name are inlined.

    Its value is the cost below which a call is inlined, or `rules.ALWAYS` or `rules.NEVER`.
    """

    kind = "rule"

    def __init__(self, name: str, scope: Scope = Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.function = name

    def line(self, value: int) -> str:
        return rules.line(self.name, value)


class Attribute(Setting):
    """One of those in `attributes.py`, for one function. It changes only that function's code.

    Its name is its line in the file of rules: the function, a comma and the attribute.
    """

    kind = "attribute"

    def __init__(self, name: str, scope: Scope = Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.function, _, attribute = name.partition(",")
        self.changes = self.function
        self.own_features, self.parts = attributes.split(attribute)

    def line(self, value: int) -> str:
        return f"{self.name}\n"


class BuildFlag(Setting):
    """One of those in `shrink/plan/build_flags.py`, by its name there, for the whole build."""

    kind = "flag"
