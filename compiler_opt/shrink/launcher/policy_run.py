"""What a compile and a link under a policy share: signals, and retries until the guards hold."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, NoReturn

from compiler_opt.compiling import compiled, episodes, overruling, survivors
from compiler_opt.compiling.setting import Setting
from compiler_opt.llvm import process, session
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.policies import interface
from compiler_opt.shrink.launcher import compile_command
from compiler_opt.shrink.screen import kept_names, program_screen, screen

NO_LIMITS = process.Limits(None, None)
_MAX_ATTEMPTS = 8
_NARROW_VETOES = 2  # After so many, every suspect is vetoed, and not only the likeliest.


class Attempt(NamedTuple):
    """What a compile or a link over the channel left."""

    episode: session.Episode
    pieces: dict[str, Piece]
    records: bytes


class _Signalled(BaseException):
    pass


def _raise_signalled(number: int, frame: object) -> NoReturn:
    raise _Signalled(number)


def exit_after(command: compile_command.CompileCommand, work: Callable[[str], int]) -> NoReturn:
    """Gives `work` a scratch directory, and ends with its status, or by the signal that came."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise_signalled)
    try:
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            status = work(directory)
    except _Signalled as signalled:
        command.remove_output()
        status = -signalled.args[0]
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def in_foreground(words: Sequence[str]) -> int:
    """Runs a tool with all that we inherited. A signal for us reaches it too."""
    with subprocess.Popen(words, close_fds=False) as tool:
        try:
            return tool.wait()
        except _Signalled as signalled:
            tool.send_signal(signalled.args[0])
            tool.wait()
            raise


def keep_patterns(of_plan: Sequence[str]) -> list[str]:
    """For the functions to leave alone."""
    keep = [*of_plan, *filter(None, [os.environ.get("COMPILER_OPT_KEEP")])]
    kept_names.check_patterns(keep, "COMPILER_OPT_KEEP")
    return keep


def guards_of(
    plain: compiled.CompiledModule, keep: Sequence[str], exported: Set[str] = frozenset()
) -> screen.Screen:
    """As far as one compile or link can show them."""
    is_guarded = os.environ.get("COMPILER_OPT_GUARDS") != "0"
    return program_screen.for_units({"unit": plain}, keep, is_guarded, exported=exported)["unit"]


def allocate_within_guards(
    guard: screen.Screen, policy: interface.Policy, attempt: Callable[[session.Advisor], Attempt]
) -> bool:
    """For register allocation: whether the last attempt broke no guard.

    No function can be handed back to the compiler, so one at fault gets the stand-in's decisions.
    """
    at_fault: set[str] = set()

    def advisor(function: str) -> session.Advisor:
        return policy.problem.default_advisor() if function in at_fault else policy.advisor()

    for _ in range(0 if guard.kept_names else _MAX_ATTEMPTS):
        _, pieces, records = attempt(episodes.ByEpisode(policy.problem, advisor))
        code = compiled.from_records(pieces, records, is_plain=False)
        if not (names := {violation.name for violation in guard.check(code)}):
            return True
        if names & at_fault or not names <= code.frames.keys():
            break
        at_fault |= names
    return False


def within_guards(
    guard: screen.Screen,
    policy: interface.Policy,
    new_advisor: Callable[[], session.Advisor],
    ways: Sequence[Callable[[session.Advisor], Attempt]],
    veto: int = overruling.HEURISTIC,
    weighings: int = 0,
) -> bool:
    """Whether the last attempt broke no guard. Each vetoes the calls at fault in the one before.

    Where no call is at fault, the way of compiling is, and the next of `ways` takes its place.
    After the first `weighings` attempts, the calls that cost bytes are vetoed too.
    """
    attempt, *gentler = ways
    vetoes: dict[Setting, int] = {}
    names: dict[int, str] = {}
    for number in range(_MAX_ATTEMPTS + len(gentler) if guard.plain.calls else 0):
        overruler = overruling.Overruler(new_advisor(), vetoes, names)
        code, _, order = overruler.observed(*(done := attempt(overruler)))
        for caller, calls in compiled.from_records({}, done.records, is_plain=False).calls.items():
            code.calls.setdefault(caller, []).extend(calls)  # What a link did not ask about.
        overruled = [
            (caller, call)
            for caller, call in order
            if call.inlined != (call.heuristic and veto == overruling.HEURISTIC)
        ]
        if weighings:
            blamed = survivors.losers(guard.plain, code, overruled if number < weighings else ())
        else:
            blamed = {call.callee for call in survivors.calls(policy, code)}
        violations = guard.check(code)
        if not violations and (not blamed or number >= max(weighings, 1)):
            return True
        callees = {call.callee for _, call in overruled}
        for violation in violations:
            likeliest = callees & violation.likeliest if number < _NARROW_VETOES else None
            blamed.update(likeliest or violation.suspects)
        # A veto misses a call whose features have changed. The next attempt knows those too.
        keys = {call.callee_rule for _, call in overruled if call.callee in blamed}
        if gentler and any(callees.isdisjoint(violation.suspects) for violation in violations):
            attempt = gentler.pop(0)
        elif not keys:
            break
        vetoes |= dict.fromkeys(keys, veto)
    return False
