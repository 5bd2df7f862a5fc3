"""Runs a build's recorded link again with more flags, which spares a whole build."""

from __future__ import annotations

import os
from collections.abc import Sequence

from compiler_opt.builds import link_recorder
from compiler_opt.llvm import process


def run(link: link_recorder.Link, flags: Sequence[str], directory: str, seconds: float) -> str:
    """Returns the binary, which is in an empty `directory`. Raises process.ToolError.

    A later build may have replaced the inputs, so the record's copies stand in for them.
    """
    copies = {path: copy for path, copy in link.inputs.items() if copy != path}
    for path, copy in copies.items():
        name = os.path.join(directory, os.path.basename(path))
        if os.path.basename(path).startswith("lib") and not os.path.lexists(name):
            os.symlink(copy, name)
    linker, *words = link_recorder.quiet(link.command)
    start = [linker, *words[: {"-flavor": 2, "ld.lld": 1}.get(words[0], 0)]]
    for at, word in enumerate(words):
        # A linker script may pick a file by its name.
        if copy := copies.get(path := os.path.realpath(os.path.join(link.directory, word))):
            words[at] = os.path.join(directory, "inputs") + path
            if not os.path.lexists(words[at]):
                os.makedirs(os.path.dirname(words[at]), exist_ok=True)
                os.symlink(copy, words[at])
    outputs = [f"-Map={directory}/map", "-o", os.path.join(directory, "binary")]
    command = [*start, f"-L{directory}", *words[len(start) - 1 :], *flags, *outputs]
    process.run(command, process.Limits(seconds, None), link.directory)
    return outputs[-1]
