"""Finds the files that a module's flags and inline assembly name, and copies them."""

from __future__ import annotations

import hashlib
import itertools
import mmap
import os
import re
import shutil
import threading
from collections.abc import Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import carried
from compiler_opt.llvm import cc1, driver, process

# Their values go into the object as text, or are written by the program, and are never read.
_NAMES_WITH_VALUE = frozenset(
    "-main-file-name -D -U -dwarf-debug-flags -record-command-line -coverage-data-file".split()
)
_NAMES = re.compile(
    r"-(D|U|object-file-name=|coverage-data-file=|fprofile-instrument-path=|fmemory-profile="
    r"|f\w+-prefix-map=|funique-source-file-identifier=|pch-through-header=)"
)
_ASSEMBLER_SEARCHES = frozenset(("-I", "-iquote", "-isystem"))
_DIRECTIVE = rb"\.(?i:incbin|include)"
_DIRECTIVE_IN_IR = re.compile(rb'asm (?:\w+ )*"[^"\n]*' + _DIRECTIVE + rb'[^"\n]*"')
_ABSOLUTE_IN_IR = re.compile(rb"(" + _DIRECTIVE + rb"(?: |\\09)*\\22)/")
_ABSOLUTE_IN_ASSEMBLY = re.compile(_DIRECTIVE + rb'[ \t]*"/')
_NOT_FOUND = re.compile(r"Could not find (incbin|include) file '(.*)'")
_ROOT = "absolute-path/"  # Stands for `/` in assembly, which could otherwise not be moved.
_PLACEHOLDER = ".keep"  # A cluster's worker is sent files, and no empty directories.


def in_flags(arguments: Sequence[str], directory: str) -> tuple[list[str], dict[str, str]]:
    """The arguments as they must be in the corpus, and each file's path by its name there.

    Any value that is a file counts, so an option that we never heard of is covered. A bare word
    stays as it is, since in `-mframe-pointer=all` it may only happen to be a file's name.
    """
    edited: list[str] = []
    by_word: dict[str, str] = {}
    for previous, argument in itertools.pairwise(["", *arguments]):
        if previous not in _NAMES_WITH_VALUE and not _NAMES.match(argument):
            # A path is a whole word that is no flag, or follows an equals sign.
            for start in (match.end() for match in re.finditer(r"\A(?!-)|=", argument)):
                name = argument[start:]
                if os.path.isfile(path := os.path.join(directory, name)):
                    if "/" in name:
                        name = f"./{len(by_word)}-{os.path.basename(name)[-100:]}"
                    argument, by_word[name] = argument[:start] + name, path
                    break
        edited.append(argument)
    return edited, by_word


class Assembly:
    """The files that a module's inline assembly includes. The assembler says which they are."""

    def __init__(self, arguments: Sequence[str], directory: str) -> None:
        searched = [v for flag, v in itertools.pairwise(arguments) if flag in _ASSEMBLER_SEARCHES]
        searched += [flag[2:] for flag in arguments if flag.startswith("-I")]
        self._places = [os.path.join(directory, place) for place in ("", *searched)]
        # With no search path, the assembler asks for every file that the corpus lacks.
        self.arguments = cc1.without(arguments, _ASSEMBLER_SEARCHES, re.compile("-I.+", re.S))

    def missed(self, error: process.ToolError) -> dict[str, str]:
        """The path of each file that a failed compile did not find, by the name it used."""
        unseen = {}
        for match in filter(None, map(_NOT_FOUND.fullmatch, driver.complaints(error))):
            kind, name = match.groups()
            wanted = "/" + name.removeprefix(_ROOT) if name.startswith(_ROOT) else name
            paths = (os.path.join(place, wanted) for place in self._places)
            path = next(filter(os.path.isfile, paths), None)
            if path is None or os.path.isabs(name):
                raise errors.CorpusError(f"its assembly includes {wanted}, which is missing")
            if kind == "include" and _ABSOLUTE_IN_ASSEMBLY.search(files.read_bytes(path)):
                raise errors.CorpusError(
                    f"its assembly includes {wanted}, which names a file by an absolute path "
                    "that the corpus cannot carry; make that path relative"
                )
            unseen[name] = path
        return unseen


def missed_a_file(error: process.ToolError) -> bool:
    return any(map(_NOT_FOUND.fullmatch, driver.complaints(error)))


def includes_files(ir_path: str) -> bool:
    """Whether a module, as text, has assembly that includes files."""
    with open(ir_path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        return bool(_DIRECTIVE_IN_IR.search(text))


def make_relative(ir_path: str) -> bool:
    """Edits the absolute paths in a module's assembly. False if there are none."""
    text = files.read_bytes(ir_path)
    root = rb"\1" + _ROOT.encode()
    edited = _DIRECTIVE_IN_IR.sub(lambda directive: _ABSOLUTE_IN_IR.sub(root, directive[0]), text)
    files.write_atomically(ir_path, edited)
    return edited != text


class Store:
    """Makes the directories of carried files. A file is read once, however many modules need it."""

    def __init__(self, staging: str) -> None:
        self._staging = staging
        self._copies: dict[str, tuple[str, str]] = {}  # By real path, the copy and its digest.
        self._lock = threading.Lock()

    def add(self, paths: Mapping[str, str]) -> str:
        """Returns the place, within the staging directory, from which each name finds its file."""
        climbs = max(os.path.normpath(name).split("/").count("..") for name in paths)
        start = "_/" * climbs
        with self._lock:
            copies = {name: self._copy(path) for name, path in sorted(paths.items())}
            listing = ascii([(name, digest) for name, (_, digest) in copies.items()])
            root = carried.DIRECTORY_PREFIX + hashlib.sha256(listing.encode()).hexdigest()[:32]
            for name, (copy, _) in copies.items():
                _place(copy, os.path.join(self._staging, root, start), name)
        return os.path.normpath(os.path.join(root, start))

    def _copy(self, path: str) -> tuple[str, str]:
        path = os.path.realpath(path)
        if path not in self._copies:
            copy = os.path.join(self._staging, f"copy-{len(self._copies)}")
            shutil.copyfile(path, copy)
            self._copies[path] = copy, files.digest(copy)
        return self._copies[path]


def _place(copy: str, directory: str, name: str) -> None:
    for part in name.split("/"):
        if part == "..":
            files.write_atomically(os.path.join(directory, _PLACEHOLDER), b"")
        directory = os.path.normpath(os.path.join(directory, part))
    if not os.path.exists(path := directory):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            os.link(copy, path)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(copy, path)
