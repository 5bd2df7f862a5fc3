"""Asks the driver for the one job in which an entry compiles its source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds.extract import compilers, foreign
from compiler_opt.builds.extract.compile_database import Entry
from compiler_opt.llvm import cc1, command_line, driver, process, toolchain

ASSEMBLY = "it is assembly, in which nothing is inlined"
# Warnings cannot fail the compile, and one job goes all the way from the source to the object.
_ONE_QUIET_JOB = (
    "-w",
    "-Wno-error",
    "-Qunused-arguments",
    "-fintegrated-as",
    "-fembed-bitcode=off",
)
# These also split the job, and have no opposite.
_SPLITS_JOB = ("-save-temps", "--save-temps", "-no-integrated-cpp", "--no-integrated-cpp")
_NO_LTO = (
    "-fno-lto",
    "-fno-whole-program-vtables",
    "-fno-virtual-function-elimination",
    "-fno-sanitize=cfi",
)
_MISSING_INPUT = re.compile(r"no such file or directory: '(.*?)'(?:; did you mean.*)?")


class SourceJob(NamedTuple):
    """The compile of one source, as the compiler proper is told it."""

    clang: str
    directory: str
    options: tuple[str, ...]  # With nothing that writes a file.
    input: tuple[str, ...]  # -x LANGUAGE PATH
    source: str
    output: str | None  # None if the object is a temporary on the way to a link.
    lto: str | None = None
    replaced: str = ""  # The build's compiler, if `clang` stands in for it.
    dropped: tuple[str, ...] = ()  # The flags that only that compiler knows.
    bypassed: str = ""


def is_compiler_proper(entry: Entry) -> bool:
    """Bear also records the process that the driver starts."""
    return "-cc1" in entry.words[1:3]


def find(
    entry: Entry, recogniser: compilers.Recogniser, substitute: foreign.Substitute | None
) -> SourceJob:
    """The job that compiles an entry's source. Raises CorpusError or ToolError if it has none."""
    if not os.path.isfile(entry.source):
        raise errors.CorpusError("its source is missing; if it is generated, build first")
    if is_compiler_proper(entry):
        return _recorded_job(entry, substitute)
    launch = recogniser.launch(entry)
    clang, start, arguments, replaced = launch.clang, list(launch.start), list(launch.arguments), ""
    if substitute and not (clang and files.is_same_file(clang, substitute.clang)):
        arguments = command_line.expand_response_files(arguments, entry.directory)
        start, arguments = substitute.command(launch, arguments, entry.directory, entry.source)
        clang, replaced = substitute.clang, launch.name
    if clang is None:
        installed = toolchain.which_from(launch.name, entry.directory)
        raise errors.CorpusError(
            f"its compiler, {launch.name}, is not {'clang' if installed else 'installed'}. Build "
            "with clang, or choose one to extract with: --gin_bindings=\"clang_path='clang-22'\""
        )
    question = _Question(start, arguments, entry, may_drop=bool(replaced))
    jobs, lto = question.jobs(), None
    if any(cc1.value_of(job.arguments, "-save-temps") or "-E" in job.arguments for job in jobs):
        question.drop([word for word in question.expanded() if word.startswith(_SPLITS_JOB)])
        jobs = question.jobs()
    if modes := [mode for job in jobs if (mode := cc1.value_of(job.arguments, "-flto"))]:
        jobs, lto = question.jobs(*_NO_LTO), "thin" if modes[0] == "thin" else "full"
    job, directory = _job_of_source(jobs, entry)
    output = files.absolute(directory, job.output) if job.output not in (None, "-") else None
    if any(job.output in later.arguments for later in jobs[jobs.index(job) + 1 :]):
        output = None
    elif entry.output and _is_default(job, entry):
        # Only then, because CMake gives `output` from another directory than the entry's.
        output = entry.output
    return _checked(job, clang, directory, output)._replace(
        lto=lto, replaced=replaced, dropped=tuple(question.refused), bypassed=launch.bypassed
    )


def _is_default(job: driver.Job, entry: Entry) -> bool:
    """Whether the driver chose the object's name, for want of an -o."""
    name = default_object(job.input)
    return job.output == name and not any(word.endswith(name) for word in entry.words)


def default_object(source: str) -> str:
    return os.path.splitext(os.path.basename(source))[0] + ".o"


