"""Takes a binary of the user's out of its place for a while, and is sure to put it back."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator

# The pipe closes when we leave the block or die, so even `kill -9` gets the binary back.
_PUT_BACK = 'read line; mv -f "$0" "$1"'
_PADDING, _TYPE, _MACHINE = slice(9, 16), slice(16, 18), slice(18, 20)  # In an ELF header.


@contextlib.contextmanager
def set_aside(binary: str) -> Iterator[str]:
    """Yields where the binary is meanwhile. Whatever the block leaves in its place is dropped."""
    directory, name = os.path.split(path := os.path.realpath(binary))
    aside = os.path.join(directory, f".{name}.compiler-opt")
    command = ["/bin/sh", "-c", _PUT_BACK, aside, path]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ):
        os.rename(path, aside)
        yield aside


@contextlib.contextmanager
def unrunnable(binary: str) -> Iterator[None]:
    """Meanwhile the ELF file is marked as being for no processor, or a library as of no type.

    A loader passes over a library for another processor, and may then find the system's copy.
    Were it simply missing, `make test` would link it again, and a test that only looks at its size
    would fail as if it ran it.
    """
    path = os.path.realpath(binary)
    with set_aside(path) as original:
        with open(shutil.copyfile(original, path), "r+b") as file:
            header = bytearray(file.read(_MACHINE.stop))
            # A shell takes what the kernel will not run for a script, so end that at once.
            header[_PADDING] = b"\nexit;\n"
            header[_TYPE if ".so" in os.path.basename(path) else _MACHINE] = bytes(2)
            file.seek(0)
            file.write(header)
        shutil.copystat(original, path)
        yield
