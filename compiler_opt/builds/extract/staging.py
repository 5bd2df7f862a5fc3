"""Writes one module away from the build, and proves that it compiles there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds.extract import named_files, plan_flags
from compiler_opt.builds.extract.inventory import Candidate, Command, Skipped
from compiler_opt.data import carried, corpus
from compiler_opt.llvm import cc1, driver, input_files, objects, process


class StagedModule(NamedTuple):
    """A module whose files are at `stem`, and what compiling it showed."""

    candidate: Candidate
    stem: str
    level: str
    matched_edits: frozenset[str]
    carried_directory: str | None
    # Of the module, of the build's object, and if those differ of the source compiled plainly.
    size: int | None
    built_size: int | None
    size_from_source: int | None


class Stage:
    """A scratch directory in which modules are made, from any number of threads."""

    def __init__(self, directory: str, edits: corpus.FlagEdits, has_thinlto: bool) -> None:
        self._directory, self._edits, self._has_thinlto = directory, edits, has_thinlto
        self._store = named_files.Store(directory)
        os.mkdir(os.path.join(directory, "empty"))

    def write(self, number: int, candidate: Candidate) -> StagedModule | Skipped:
        stem = os.path.join(self._directory, str(number))
        try:
            return self._write(candidate, stem)
        except (process.ToolError, errors.Error, OSError) as error:
            if isinstance(error, OSError) and str(error.filename).startswith(self._directory):
                raise  # Our own disk is at fault, and not this module.
            return Skipped.for_error(candidate.source or candidate.name, error)
        finally:
            for scratch in filter(os.path.exists, (stem + ".o", stem + ".ll")):
                os.unlink(scratch)

    def _write(self, candidate: Candidate, stem: str) -> StagedModule:
        command = candidate.write(stem)
        plain = plan_flags.remove(command.arguments, command.directory)
        plain = corpus.backend_arguments(plain, has_files=True)
        edited = self._edits.apply(plain)
        arguments, place = self._make_portable(command._replace(arguments=edited), stem)
        if place:
            arguments.append(carried.FLAG + place)
        if self._has_thinlto:
            # Both we and MLGO replace the value, but MLGO needs the flag to be there.
            arguments.append(f"-fthinlto-index={candidate.name}.thinlto.bc")
        files.write_atomically(stem + ".cmd", corpus.encode_command(["-cc1", *arguments]))
        size = built_size = size_from_source = None
        if edited == plain:  # Else a difference is what was asked for.
            with contextlib.suppress(errors.ObjectError, FileNotFoundError):  # COFF, or no clang.
                size, built_size = objects.text_size(stem + ".o"), candidate.built_size()
        if built_size not in (None, size) and candidate.size_from_source:
            size_from_source = candidate.size_from_source(stem)
        matched = self._edits.matched(command.arguments)
        directory = place and place.partition("/")[0]
        sizes = size, built_size, size_from_source
        return StagedModule(candidate, stem, cc1.level(arguments), matched, directory, *sizes)

    def _make_portable(self, command: Command, stem: str) -> tuple[list[str], str | None]:
        """Compiles the module with only the files that it carries. Says how, and where."""
        arguments, paths = named_files.in_flags(command.arguments, command.directory)
        if command.clang is None:
            return arguments, self._store.add(paths) if paths else None
        triple = cc1.value_of(arguments, "-triple")
        convert = [command.clang, "-cc1", *(["-triple", triple] if triple else []), "-w"]
        convert += ["-disable-llvm-passes", "-emit-llvm-uselists", "-x", "ir"]
        bitcode, text = stem + ".bc", stem + ".ll"
        process.run([*convert, bitcode, "-emit-llvm", "-o", text])
        assembly, is_text = None, False
        if named_files.includes_files(text):
            assembly = named_files.Assembly(arguments, command.directory)
            arguments = assembly.arguments
            is_text = named_files.make_relative(text) or not input_files.is_bitcode(bitcode)
        while True:
            place = self._store.add(paths) if paths else None
            directory = os.path.join(self._directory, place or "empty")
            try:
                if is_text:
                    process.run([*convert, text, "-emit-llvm-bc", "-o", bitcode], cwd=directory)
                self._compile(command.clang, arguments, stem, directory)
                return arguments, place
            except process.ToolError as error:
                missed = assembly.missed(error) if assembly else {}
                if missed.keys() <= paths.keys():
                    raise errors.CorpusError(
                        f"its bitcode does not compile away from the build: {driver.explain(error)}"
                    ) from None
                paths.update(missed)

    def _compile(self, clang: str, arguments: Sequence[str], stem: str, directory: str) -> None:
        paths = corpus.Module(os.path.basename(stem), self._directory, self._has_thinlto).file_paths
        inputs = corpus.input_arguments(paths)
        process.run([clang, "-cc1", *arguments, *inputs, "-o", stem + ".o"], cwd=directory)
