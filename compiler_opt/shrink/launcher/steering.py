"""Chooses what a compile gets: a plan's rules, a policy, or nothing."""

from __future__ import annotations

import os

from compiler_opt import errors
from compiler_opt.shrink.launcher import compile_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def steer(words: list[str], plan_path: str, policy_path: str, is_strict: bool) -> list[str]:
    """Returns the command that the launcher should become. Exits if it has compiled itself."""
    try:
        command = compile_command.CompileCommand(words, is_strict)
    except errors.Error:
        return words
    keep: Sequence[str] = ()
    if policy_path:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        if plan_path:
            from compiler_opt.shrink.launcher import with_flags, with_plan
            from compiler_opt.shrink.plan import index

            try:
                plan = index.read(path := os.path.abspath(plan_path))
                (command, applies), keep = with_flags.apply(command, plan, path), plan.keep
                if applies and (planned := with_plan.apply(command, plan, path)):
                    if not policy_path or _inlines(policy_path):
                        return planned
                    # A plan's rules say nothing of registers.
                    command = compile_command.CompileCommand(planned, is_strict)
            except errors.PlanError as error:
                if command.job() or _links(command):
                    command.warn(
                        error, "Using the policy." if policy_path else "Going on without it."
                    )
        if policy_path:
            _use_policy(command, policy_path, keep)
    except (errors.Error, OSError) as error:
        command.warn(error)
    return command.words


def _links(command: compile_command.CompileCommand) -> bool:
    from compiler_opt.shrink.launcher import at_gnu_link, with_flags

    is_ours = command.is_lld or command.compiler() or at_gnu_link.kind(command)
    makes_code = with_flags.MAKES_NO_CODE.isdisjoint(command.expanded) and command.has_inputs()
    return bool(is_ours and makes_code and "-c" not in command.expanded)


def _inlines(policy_path: str) -> bool:
    """A policy that cannot be opened is reported where it would be used."""
    from compiler_opt.policies import loading

    try:
        return not loading.load(policy_path).problem.is_per_function
    except errors.Error:
        return True


def _use_policy(command: compile_command.CompileCommand, path: str, keep: Sequence[str]) -> None:
    if command.job():
        from compiler_opt.shrink.launcher import with_policy

        with_policy.compile(command, path, keep)
    elif "-c" not in command.expanded:
        from compiler_opt.shrink.launcher import at_link

        if link := at_link.for_policy(command, inlines=_inlines(path)):
            from compiler_opt.shrink.launcher import link_policy

            link_policy.PolicyLink(command, link, path, keep).run_and_exit()
