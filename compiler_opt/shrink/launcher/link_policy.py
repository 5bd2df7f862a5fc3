"""Runs an LTO link under a policy, within the guards.

The user's own link runs first, and leaves its records. A link shows the real size, so the policy's
binary is kept only if it is smaller.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, outlined
from compiler_opt.llvm import driver, link_output, lld, objects, process, session
from compiler_opt.llvm.objects import versions
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.policies import loading
from compiler_opt.shrink.launcher import at_link, compile_command, policy_run


def _pieces(directory: str) -> dict[str, Piece]:
    return outlined.shared_out(link_output.pieces(directory))


class PolicyLink(policy_run.PolicyRun):
    """One link under the policy at `path`."""

    def __init__(
        self,
        command: compile_command.CompileCommand,
        link: at_link.Link,
        path: str,
        keep: Sequence[str],
    ) -> None:
        super().__init__(command, loading.load(path), keep)
        self._link, self._lto = link, ""
        command.output = os.path.abspath(command.named_output)

    def _run(self) -> int:
        output, directory = self._command.output, self._directory
        status = policy_run.in_foreground(self._words(link_output.flags(directory)))
        self._lto = link_output.kind(directory)
        if status or not self._lto or not os.path.isfile(output):
            return status
        try:
            size, pieces = self._flashed(), _pieces(directory)
        except errors.ObjectError:
            return 0  # The linker wrote a raw image, which cannot be weighed.
        plain = compiled.from_records(pieces, link_output.records(directory), is_plain=True)
        plain.versions = versions.of_imports(output)
        with contextlib.suppress(errors.ObjectError):  # Stripped, so what is folded cannot be seen.
            whole = link_model.ProgramModel({output: objects.symbol_table(output)}, {"": pieces})
            self._model = whole.size_model("", set())
        is_c = not any(name.startswith("_Z") for name in pieces)
        pipelines = lld.ASKING_PASSES if self._lto == "full" else lld.ASKING_PASSES[:1]
        try:
            is_sound = self._steer(plain, is_c=is_c, lto=self._lto, pipelines=pipelines)
            if is_sound and self._flashed() < size:
                return 0
        except (process.ToolError, errors.Error) as error:
            reason = getattr(error, "reason", None) or error
            self._command.warn(f"{reason} under the policy.", "Linked as usual.")
        # Again and not from a copy, so that a map file describes this binary.
        try:
            process.run(self._words(()), policy_run.NO_LIMITS)
        except process.ToolError as error:
            compile_command.say(f"error: {error}")
            return 1
        return 0

    def _attempt(self, advisor: session.Advisor, pipeline: str) -> policy_run.Attempt:
        directory = tempfile.mkdtemp(dir=self._directory)
        inlines = not self._policy.problem.is_per_function
        flags = [
            *link_output.flags(directory),
            *lld.channel_flags(self._lto, self._link.arguments, inlines=inlines, asking=pipeline),
            *self._policy.problem.flags(base := f"{directory}/fifo", is_learned=True),
        ]
        with session.Session(self._words(flags), [base], policy_run.NO_LIMITS) as running:
            running.answer_all(advisor)
        records, imports = link_output.records(directory), versions.of_imports(self._command.output)
        return policy_run.Attempt(running.episodes[0], _pieces(directory), records, imports)

    def _words(self, flags: Sequence[str]) -> list[str]:
        arguments = driver.with_options(self._command.arguments, *self._link.for_command(flags))
        return [*self._command.start, *arguments]

    def _flashed(self) -> int:
        return objects.text_size(self._command.output) + objects.data_size(self._command.output)
