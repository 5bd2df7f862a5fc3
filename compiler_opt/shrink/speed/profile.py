"""Counts how often each function's parts run, by a build with clang's own instrumentation."""

from __future__ import annotations

import collections
import dataclasses
import glob
import os
import re
import tempfile

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.builds import build_run, user_build
from compiler_opt.llvm import process, toolchain
from compiler_opt.shrink.speed.benchmark import Benchmark, BenchmarkError

_INSTRUMENTED = "^-fprofile-instr-generate ^-w ^-Qunused-arguments"
# The front end counts, so the level changes only the time that the build takes. Some code
# compiles or runs only when it is optimised.
_LEVELS = ("O0", "")
_SLOWER = 5
_RECORD = re.compile(r"^(.+)\n# Func Hash:\n.*\n.*\n.*\n# Counter Values:\n((?:\d+\n)+)", re.M)


class NoProfileError(errors.Error):
    """The program cannot be instrumented here."""


def counts(
    user: user_build.UserBuild, benchmark: Benchmark, clang_path: str, scratch: str
) -> dict[str, float]:
    """By symbol, the mean count of the regions of each function that ran."""
    if not (reader := toolchain.companion(clang_path, "llvm-profdata")):
        raise NoProfileError("llvm-profdata is not installed beside clang. Debian has it in llvm-N")
    patient = dataclasses.replace(benchmark, seconds=_SLOWER * benchmark.seconds)
    for level in _LEVELS:
        progress.say("Building with instrumentation, to find the hot functions")
        with tempfile.TemporaryDirectory(dir=scratch) as directory:
            # The build may run programs of its own, which would write into its tree.
            aside = {"LLVM_PROFILE_FILE": f"{directory}/build-%m"}
            try:
                build_run.run(
                    user.command,
                    user.binaries,
                    directory,
                    aside,
                    seconds=user.seconds,
                    records_links=False,
                    edits=f"{_INSTRUMENTED} {level}",
                )
                patient.run({"LLVM_PROFILE_FILE": f"{directory}/run-%m"})
            except (build_run.BuildError, BenchmarkError) as error:
                failure = str(error)
                continue
            return _read(reader, glob.glob(f"{glob.escape(directory)}/run-*"))
    if "clang_rt.profile" in failure:
        raise NoProfileError("clang has no profile runtime. Debian has it in libclang-rt-N-dev")
    raise NoProfileError(f"with -fprofile-instr-generate, {failure.partition('. ')[0]}")


def _read(reader: str, paths: list[str]) -> dict[str, float]:
    means: dict[str, float] = collections.defaultdict(float)
    if paths := list(filter(os.path.getsize, paths)):
        text = process.run([reader, "merge", "--text", "--sparse", "-o", "-", *paths]).stdout
        for name, lines in _RECORD.findall(text.decode(errors="replace")):
            numbers = list(map(int, lines.split()))
            # A static function's name follows its file's.
            means[re.split("[:;]", name)[-1]] += sum(numbers) / len(numbers)
    return {name: mean for name, mean in means.items() if mean}
