"""One module whose decisions a policy takes, with no reward and no trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from compiler_opt.compiling import module_compiler, overruling
from compiler_opt.llvm import remarks, session
from compiler_opt.policies import loading
from compiler_opt.problems.problem import Problem


@dataclasses.dataclass(frozen=True)
class PolicyModule:
    """A module and the policy that answers for it, or '' for the heuristic.

    `Workspace.checked_policy` has checked that the compiler can run the policy.
    """

    compiler: module_compiler.ModuleCompiler
    problem: Problem
    file_paths: Sequence[str]
    policy_path: str = ""

    @property
    def is_c(self) -> bool:
        return module_compiler.is_c(self.file_paths)

    def advisor(self) -> session.Advisor:
        if not self.policy_path:
            return self.problem.default_advisor()
        return loading.load(self.policy_path).advisor(None, is_c=self.is_c, is_link=False)

    def compile(
        self, advisor: session.Advisor | None, recorded: str = "", seconds: float | None = None
    ) -> contextlib.AbstractContextManager[module_compiler.Compilation]:
        """Compiles under an advisor, or plainly. Passes that match `recorded` leave records."""

        def flags(directory: str) -> list[str]:
            return remarks.flags(f"{directory}/records", recorded) if recorded else []

        return self.compiler.compile(
            self.file_paths, advisor, self.problem, flags=flags, seconds=seconds
        )

    def channel_unit(self) -> overruling.ChannelUnit:
        """The unit whose trials overrule some of the policy's decisions."""
        return overruling.ChannelUnit(self.compile, self.advisor)
