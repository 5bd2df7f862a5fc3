"""Compiles one source under a policy, within the guards.

The user's own command runs first, untouched but for a file of records, so its diagnostics, side
files and status are the compiler's own, and the guards have something to compare with. Then the
compiler proper runs again under the policy, and its object replaces the plain one.
"""

from __future__ import annotations

import functools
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
    keep = policy_run.keep_patterns(keep)
    if not command.is_lto:  # Else the policy has its turn at the link.
        policy_run.exit_after(command, lambda at: _Compile(command, job, policy, keep, at).run())


class _Compile:
    def __init__(
        self,
        command: compile_command.CompileCommand,
        job: driver.Job,
        policy: interface.Policy,
        keep: Sequence[str],
        directory: str,
    ) -> None:
        self._command, self._job, self._policy, self._keep = command, job, policy, keep
        self._directory = directory
        self._object, self._records, self._base = (
            f"{directory}/{n}" for n in ("o", "records", "c")
        )

    def run(self) -> int:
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
            if self._steer(compiled.from_records(_pieces(command.output), records, is_plain=True)):
                files.write_atomically(command.output, files.read_bytes(self._object))
                return 0
        except (process.ToolError, errors.Error) as error:
            reason = getattr(error, "reason", None) or error
            command.warn(f"{reason} under the policy.", "Compiled as usual.")
        if any(option in self._job.options for option in _DESCRIBES_OBJECT):
            process.run(self._job_command(), policy_run.NO_LIMITS)
        return 0

    def _steer(self, plain: compiled.CompiledModule) -> bool:
        """Whether the policy gave an object that is worth keeping, and breaks no guard."""
        is_c, policy = command_line.is_c(self._job.input), self._policy
        guard = policy_run.guards_of(plain, self._keep, plain.strong_symbols())
        if policy.problem.is_per_function:
            is_sound = policy_run.allocate_within_guards(guard, policy, self._try)
        else:
            advisor = functools.partial(policy.advisor, is_c=is_c)
            is_sound = policy_run.within_guards(guard, policy, advisor, [self._try])
            if policy.max_survivor_cost is None:
                return is_sound
        size = objects.text_size
        return is_sound and size(self._object) < size(self._command.output)

    def _try(self, advisor: session.Advisor) -> policy_run.Attempt:
        words = self._job_command() + self._policy.problem.flags(self._base, is_learned=True)
        with session.Session(words, [self._base], policy_run.NO_LIMITS) as running:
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
