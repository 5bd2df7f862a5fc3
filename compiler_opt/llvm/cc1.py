"""The arguments of clang's compiler proper, which the driver gives one spelling each."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Options that write a file besides the object. Those in the set take the next argument.
_WRITES_WITH_VALUE = frozenset(
    """-dependency-file -dependency-dot -MT -MQ -split-dwarf-file -split-dwarf-output
    -opt-record-file -opt-record-passes -opt-record-format -serialize-diagnostic-file
    -header-include-file -stack-usage-file -diagnostic-log-file -index-store-path
    -module-dependency-dir -as-secure-log-file""".split()
)
_WRITES = re.compile(
    r"-(MP|MG|MV|sys-header-deps|module-file-deps|fdepfile-entry=.*|fthin-link-bitcode=.*"
    r"|ftime-trace.*|fmodule-output(=.*)?|stats-file.*|save-temps.*|header-include-f\w+=.*"
    r"|dump-minimization-hints=.*|fverify-debuginfo-preserve-export=.*|emit-symbol-graph"
    r"|-symbol-graph-dir=.*|fembed-bitcode(=.*)?)",
    re.S,
)
# LLVM's own reports and dumps, after -mllvm.
LLVM_WRITES = re.compile(
    r"--?(info-output-file|ir-dump-directory|as-secure-log-file|crash-diagnostics-dir"
    r"|[\w-]*(stats-file|remarks-output|write-summary|print-ir-path|on-crash-path|dot-file)[\w-]*"
    r"|dot-[\w-]+|print-changed|polly-(dump|dot|export)[\w-]*|amdgpu-module-splitting-print[\w-]+)"
    r"(=.*)?",
    re.S,
)
# After -mllvm, these hand decisions to a model, or wait for them on a channel.
POLICY_OPTIONS = re.compile(
    r"--?(enable-ml-inliner|inliner-interactive|training-log|ml-inliner-model-under-training"
    r"|regalloc-(enable-(priority-)?advisor=(release|development)|(evict|priority)-interactive"
    r"|(priority-)?(training-log|model))).*",
    re.S,
)
_LEVEL = re.compile(r"-O(\d+|[sgz]|fast)")


def value_of(arguments: Sequence[str], flag: str) -> str | None:
    """The last value that a flag is given, after `=` or as the next argument."""
    for index in reversed(range(len(arguments))):
        if arguments[index] == flag and index + 1 < len(arguments):
            return arguments[index + 1]
        if arguments[index].startswith(flag + "="):
            return arguments[index][len(flag) + 1 :]
    return None


def level(arguments: Sequence[str]) -> str:
    """The optimisation level, as its flag."""
    return ["-O0", *filter(_LEVEL.fullmatch, arguments)][-1]


def without(
    arguments: Sequence[str],
    with_value: frozenset[str] = frozenset(),
    alone: re.Pattern[str] | None = None,
    llvm: re.Pattern[str] | None = None,
) -> list[str]:
    """Drops flags with their next argument, flags that stand alone, and -mllvm options."""
    kept, rest = [], iter(arguments)
    for argument in rest:
        if argument == "-mllvm":
            option = next(rest, "")
            if not (llvm and llvm.fullmatch(option)):
                kept += [argument, option]
        elif argument in with_value:
            next(rest, None)
        elif not (alone and alone.fullmatch(argument)):
            kept.append(argument)
    return kept


def without_outputs(arguments: Sequence[str]) -> list[str]:
    """Drops `-o`, and what would make the front end write anything else."""
    return without(arguments, _WRITES_WITH_VALUE | {"-o"}, _WRITES, LLVM_WRITES)


def without_coverage_notes(arguments: Sequence[str]) -> list[str]:
    """The front end must see this flag to describe coverage, and a pass then writes the file."""
    pattern = re.compile(r"-(coverage-notes-file=.*|ftest-coverage)", re.S)
    return without(arguments, frozenset(["-coverage-notes-file"]), pattern)
