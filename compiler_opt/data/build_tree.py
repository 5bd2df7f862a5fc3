"""Finds the modules in a build: in its compilation database, objects or bitcode files."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from compiler_opt import errors, files
from compiler_opt.data import compile_database, corpus
from compiler_opt.data.compile_database import Job, Skipped
from compiler_opt.llvm import command_line, objects, process, toolchain
from compiler_opt.llvm.objects import archive

_BITCODE_MAGICS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_IMPORTED = ".3.import.bc"
_UNOPTIMISED = ("-emit-llvm", "-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists")


class Candidate(NamedTuple):
    name: str
    # Writes the bitcode (and index) for a path stem, and returns the -cc1 arguments.
    write: Callable[[str], list[str]]
    source: str | None = None


@dataclasses.dataclass
class Result:
    names: list[str] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class Build:
    """Finds the modules in a build."""

    def __init__(self, path: str, output_dir: str, clang_path: str | None) -> None:
        self._path, self._output_dir, self._clang_path = path, output_dir, clang_path
        self._root = path if os.path.isdir(path) else os.path.dirname(path)
        self._inspect = functools.cache(toolchain.inspect)
        self._lock = threading.Lock()
        self.result = Result()
        self.compilers: collections.Counter[str] = collections.Counter()
        self.has_thinlto = False
        self.lto: str | None = None
        if clang_path:
            self.compilers[self._inspect(clang_path).path] += 1

    def candidates(self) -> Iterator[Candidate]:
        database = os.path.join(self._path, compile_database.FILE_NAME)
        if os.path.isfile(self._path) and self._path.lower().endswith(".json"):
            return self._from_database(self._path)
        if os.path.isfile(database):
            return self._from_database(database)
        paths = list(self._walk())
        if imported := [path for path in paths if path.endswith(_IMPORTED)]:
            return self._from_thinlto_link(imported)
        return self._from_files(paths)

    def _walk(self) -> Iterator[str]:
        if os.path.isfile(self._path):
            yield self._path
        for directory, children, names in os.walk(self._path):
            children[:] = sorted(
                child for child in children if os.path.join(directory, child) != self._output_dir
            )
            paths = (os.path.join(directory, name) for name in sorted(names))
            yield from filter(os.path.isfile, paths)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._root)

    def _from_database(self, path: str) -> Iterator[Candidate]:
        foreign, jobs = set(), compile_database.read(path)
        directories = [job.directory for job in jobs if isinstance(job, Job)]
        if os.path.commonpath([self._root, *directories]) != self._root:
            self._root = os.path.commonpath(directories)  # The database was copied elsewhere.
        for job in jobs:
            if isinstance(job, Skipped):
                self.result.skipped.append(job)
                continue
            found = toolchain.which(job.compiler)
            own = self._inspect(found) if found else None
            compiler = self._inspect(self._clang_path) if self._clang_path else own
            if compiler is None or not compiler.release:
                state = "is not installed" if compiler is None else "is not clang"
                reason = (
                    f"its compiler, {self._clang_path or job.compiler}, {state}. Build with clang, "
                    "or choose one to extract with: --gin_bindings=\"clang_path='clang-22'\""
                )
                self.result.skipped.append(Skipped(job.source, reason))
                continue
            if own is None or not own.release:
                foreign.add(job.compiler)
            self.compilers[compiler.path] += 1
            self.lto = self.lto or job.lto
            write = functools.partial(_emit_bitcode, job, compiler.path)
            yield Candidate(self._name(job.output), write, job.source)
        if foreign:
            self.result.warnings.append(
                f"the build uses {', '.join(sorted(foreign))}, and its modules were extracted "
                f"with {self._clang_path}. Results apply only to a build with that clang."
            )
        if self.lto:
            self.result.warnings.append(
                "the build uses -flto, so its final inlining happens at the link. These modules "
                "are compiled one by one: good for training, but the launcher cannot apply a plan."
            )

    def _from_thinlto_link(self, paths: list[str]) -> Iterator[Candidate]:
        self.has_thinlto, self.lto = True, "thin"
        for path in paths:
            stem = path.removesuffix(_IMPORTED)
            if os.path.isfile(stem + ".thinlto.bc"):
                write = functools.partial(self._copy_bitcode, path, stem + ".thinlto.bc")
                yield Candidate(self._name(stem), write)
            else:
                reason = "it has no index; link with -Wl,--thinlto-emit-index-files"
                self.result.skipped.append(Skipped(path, reason))

    def _from_files(self, paths: list[str]) -> Iterator[Candidate]:
        bitcode = [p for p in paths if p.endswith(".bc") and not p.endswith(".thinlto.bc")]
        indexes = {path: path.removesuffix(".bc") + ".thinlto.bc" for path in bitcode}
        self.has_thinlto = bool(bitcode) and all(map(os.path.isfile, indexes.values()))
        for path in bitcode:
            index = indexes[path] if self.has_thinlto else None
            write = functools.partial(self._copy_bitcode, path, index)
            yield Candidate(self._name(path).removesuffix(".bc"), write)
        seen: set[int] = set()
        # Objects come first, so that their copies in archives are the ones left out.
        for suffixes in ((".o", ".obj", ".lo"), (".a",)):
            for path in () if self.has_thinlto else paths:
                if path.endswith(suffixes):
                    try:
                        yield from self._from_objects(path, seen)
                    except errors.ObjectError as error:
                        self.result.skipped.append(Skipped(path, str(error)))

    def _from_objects(self, path: str, seen: set[int]) -> Iterator[Candidate]:
        data, name = files.read_bytes(path), self._name(path)
        contents = [(name, data)]
        if data.startswith(archive.MAGICS):
            contents = [(f"{name}/{part}", body) for part, body in archive.members(data, path)]
        for position, (name, content) in enumerate(contents):
            if content.startswith(_BITCODE_MAGICS):
                reason = (
                    "it is an -flto object; extract from compile_commands.json, or link with "
                    "-Wl,--save-temps=import -Wl,--thinlto-emit-index-files"
                )
            elif not objects.is_object(content):
                reason = "it is not an ELF or Mach-O object"
            elif not (module := objects.embedded_module(content, name)) or not module[0]:
                reason = "it has no embedded bitcode; build with -Xclang -fembed-bitcode=all"
            elif hash(module) in seen and data.startswith(archive.MAGICS):
                continue
            else:
                seen.add(hash(module))
                yield Candidate(name, functools.partial(_copy_embedded, path, position))
                continue
            self.result.skipped.append(Skipped(name, reason))

    def _copy_bitcode(self, path: str, index: str | None, stem: str) -> list[str]:
        with open(path, "rb") as file:
            if not file.read(4).startswith(_BITCODE_MAGICS):
                raise errors.CorpusError("it is not LLVM bitcode")
        shutil.copyfile(path, stem + ".bc")
        if index:
            shutil.copyfile(index, stem + ".thinlto.bc")
        if os.path.isfile(command := path.removesuffix(".bc") + ".cmd"):
            return corpus.read_command(command)
        with self._lock:
            driver = toolchain.driver(toolchain.find_compiler(self._clang_path).path)
        return _cc1_arguments([*driver, "-Oz", "-c", *_target_of(path), "-x", "ir", path])


def _target_of(path: str) -> list[str]:
    """Flags for the target that a bitcode file was made for."""
    # Clang would replace the module's triple with its own. The file's string table has it as
    # text, just after the producer's version.
    data = files.read_bytes(path)
    architectures = rb"x86_64|i[3-6]86|aarch64|arm\w*|thumb\w*|riscv\d+|wasm\d+|powerpc\w*|mips\w*"
    environments = rb"gnu(?:eabi(?:hf)?|x32)?|musl(?:eabi(?:hf)?)?|eabi(?:hf)?|android\d*|elf"
    systems = rb"linux|none|unknown|wasi|freebsd|fuchsia|(?:macosx|ios|darwin)[\d.]*\d"
    triple = rb"(?:%s)-\w+-(?:%s)(?:-(?:%s))?" % (architectures, systems, environments)
    found = re.findall(rb"\d\.\d+\.\d+\w*?(" + triple + rb")", data[-(1 << 20) :])
    return [f"--target={found[-1].decode()}"] if found else []


def _copy_embedded(path: str, position: int, stem: str) -> list[str]:
    data = files.read_bytes(path)
    if data.startswith(archive.MAGICS):
        data = next(
            body for at, (_, body) in enumerate(archive.members(data, path)) if at == position
        )
    bitcode, command = objects.embedded_module(data, path) or (b"", b"")
    files.write_atomically(stem + ".bc", bitcode)
    return [os.fsdecode(argument) for argument in command.split(b"\0")]


def _emit_bitcode(job: Job, compiler: str, stem: str) -> list[str]:
    command = ["env", *job.settings] if job.settings else []
    command += toolchain.driver(compiler)
    if "++" in os.path.basename(job.compiler) and "++" not in os.path.basename(compiler):
        command.append("--driver-mode=g++")
    command += [*job.arguments, "-w", "-Wno-error", "-Qunused-arguments"]
    if job.lto:
        command += ["-fno-lto", "-fno-whole-program-vtables"]
    process.run([*command, *_UNOPTIMISED, "-o", stem + ".bc"], cwd=job.directory)
    return _cc1_arguments([*command, "-o", job.output], job.directory)


def _cc1_arguments(command: list[str], directory: str | None = None) -> list[str]:
    printed = os.fsdecode(bytes(process.run([*command, "-###"], cwd=directory).stderr))
    lines = [line for line in printed.splitlines() if '" "-cc1" ' in line]
    if len(lines) != 1:
        raise errors.CorpusError(f"it compiles {len(lines)} times (several -arch, or offloading?)")
    arguments = command_line.split_quoted(lines[0])[1:]
    # The input comes last, after its language.
    return arguments[: len(arguments) - arguments[::-1].index("-x") - 1]
