"""Runs an LTO link under a policy, within the guards.

The user's own link runs first, and leaves its records. A link shows the real size, so the policy's
binary is kept only if it is smaller.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.compiling import compiled, rules, survivors
from compiler_opt.llvm import driver, link_output, lld, objects, process, session
from compiler_opt.policies import interface, loading, network
from compiler_opt.shrink.launcher import at_link, compile_command, policy_run
from compiler_opt.shrink.screen import screen

_WEIGHINGS = 3  # Each takes a link, and a fourth finds little.


def link(
    command: compile_command.CompileCommand,
    planned_link: at_link.Link,
    path: str,
    keep: Sequence[str],
) -> None:
    """Exits with the link's status."""
    policy, keep = loading.load(path), policy_run.keep_patterns(keep)
    command.output = os.path.abspath(command.named_output)
    policy_run.exit_after(command, lambda at: _Link(command, planned_link, policy, at).run(keep))


class _Link:
    def __init__(
        self,
        command: compile_command.CompileCommand,
        planned_link: at_link.Link,
        policy: interface.Policy,
        directory: str,
    ) -> None:
        self._command, self._link, self._policy = command, planned_link, policy
        self._directory, self._lto = directory, ""

    def run(self, keep: Sequence[str]) -> int:
        output, directory = self._command.output, self._directory
        status = policy_run.in_foreground(self._words(link_output.flags(directory)))
        self._lto = link_output.kind(directory)
        if status or not self._lto or not os.path.isfile(output):
            return status
        try:
            size, pieces = self._flashed(), link_output.pieces(directory)
        except errors.ObjectError:
            return 0  # The linker wrote a raw image, which cannot be weighed.
        plain = compiled.from_records(pieces, link_output.records(directory), is_plain=True)
        guard = policy_run.guards_of(plain, keep)
        try:
            if self._policy.problem.is_per_function:
                is_sound = policy_run.allocate_within_guards(guard, self._policy, self._try)
            else:
                is_sound = self._inline(guard)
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

    def _inline(self, guard: screen.Screen) -> bool:
        is_c = not any(name.startswith("_Z") for name in guard.plain.pieces)
        policy, weighings = self._policy, 0
        is_full = self._lto == "full"
        if is_full and isinstance(policy, network.Network) and policy.max_survivor_cost is not None:
            policy, weighings = survivors.bolder(policy), _WEIGHINGS
        advisor = functools.partial(policy.advisor, is_c=is_c, is_link=True)
        ways = [functools.partial(self._try, asking=passes) for passes in lld.ASKING_PASSES]
        if not is_full:
            return policy_run.within_guards(guard, policy, advisor, ways[:1])
        # The plain link never gets to these questions, so it has no answer to fall back on.
        return policy_run.within_guards(guard, policy, advisor, ways, rules.NEVER, weighings)

    def _try(self, advisor: session.Advisor, asking: str = "") -> policy_run.Attempt:
        directory = tempfile.mkdtemp(dir=self._directory)
        inlines = not self._policy.problem.is_per_function
        flags = [
            *link_output.flags(directory),
            *lld.channel_flags(self._lto, self._link.arguments, inlines=inlines, asking=asking),
            *self._policy.problem.flags(base := f"{directory}/fifo", is_learned=True),
        ]
        with session.Session(self._words(flags), [base], policy_run.NO_LIMITS) as running:
            running.answer_all(advisor)
        records = link_output.records(directory)
        return policy_run.Attempt(running.episodes[0], link_output.pieces(directory), records)

    def _words(self, flags: Sequence[str]) -> list[str]:
        arguments = driver.with_options(self._command.arguments, *self._link.for_command(flags))
        return [*self._command.start, *arguments]

    def _flashed(self) -> int:
        return objects.text_size(self._command.output) + objects.data_size(self._command.output)
