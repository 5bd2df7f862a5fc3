"""Spares a trial build the compiles that an earlier trial ran with the same flags.

It lasts for one run, and takes headers to be unchanged in that time. So the plan that wins is
built and guarded without it.
"""

from __future__ import annotations

import hashlib
import os

from compiler_opt.base import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

VARIABLE = "_COMPILER_OPT_OBJECTS"
_LOG = "log"
# These write more than the object and its list of headers, or read what may have been rebuilt.
_NOT_CACHED = (
    *("@", "-MJ", "-Wp,", "-gsplit-dwarf", "--coverage", "-ftest-coverage", "-fstack-usage"),
    *("-save-temps", "-include-pch", "-fmodule", "-emit-pch", "-ftime-trace"),
    "-fsave-optimization",
)
_LISTS_HEADERS = ("-Wp,-MD,", "-Wp,-MMD,")  # As Kbuild asks.


def take_log(directory: str) -> tuple[bool, int]:
    """Since the last call: whether the launcher ran at all, and how many compiles it spared."""
    os.makedirs(directory, exist_ok=True)
    if not os.path.exists(path := os.path.join(directory, _LOG)):
        return False, 0
    count = os.path.getsize(path)
    os.unlink(path)
    return True, count


def _log(directory: str, mark: bytes) -> None:
    with open(os.path.join(directory, _LOG), "ab") as log:
        log.write(mark)


def _outputs(words: Sequence[str]) -> list[str]:
    """None of a command that must run."""
    named = dict(pairs := list(zip(words, words[1:], strict=False)))
    if "-c" not in words or not named.get("-o", "").endswith((".o", ".obj")):
        return []
    lists = [word for word in words if word.startswith(_LISTS_HEADERS) and word.count(",") == 2]
    if any(word.startswith(_NOT_CACHED) and word not in lists for word in words):
        return []
    # The driver takes a precompiled header that lies beside an included one.
    included = (a.removeprefix("-include") or b for a, b in pairs if a.startswith("-include"))
    if any(os.path.exists(path + end) for path in included for end in (".pch", ".gch")):
        return []
    outputs = [named["-o"], *(word.rpartition(",")[2] for word in lists)]
    if "-MF" in named or "-MD" in words or "-MMD" in words:
        outputs.append(named.get("-MF") or os.path.splitext(named["-o"])[0] + ".d")
    return outputs


def run(words: Sequence[str], directory: str) -> int | None:
    """The status of a compile, which may not have had to run. None for any other command."""
    _log(directory, b"")
    if not (outputs := _outputs(words)):
        return None
    named = [word.rpartition("-forceattrs-csv-path=")[2] for word in words[1:]]
    inputs = [path for path in named if path not in outputs and os.path.isfile(path)]
    key = hashlib.sha256(ascii([os.getcwd(), words, files.digest(*inputs)]).encode()).hexdigest()
    copies = {path: os.path.join(directory, f"{key}.{n}") for n, path in enumerate(outputs)}
    if all(map(os.path.exists, copies.values())):
        for path, copy in copies.items():
            files.write_atomically(path, files.read_bytes(copy))
        _log(directory, b".")
        return 0
    if status := os.spawnvp(os.P_WAIT, words[0], list(words)):
        return status if status > 0 else 128 - status
    for path, copy in copies.items():
        if os.path.isfile(path):
            files.write_atomically(copy, files.read_bytes(path))
    return 0