class _Question:
    """An entry's command, less the arguments that the driver has refused and that can be spared."""

    def __init__(
        self, start: list[str], arguments: list[str], entry: Entry, may_drop: bool
    ) -> None:
        self._start, self._arguments = start, arguments
        self._entry, self._may_drop = entry, may_drop
        self.refused: list[str] = []

    def expanded(self) -> list[str]:
        return command_line.expand_response_files(self._arguments, self._entry.directory)

    def drop(self, words: Sequence[str]) -> None:
        self._arguments = [word for word in self.expanded() if word not in words]

    def jobs(self, *options: str) -> list[driver.Job]:
        while True:
            arguments = driver.with_options(self._arguments, *_ONE_QUIET_JOB, *options)
            try:
                return driver.jobs(self._start, arguments, self._entry.directory)
            except process.ToolError as error:
                spared = [word for text in driver.complaints(error) for word in self._spare(text)]
                if not spared:
                    raise
                self.drop(spared)

    def _spare(self, complaint: str) -> list[str]:
        if missing := _MISSING_INPUT.fullmatch(complaint):
            name = missing[1]
            if name.startswith("@"):
                raise errors.CorpusError(f"its response file {name[1:]} is missing; build first")
            # Another input, such as an object to link with, is not ours to need.
            is_source = os.path.basename(name) == os.path.basename(self._entry.source)
            return [name] if not is_source and name in self.expanded() else []
        refused = foreign.refused_options(complaint, self._arguments) if self._may_drop else []
        self.refused += refused
        return refused


def _job_of_source(jobs: list[driver.Job], entry: Entry) -> tuple[driver.Job, str]:
    """The job that reads the entry's source, and the directory that its paths start from."""
    compiles, matching = [job for job in jobs if job.is_cc1], []
    for job in compiles:
        # The last flag gives away a wrapper that changes directory.
        flags = ("-working-directory", "", "-fcoverage-compilation-dir")
        places = (cc1.value_of(job.options, flag) if flag else "." for flag in flags)
        for directory in (files.absolute(entry.directory, place) for place in places if place):
            if files.is_same_file(os.path.join(directory, job.input), entry.source):
                matching.append((job, directory))
                break
    if not matching and len(compiles) == 1:
        return compiles[0], entry.directory
    if len(matching) > 1:
        raise errors.CorpusError(
            f"it compiles {len(matching)} times (several -arch, or offloading?)"
        )
    if matching:
        return matching[0]
    if any(job.arguments[:1] == ("-cc1as",) for job in jobs):
        raise errors.CorpusError(ASSEMBLY)
    raise errors.CorpusError("its command does not compile this file")


def _recorded_job(entry: Entry, substitute: foreign.Substitute | None) -> SourceJob:
    clang = (
        substitute.clang if substitute else toolchain.which_from(entry.words[0], entry.directory)
    )
    if clang is None:
        raise errors.CorpusError(f"its compiler, {entry.words[0]}, is not installed")
    words = list(entry.words[entry.words.index("-cc1") + 1 :])
    words = command_line.expand_response_files(words, entry.directory)
    # Bear moves the source and the output to the end.
    paths = [
        index
        for index, word in enumerate(words)
        if words[index - 1] != "-main-file-name"
        and files.absolute(entry.directory, word) == entry.source
    ]
    language = cc1.value_of(words, "-x")
    if not paths or not language:
        raise errors.CorpusError("it is a -cc1 command that does not give the source's language")
    path = words.pop(paths[-1])
    options = cc1.without(words, frozenset(["-x"]), re.compile("-c"))
    job = driver.Job(clang, ("-cc1", *options, "-x", language, path))
    output = files.absolute(entry.directory, job.output) if job.output else None
    return _checked(job, clang, entry.directory, output)


def _checked(job: driver.Job, clang: str, directory: str, output: str | None) -> SourceJob:
    if job.language.startswith("assembler"):
        raise errors.CorpusError(ASSEMBLY)
    if "-emit-pch" in job.options:
        raise errors.CorpusError("it makes a precompiled header, which has no code")
    if "-emit-obj" not in job.options:
        raise errors.CorpusError("it stops before making an object (-E, -S or the like)")
    if cc1.value_of(job.options, "-fthinlto-index"):
        raise errors.CorpusError("it is a ThinLTO backend; extract from the link's files")
    if cc1.level(job.options) == "-O0":
        raise errors.CorpusError("it is built without optimisation, so nothing is inlined; add -Oz")
    options = tuple(cc1.without_outputs(job.options))
    source = files.absolute(directory, job.input)
    return SourceJob(clang, directory, options, job.arguments[-3:], source, output)
