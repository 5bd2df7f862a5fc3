"""One of the options in `llvm/llvm_options.py`, for a whole module or link."""

from __future__ import annotations

from compiler_opt.compiling import setting


class LlvmOption(setting.Setting):
    """Its name is the option as LLVM takes it."""

    kind = "option"

    def __init__(self, name: str, scope: setting.Scope = setting.Scope.UNIT) -> None:
        super().__init__(name, scope)
        self.llvm_option = name
