"""Notices each lld that the interposer cannot reach, as a static one, or any away from glibc.

LLD_REPRODUCE makes lld open a file before it reads its inputs. Every link would write the same
one, so it serves only as a doorbell: when it is opened, we put a new one in its place, find the
running linkers, and record each link by running it aside. On Linux a lease on the file holds lld
at the door meanwhile, so that no link is missed and its temporaries still exist.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Callable, Iterator

import psutil

from compiler_opt import errors
from compiler_opt.builds import link_record, link_recorder
from compiler_opt.llvm import process

_POLL_SECONDS = 0.002


class LinkWatch:
    """For its `with` block, records the links of commands that are run with `environment`."""

    def __init__(self, records: str, seconds: float | None) -> None:
        self._records, self._seconds = records, seconds
        self._bell = os.path.join(records, "bell")
        self.environment = {"LLD_REPRODUCE": self._bell}
        self._known: set[psutil.Process] = set()
        self._ended = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failures: list[Exception] = []

    def __enter__(self) -> LinkWatch:
        self._start(self._watch, *self._new_bell())
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._ended.set()
        if kind is None:  # Else the records are not wanted, and a link could take long.
            for thread in self._threads:
                thread.join()
            if self._failures:
                raise self._failures[0]

    def _start(self, task: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                with contextlib.suppress(process.ToolError):  # The build reports a failed link.
                    task(*arguments)
            except Exception as error:
                self._failures.append(error)

        self._threads.append(thread := threading.Thread(target=run, daemon=True))
        thread.start()
        return thread

    def _new_bell(self) -> tuple[int, bool]:
        descriptor = os.open(self._bell + ".new", os.O_RDONLY | os.O_CREAT, 0o600)
        is_leased = _lease(descriptor)
        os.replace(self._bell + ".new", self._bell)
        return descriptor, is_leased

    def _watch(self, descriptor: int, is_leased: bool) -> None:
        try:
            while not self._ended.wait(_POLL_SECONDS):
                if _was_opened(descriptor, is_leased):
                    rung, (descriptor, is_leased) = descriptor, self._new_bell()
                    try:
                        links = [
                            self._start(r.link_aside, self._seconds) for r in self._new_links()
                        ]
                        # Without a lease, other links would start and end unseen meanwhile.
                        for thread in links if is_leased else ():
                            thread.join()
                    finally:
                        os.close(rung)
        finally:
            os.close(descriptor)

    def _new_links(self) -> Iterator[link_recorder.Recorder]:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, errors.Error):
                if child not in self._known and (command := self._command_of(child)):
                    self._known.add(child)
                    yield link_recorder.Recorder(command, child.cwd(), self._records)

    def _command_of(self, child: psutil.Process) -> list[str] | None:
        """If the process is an lld for ELF, and belongs to this build."""
        executable, words = child.exe(), child.cmdline()
        if not (words and link_record.runs_lld([executable, *words[1:]])):
            return None
        if not link_recorder.links_elf(words) or child.environ().get("LLD_REPRODUCE") != self._bell:
            return None
        # Under its real name, lld must be told the format.
        flavor = [] if words[1:2] in (["-flavor"], ["ld.lld"]) else ["-flavor", "gnu"]
        return [executable, *flavor, *words[1:]]


def _lease(descriptor: int) -> bool:
    """Makes whoever opens the file to write wait until the descriptor is closed, if it can."""
    try:
        # The default signal, SIGIO, would kill us. This one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (AttributeError, OSError):
        return False
    return True


def _was_opened(descriptor: int, is_leased: bool) -> bool:
    if is_leased:
        return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
    return os.fstat(descriptor).st_size > 0
