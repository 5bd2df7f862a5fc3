"""Puts a chosen clang in the place of the build's compiler, usually a gcc."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.builds.extract import compilers
from compiler_opt.llvm import cc1, command_line, process, toolchain

# Without one of these the code would be for another machine, so they are never dropped.
TARGET_FLAGS = ("-march=", "-mcpu=", "-mmcu=", "-mabi=", "-mfpu=", "-mfloat-abi=")
_SHAPES_SEARCH_PATH = (*TARGET_FLAGS, "-specs=", "--specs=", "--sysroot=", "-nostdinc")


class Substitute:
    """Asks each of the build's compilers once for what it would assume."""

    def __init__(self, clang: str) -> None:
        self.clang = clang
        self._ask = functools.cache(_ask)

    def command(
        self, launch: compilers.Launch, arguments: Sequence[str], directory: str, source: str
    ) -> tuple[list[str], list[str]]:
        """The start and the arguments of a command that gives our clang the same job."""
        variables = [word for word in launch.start[:-1] if command_line.is_assignment(word)]
        start = [*(["env", *variables] if variables else []), *toolchain.driver(self.clang)]
        is_cxx = "++" in os.path.basename(launch.name)
        if is_cxx:
            start.append("--driver-mode=g++")
        if any(word.startswith(("--target=", "-target")) for word in arguments):
            return start, list(arguments)
        headers = []
        if not launch.clang:
            language = "c" if source.endswith(".c") and not is_cxx else "c++"
            language = cc1.value_of(arguments, "-x") or language
            headers = self._library_headers(launch.start, arguments, directory, language)
        return start, [f"--target={self._target(launch, directory)}", *headers, *arguments]

    def _target(self, launch: compilers.Launch, directory: str) -> str:
        if launch.target:
            return launch.target
        reported = self._ask((*launch.start, "-dumpmachine"), directory).strip()
        if re.fullmatch(r"[\w.-]+", reported):
            return reported
        named = compilers.COMPILER_NAME.fullmatch(os.path.basename(launch.name))
        if named and named["target"]:
            return named["target"]
        raise errors.CorpusError(
            f"its target is unknown, since {launch.name} is not installed or does not answer "
            "-dumpmachine. Put it on PATH, or add --target=TRIPLE to the command"
        )

    def _library_headers(
        self, start: tuple[str, ...], arguments: Sequence[str], directory: str, language: str
    ) -> list[str]:
        """Clang does not know where a cross gcc keeps its C and C++ libraries."""
        flags = [word for word in arguments if word.startswith(_SHAPES_SEARCH_PATH)]
        printed = self._ask((*start, *flags, "-E", "-v", "-x", language, os.devnull), directory)
        listed = printed.partition("<...> search starts here:")[2].partition("End of search")[0]
        # Those of gcc itself, such as its intrinsics, are written for gcc alone.
        own = self._ask((*start, "-print-file-name=include"), directory).strip()
        own_paths = (os.path.realpath(own), os.path.realpath(own + "-fixed"))
        paths = [line.strip() for line in listed.splitlines() if line.strip()]
        return [f"-idirafter{path}" for path in paths if os.path.realpath(path) not in own_paths]


def _ask(command: tuple[str, ...], directory: str) -> str:
    try:
        done = process.run(["env", "LC_ALL=C", *command], cwd=directory)
    except process.ToolError:
        return ""
    return os.fsdecode(bytes(done.stdout + done.stderr))


def refused_options(complaint: str, arguments: Sequence[str]) -> list[str]:
    """The options that one of the driver's errors is about."""
    quoted = re.findall(r"'([^']*)'", complaint.partition("; did you mean")[0])
    if not quoted:
        return []
    # Either the whole option is quoted first, or its value and then its name.
    exact = [word for word in arguments if word == quoted[0] and word.startswith("-")]
    if not exact and len(quoted) > 1 and quoted[1].startswith("-"):
        exact = [word for word in arguments if word.startswith(quoted[1]) and quoted[0] in word]
    if not exact and quoted[0].startswith("-") and quoted[0].endswith("="):
        exact = [word for word in arguments if word.startswith(quoted[0])]
    return [word for word in exact if not word.startswith(TARGET_FLAGS)]
