"""Takes a plan or a policy out of a command, so that a corpus starts from the heuristic."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from compiler_opt.base import files
from compiler_opt.compiling import marks
from compiler_opt.llvm import cc1, llvm_options

_RULES = re.compile(r"--?(forceattrs-csv-path=.*|inline-cost-full)", re.S)
_ALL = re.compile(
    "|".join([_RULES.pattern, f"{llvm_options.MARK}.*", *map(re.escape, llvm_options.REASONS)]),
    re.S,
)
_MARK = re.compile(r"\+[0-9a-f]{7}")
_IS_OURS = re.compile(rb"# Inlining rules for |,function-inline-(cost|threshold)=")


def remove(arguments: Sequence[str], directory: str) -> list[str]:
    """Bear records the flags that the launcher adds, and so does embedded bitcode."""
    arguments = cc1.without(arguments, llvm=cc1.POLICY_OPTIONS)
    if _MARK.fullmatch(cc1.value_of(arguments, marks.OPTION) or ""):
        arguments = cc1.without(arguments, frozenset([marks.OPTION]))
    if any(argument.startswith(llvm_options.MARK) for argument in arguments):
        return cc1.without(arguments, llvm=_ALL)
    path = cc1.value_of(arguments, "-forceattrs-csv-path")
    if path is None:
        return list(arguments)
    path = os.path.join(directory, path)
    # A project may use the same option for attributes of its own.
    if os.path.isfile(path) and not _IS_OURS.search(files.read_bytes(path)):
        return list(arguments)
    return cc1.without(arguments, llvm=_RULES)
