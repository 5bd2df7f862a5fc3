"""Compiles one source under a policy, within the guards.

The user's own command runs first, untouched but for a file of records, so its diagnostics, side
files and status are the compiler's own, and the guards have something to compare with. Then the
compiler proper runs again under the policy, and its object replaces the plain one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.compiling import compiled
from compiler_opt.llvm import (
    cc1,
    command_line,
    driver,
    link_output,
    objects,
    process,
    remarks,
    session,
)
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.policies import interface, loading
from compiler_opt.problems import support
from compiler_opt.shrink.launcher import compile_command, policy_run

# With these, a flag of ours in the user's command would show in its results.
_SHOWS_FLAGS = ("-opt-record-file", "-record-command-line", "-dwarf-debug-flags", "-gcodeview")
_WRITES_DATABASE = ("-MJ", "-gen-cdb-fragment-path")
# These describe the object, so they must come from the compile that made it.
_DESCRIBES_OBJECT = ("-split-dwarf-output", "-stack-usage-file")


def compile(command: compile_command.CompileCommand, path: str, keep: Sequence[str]) -> None:
    """Exits with the compile's status. Returns only if a policy cannot steer this command."""
    job, compiler, policy = command.job(), command.compiler(), loading.load(path)
    if job is None or compiler is None or cc1.value_of(job.options, "-fembed-bitcode"):
        return
    loading.check(policy, support.of(compiler, policy.problem))
    run = _PolicyCompile(command, job, policy, keep)
    if not command.is_lto:  # Else the policy has its turn at the link.
        run.run_and_exit()


class _PolicyCompile(policy_run.PolicyRun):
    def __init__(
        self,
        command: compile_command.CompileCommand,
        job: driver.Job,
        policy: interface.Policy,
        keep: Sequence[str],
    ) -> None:
        super().__init__(command, policy, keep)
        self._job = job

    def _run(self) -> int:
        self._object, self._records = f"{self._directory}/o", f"{self._directory}/records"
        command = self._command
        can_record = not any(option in self._job.options for option in _SHOWS_FLAGS) and not any(
            word.startswith(_WRITES_DATABASE) for word in command.expanded
        )
        flags = [word for flag in remarks.flags(self._records) for word in ("-Xclang", flag)]
        status = policy_run.in_foreground(
            [*command.start, *(flags if can_record else []), *command.arguments]
        )
        if status or not os.path.isfile(command.output):
            return status
        try:
            if not can_record:
                process.run(self._job_command(), policy_run.NO_LIMITS)
            records = link_output.records(self._directory)
            plain = compiled.from_records(_pieces(command.output), records, is_plain=True)
            if self._steer(plain, is_c=command_line.is_c(self._job.input)) and self._pays():
                files.write_atomically(command.output, files.read_bytes(self._object))
                return 0
        except (process.ToolError, errors.Error) as error:
            reason = getattr(error, "reason", None) or error
            command.warn(f"{reason} under the policy.", "Compiled as usual.")
        if any(option in self._job.options for option in _DESCRIBES_OBJECT):
            process.run(self._job_command(), policy_run.NO_LIMITS)
        return 0

    def _pays(self) -> bool:
        """An inlining policy that does not ask for its work to be checked always does."""
        if not self._policy.problem.is_per_function and self._policy.max_survivor_cost is None:
            return True
        return objects.text_size(self._object) < objects.text_size(self._command.output)

    def _attempt(self, advisor: session.Advisor, pipeline: str) -> policy_run.Attempt:
        flags = self._policy.problem.flags(base := f"{self._directory}/c", is_learned=True)
        with session.Session(self._job_command() + flags, [base], policy_run.NO_LIMITS) as running:
            running.answer_all(advisor)
        records = link_output.records(self._directory)
        return policy_run.Attempt(running.episodes[0], _pieces(self._object), records)

    def _job_command(self) -> list[str]:
        """The compiler proper, writing its object and its records into our directory."""
        arguments = cc1.without(
            self._job.arguments,
            frozenset(("-o", "-opt-record-format", "-serialize-diagnostic-file")),
            re.compile(r"-Rpass.*|-ftime-trace.*", re.S),
        )
        start = ["env", *self._command.settings] if self._command.settings else []
        records = remarks.flags(self._records)
        return [*start, self._job.executable, *arguments, "-o", self._object, *records]


def _pieces(path: str) -> dict[str, Piece]:
    """Empty for a format that has only a size, in which only frames and `keep` can be guarded."""
    return objects.all_pieces(path) if objects.has_pieces(path) else {}
