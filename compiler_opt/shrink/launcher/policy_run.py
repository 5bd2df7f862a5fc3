"""What a compile and a link under a policy share: signals, and retries until the guards hold."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, episodes, overruling, rules, survivors
from compiler_opt.compiling.setting import Setting
from compiler_opt.llvm import process, session
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.policies import interface, network
from compiler_opt.shrink.launcher import compile_command
from compiler_opt.shrink.screen import kept_names, program_screen, screen

NO_LIMITS = process.Limits(None, None)
_MAX_ATTEMPTS = 8
_SIZE_CHECKS = 3  # Each takes a link, and a fourth finds little.
_NARROW_VETOES = 2  # After so many, every suspect is vetoed, and not only the likeliest.


class Attempt(NamedTuple):
    """What a compile or a link over the channel left."""

    episode: session.Episode
    pieces: dict[str, Piece]
    records: bytes
    versions: dict[str, str] = {}  # Of a link's imports.


class _Signalled(BaseException):
    pass


def _raise_signalled(number: int, frame: object) -> NoReturn:
    raise _Signalled(number)


def in_foreground(words: Sequence[str]) -> int:
    """Runs a tool with all that we inherited. A signal for us reaches it too."""
    with subprocess.Popen(words, close_fds=False) as tool:
        try:
            return tool.wait()
        except _Signalled as signalled:
            tool.send_signal(signalled.args[0])
            tool.wait()
            raise


class PolicyRun(abc.ABC):
    """A compile or a link that runs as usual, and then under a policy until the guards hold."""

    def __init__(
        self, command: compile_command.CompileCommand, policy: interface.Policy, keep: Sequence[str]
    ) -> None:
        self._command, self._policy = command, policy
        self._model = link_model.SizeModel("", None, {})
        self._keep = [*keep, *filter(None, [os.environ.get("COMPILER_OPT_KEEP")])]
        kept_names.check_patterns(self._keep, "COMPILER_OPT_KEEP")

    @abc.abstractmethod
    def _run(self) -> int:
        """Returns the exit status. `_directory` is its scratch."""

    @abc.abstractmethod
    def _attempt(self, advisor: session.Advisor, pipeline: str) -> Attempt:
        """Runs the tool once more, with its decisions taken from `advisor`."""

    def _sizes(self, *codes: compiled.CompiledModule) -> list[Callable[[str], float]]:
        """For each, the bytes that a function adds to the output."""
        return [self._model.weigh(code.pieces).share for code in codes]

    def run_and_exit(self) -> NoReturn:
        """Ends with the tool's status, or by the signal that came."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _raise_signalled)
        try:
            with tempfile.TemporaryDirectory(prefix="compiler-opt-") as self._directory:
                status = self._run()
        except _Signalled as signalled:
            self._command.remove_output()
            status = -signalled.args[0]
        if status < 0:
            with contextlib.suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        sys.exit(status)

    def _steer(
        self,
        plain: compiled.CompiledModule,
        *,
        is_c: bool,
        lto: str = "",
        pipelines: Sequence[str] = ("",),
    ) -> bool:
        """Returns whether the last attempt broke no guard."""
        is_guarded = os.environ.get("COMPILER_OPT_GUARDS") != "0"
        exported = frozenset() if lto else plain.strong_symbols()
        guard = program_screen.for_units({"": plain}, self._keep, is_guarded, exported=exported)[""]
        if self._policy.problem.is_per_function:
            return self._allocate(guard)
        return self._inline(guard, is_c, lto, *pipelines)

    def _allocate(self, guard: screen.Screen) -> bool:
        """No function can be handed back to the compiler, so one at fault gets the stand-in."""
        policy, at_fault = self._policy, set[str]()

        def advisor(function: str) -> session.Advisor:
            return policy.problem.default_advisor() if function in at_fault else policy.advisor()

        for _ in range(0 if guard.kept_names else _MAX_ATTEMPTS):
            done = self._attempt(episodes.ByEpisode(policy.problem, advisor), "")
            code = compiled.from_records(done.pieces, done.records, is_plain=False)
            if not (names := {violation.name for violation in guard.check(code)}):
                return True
            if names & at_fault or not names <= code.frames.keys():
                break
            at_fault |= names
        return False

    def _inline(
        self, guard: screen.Screen, is_c: bool, lto: str, pipeline: str, *fallback_pipelines: str
    ) -> bool:
        """Each attempt vetoes the calls at fault in the one before.

        Where no call is at fault, the pipeline is, and the next takes its place.
        """
        policy, size_checks, fallbacks = self._policy, 0, list(fallback_pipelines)
        # A plain link with full LTO never gets to these questions, so it has no answer to keep.
        veto = rules.NEVER if lto == "full" else overruling.HEURISTIC
        if lto == "full" and isinstance(policy, network.Network):
            if policy.max_survivor_cost is not None:
                policy, size_checks = survivors.bolder(policy), _SIZE_CHECKS
        vetoes: dict[Setting, int] = {}
        names: dict[int, str] = {}
        for number in range(_MAX_ATTEMPTS + len(fallbacks) if guard.plain.calls else 0):
            advisor = policy.advisor(is_c=is_c, is_link=bool(lto))
            overruler = overruling.Overruler(advisor, vetoes, names)
            done = self._attempt(overruler, pipeline)
            code, _, order = overruler.observed(done.episode, done.pieces, done.records)
            code.versions = done.versions
            unasked = compiled.from_records({}, done.records, is_plain=False).calls
            for caller, calls in unasked.items():
                code.calls.setdefault(caller, []).extend(calls)
            overruled = [
                (caller, call)
                for caller, call in order
                if call.inlined != (call.heuristic and veto == overruling.HEURISTIC)
            ]
            if size_checks:  # The first attempts also veto the calls that cost bytes.
                checked = overruled if number < size_checks else ()
                gains = survivors.gains(guard.plain, code, checked, *self._sizes(guard.plain, code))
                blamed = {callee for callee, gain in gains.items() if gain < 0}
            else:
                blamed = {call.callee for call in survivors.calls(policy, code)}
            violations = guard.check(code)
            if not violations and (not blamed or number >= max(size_checks, 1)):
                return True
            callees = {call.callee for _, call in overruled}
            for violation in violations:
                likeliest = callees & violation.likeliest if number < _NARROW_VETOES else None
                blamed.update(likeliest or violation.suspects)
            # A veto misses a call whose features have changed. The next attempt knows those too.
            keys = {call.callee_rule for _, call in overruled if call.callee in blamed}
            if fallbacks and any(callees.isdisjoint(each.suspects) for each in violations):
                pipeline = fallbacks.pop(0)
            elif not keys:
                break
            vetoes |= dict.fromkeys(keys, veto)
        return False
