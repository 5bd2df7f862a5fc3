"""Reads the entries of a compile_commands.json. What a command means is for its compiler to say."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds.extract import shell
from compiler_opt.builds.extract.inventory import Skipped

FILE_NAME = "compile_commands.json"
MAX_DATABASE_BYTES = 2 << 30


class Entry(NamedTuple):
    """One command, with no shell syntax left in it. The paths are absolute."""

    directory: str
    words: tuple[str, ...]
    source: str
    output: str | None


def read(path: str) -> list[Entry | Skipped]:
    """Each distinct entry, or the reason why it cannot be used. A repeated one counts as late."""
    if os.path.getsize(path) > MAX_DATABASE_BYTES:
        raise errors.CorpusError(
            f"{path} is larger than the limit of {MAX_DATABASE_BYTES >> 30} GB. Split it."
        )
    records = files.read_json(path, errors.CorpusError)
    if not isinstance(records, list):
        raise errors.CorpusError(f"{path} is not a compilation database: it must hold a list.")
    entries: list[Entry | Skipped] = []
    for number, record in enumerate(records, 1):
        label = f"entry {number} of {path}"
        if isinstance(record, dict) and isinstance(record.get("file"), str):
            label = record["file"]
        try:
            entries.append(_entry(record, os.path.dirname(os.path.abspath(path))))
        except errors.CorpusError as error:
            entries.append(Skipped(label, str(error)))
    return list(dict.fromkeys(reversed(entries)))[::-1]


def _entry(record: Any, base: str) -> Entry:
    if not isinstance(record, dict) or not all(
        isinstance(record.get(key), str) for key in ("directory", "file")
    ):
        raise errors.CorpusError('it needs the strings "directory" and "file"')
    words = record.get("arguments") or record.get("command")
    if isinstance(words, str):
        words = shell.split(words)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise errors.CorpusError('it needs "arguments", a list of strings, or "command", a string')
    output = record["output"] if isinstance(record.get("output"), str) else ""
    texts = map(files.native, (record["directory"], record["file"], output, *words))
    stated, file, output, *words = texts
    stated = os.path.normpath(os.path.join(base, stated))
    directory, words = shell.compile_in(words, stated, file)
    if not os.path.isdir(directory):
        raise errors.CorpusError(f"its directory {directory} is gone; configure the build again")
    # After a `cd`, some tools give the file from the entry's directory, and some from the new one.
    places = [files.absolute(place, file) for place in (directory, stated)]
    source = next(filter(os.path.isfile, places), places[0])
    return Entry(
        directory, tuple(words), source, files.absolute(directory, output) if output else None
    )
