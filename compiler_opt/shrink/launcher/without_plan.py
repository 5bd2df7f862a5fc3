"""Takes out of a command what plan.cmake put in, so that `check` can build what was shipped."""

from __future__ import annotations

import re

from compiler_opt.compiling import marks
from compiler_opt.llvm import llvm_options
from compiler_opt.shrink.plan import build_flags

_FLAGS = {word for flag in build_flags.CATALOGUE.values() for word in flag.words.split()}
_REPAIR = re.compile(
    r"--?mllvm=-force-(remove-)?attribute=.*"
    r"|-fsemantic-interposition|-[f-]fat-lto-objects|-Xlinker|--undefined=.*|.*/(keep|marks)/.*\.ld"
)
_MARK = re.compile(rf"-Xclang=({marks.OPTION}|\+[0-9a-f]{{7}})")
_OF_LLVM = [f"{llvm_options.MARK}.*", "-forceattrs-csv-path=.*", "-inline-cost-full"]
_RULES = re.compile(
    rf"--?mllvm=({'|'.join([*_OF_LLVM, *map(re.escape, llvm_options.REASONS)])})"
    r"|--lto-newpm-passes=forceattrs,.*|.*/marks/rules-\w+\.ld",
    re.S,
)


def strip(words: list[str]) -> list[str]:
    """Build flags are known by the brackets that they stand in."""
    words = [word for word in words if not _MARK.fullmatch(word)]
    if any(llvm_options.MARK in word or "passes=forceattrs," in word for word in words):
        gone = {at for at, word in enumerate(words) if _RULES.fullmatch(word)}
        gone |= {at - 1 for at in gone if words[at - 1] == "-Xlinker"}
        words = [word for at, word in enumerate(words) if at not in gone]
    start, end = build_flags.QUIETLY
    kept: list[str] = []
    for word in words:
        kept.append(word)
        if word == end and start in kept:
            at = len(kept) - 1 - kept[::-1].index(start)
            if all(each in _FLAGS or _REPAIR.fullmatch(each) for each in kept[at + 1 : -1]):
                del kept[at:]
    return kept
