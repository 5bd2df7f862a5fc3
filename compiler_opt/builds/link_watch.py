"""Catches each lld that a build starts, however it is started and however many run at once.

LLD_REPRODUCE makes lld open a file before it reads its inputs. Every link would write the same
one, so it serves only as a doorbell: when it is opened, we put a new one in its place, find the
running linkers, and have each link packed into a tar of its own. On Linux a lease on the file
holds lld at the door meanwhile, so that no link is missed and its temporaries still exist.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import signal
import tarfile
import threading
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import command_line, lld, toolchain

_POLL_SECONDS = 0.002
_OTHERS_KEPT = 16  # Links of other names, any of which the build may go on to copy or strip.
_OTHER_FORMAT = re.compile(r"ld64|lld-link|wasm-ld")


class SeenLink(NamedTuple):
    """A link as the build ran it, and the tar that lld packed it into."""

    linker: str
    arguments: list[str]  # With response files expanded.
    directory: str
    output: str
    options: list[lld.Option]  # With paths as they are in the tar.
    tar_path: str


class LinkWatch:
    """For its `with` block, gathers the links of commands that are run with `environment`."""

    def __init__(self, scratch: str, binaries: Sequence[str]) -> None:
        self.links: list[SeenLink] = []
        self._scratch, self._bell = scratch, os.path.join(scratch, "link.tar")
        self.environment = {"LLD_REPRODUCE": self._bell}
        paths = [*binaries, *map(os.path.realpath, binaries)]
        self._names = set(map(os.path.basename, paths))
        self._known: set[psutil.Process] = set()
        self._numbers = itertools.count()
        self._ended = threading.Event()
        self._failure: Exception | None = None

    def __enter__(self) -> LinkWatch:
        self._thread = threading.Thread(target=self._watch, args=self._new_bell(), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._failure and kind is None:
            raise self._failure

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
                        self._pack_new_links()
                    finally:
                        os.close(rung)
        except Exception as error:  # Raised again in the thread that runs the build.
            self._failure = error
        finally:
            os.close(descriptor)

    def _pack_new_links(self) -> None:
        running = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child not in self._known and (seen := self._link_of(child)):
                    self._known.add(child)
                    running.append(seen)
        for linker, arguments, directory in running:
            tar_path = os.path.join(self._scratch, f"link{next(self._numbers)}.tar")
            # Without a lease, the link may be over and its files gone. Then it was not seen.
            with contextlib.suppress(errors.Error, FileNotFoundError, KeyError, tarfile.TarError):
                self._keep(pack(linker, arguments, directory, tar_path))

    def _link_of(self, child: psutil.Process) -> tuple[str, list[str], str] | None:
        executable, words = child.exe(), child.cmdline()
        name = os.path.basename(executable)
        if name == "zig" and words[1:2] == ["ld.lld"]:
            linker, arguments = executable, words[2:]
        elif "lld" not in name or not words or _OTHER_FORMAT.search(os.path.basename(words[0])):
            return None
        elif words[1:2] == ["-flavor"] and words[2:3] != ["gnu"]:
            return None
        else:
            # lld takes its object format from the name that it is started by.
            names = (os.path.join(os.path.dirname(executable), "ld.lld"), words[0])
            paths = filter(None, (toolchain.which_from(name, child.cwd()) for name in names))
            linker = next((p for p in paths if files.is_same_file(p, executable)), executable)
            arguments = words[3 if words[1:2] == ["-flavor"] else 1 :]
        if child.environ().get("LLD_REPRODUCE") != self._bell:
            return None
        return linker, arguments, child.cwd()

    def _keep(self, link: SeenLink) -> None:
        if any(option[0].lstrip("-") == "version" for option in link.options):
            os.unlink(link.tar_path)  # Whatever output it names, it writes none.
            return
        others = [seen for seen in self.links if os.path.basename(seen.output) not in self._names]
        # A link to a temporary name is not superseded by the next one to that name.
        stale = [seen for seen in self.links if seen.output == link.output and seen not in others]
        for seen in (*stale, *others[:-_OTHERS_KEPT]):
            self.links.remove(seen)
            os.unlink(seen.tar_path)
        self.links.append(link)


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


def pack(linker: str, arguments: list[str], directory: str, tar_path: str) -> SeenLink:
    """Has lld read a link's options and inputs into a tar."""
    expanded = command_line.expand_response_files(arguments, directory)
    lld.pack(linker, arguments, directory, tar_path)
    with tarfile.open(tar_path) as tar:
        first = tar.next()
        response = tar.extractfile(first) if first else None
        options = lld.packed_options(os.fsdecode(response.read()) if response else "")
    # The tar has only the output's base name.
    name = ["a.out", *(option[-1] for option in options if option[0] == "-o")][-1]
    given = (
        following if word in ("-o", "--output") else re.sub("^(--output=|-o)", "", word)
        for word, following in itertools.pairwise([*expanded, ""])
        if word.startswith(("-o", "--output"))
    )
    output = [name, *(path for path in given if os.path.basename(path) == name)][-1]
    return SeenLink(
        linker, expanded, directory, files.absolute(directory, output), options, tar_path
    )
