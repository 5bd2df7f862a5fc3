"""The options of gcc's that a plan may hold, and how gcc spells the build flags.

Each option only changes a heuristic: none changes the ABI, or what a program means. Beside each is
the share of a file's code, in thousandths, that it is expected to save. The search starts with
that guess, and corrects it from what it sees.
"""

from __future__ import annotations

import re

from compiler_opt.shrink.plan import build_flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

SHARED_DATA = "-fno-data-sections"  # One address can then reach several of a file's variables.
# On x86 this makes unwind tables smaller. It always comes with the second.
FRAME_POINTER, NOT_IN_LEAVES = "-fno-omit-frame-pointer", "-momit-leaf-frame-pointer"
TAIL_CALLS = "tree-tailc"
OPTIONS: dict[str, float] = {
    SHARED_DATA: 10,
    FRAME_POINTER: 4,
    "-fno-thread-jumps": 5,
    "-fno-tree-fre": 4,
    "-fno-inline-functions-called-once": 3,
    "-fno-gcse": 3,
    "-fno-tree-coalesce-vars": 3,
    "-fno-expensive-optimizations": 3,
    "-fno-caller-saves": 3,
    "-fno-tree-dominator-opts": 3,
    "-fno-ipa-sra": 2.5,
    "-fno-move-loop-invariants": 2.5,
    "--param=uninlined-function-insns=8": 2.5,
    "-fno-tree-forwprop": 2,
    "-fno-shrink-wrap": 2,
    "-fno-tree-tail-merge": 2,
    "-fno-cse-follow-jumps": 2,
    "-fno-ira-hoist-pressure": 2,
    "-fno-guess-branch-probability": 2,
    "--param=uninlined-function-insns=16": 1.5,
    "--param=uninlined-function-insns=4": 1.5,
    "--param=comdat-sharing-probability=0": 1.5,
    "--param=comdat-sharing-probability=70": 1.5,
    "-fno-partial-inlining": 1.5,
    "-fno-jump-tables": 1.5,
    "-fira-algorithm=priority": 1.5,
    "-fno-tree-reassoc": 1.5,
    "-fno-ssa-phiopt": 1.5,
    "-fweb": 1,
    "-fno-if-conversion": 1,
    "-fira-loop-pressure": 1,
    "-fno-early-inlining": 1,
    "-fira-region=all": 1,
    "-fno-inline-small-functions": 1,
    "-fno-tree-ter": 1,
    "--param=max-inline-functions-called-once-insns=60": 1,
    "--param=max-jump-thread-duplication-stmts=0": 1,
    "--param=case-values-threshold=8": 1,
    "--param=uninlined-function-insns=0": 0.7,
    "--param=max-inline-insns-size=2": 0.7,
    "--param=sink-frequency-threshold=0": 0.5,
    "-fno-tree-sra": 0.5,
    "-fno-ipa-cp": 0.5,
    "-fno-code-hoisting": 0.5,
    "-fno-tree-switch-conversion": 0.5,
    "-fno-section-anchors": 0.5,
    "-fno-tree-loop-distribute-patterns": 0.5,
    "-freorder-blocks-algorithm=simple": 0.5,
    "-fno-ipa-vrp": 0.3,
    "-fno-ipa-modref": 0.3,
    "-fno-tree-sink": 0.3,
    "-fno-tree-vrp": 0.3,
    "-fno-split-wide-types": 0.3,
    "-fno-function-cse": 0.3,
    "-fconserve-stack": 0.3,
    "-frename-registers": 0.3,
    "-fno-tree-ccp": 0.2,
    "-fno-tree-scev-cprop": 0.2,
    "-fno-devirtualize-speculatively": 0.2,
    "-flive-range-shrinkage": 0.2,
    "--param=gcse-unrestricted-cost=0": 0.2,
}
ONLY_FOR_CXX = ("--param=comdat", "-fno-devirtualize")
# These seldom lose, so the first trial has them all.
GUESS = ("-fno-thread-jumps", "-fno-caller-saves", "-fno-move-loop-invariants", "-fno-shrink-wrap")
# These run after inlining, so turning one off for a function changes that function alone. Each is
# also left out at some level, or by a documented flag.
PASSES: dict[str, float] = {
    "tree-fre3": 4,
    "rtl-bbro": 3.5,
    TAIL_CALLS: 3,
    "tree-uncprop1": 3,
    "rtl-sched2": 3,
    "tree-threadfull1": 2.5,
    "tree-pre": 2.5,
    "rtl-loop2_invariant": 2.5,
    "tree-dom2": 2,
    "rtl-hoist": 2,
    "tree-loop": 1.5,
    "rtl-combine": 1.2,
    "rtl-cse2": 1,
    "tree-ivopts": 1,
    "rtl-ce3": 0.7,
    "rtl-cse1": 0.7,
    "tree-threadfull2": 0.7,
    "tree-sink1": 0.7,
    "tree-lim2": 0.7,
    "tree-dom3": 0.7,
    "rtl-cprop3": 0.5,
    "tree-vrp1": 0.5,
    "rtl-ce1": 0.5,
    "tree-slsr": 0.5,
    "rtl-peephole2": 0.4,
    "rtl-fwprop1": 0.4,
    "tree-sink2": 0.4,
    "tree-reassoc1": 0.4,
    "rtl-fwprop2": 0.3,
    "rtl-cprop1": 0.3,
    "tree-ch2": 0.3,
    "tree-forwprop4": 0.3,
    "rtl-postreload": 0.3,
    "tree-phiopt2": 0.3,
    "tree-fre5": 0.3,
    "rtl-cprop_hardreg": 0.3,
    "tree-store-merging": 0.3,
    "rtl-ce2": 0.2,
    "tree-ifcombine": 0.2,
    "tree-cunrolli": 0.2,
}
# gcc prints this for each function that a pass is turned off for, and no flag silences it.
NOISE = rb".*\bnote:.* disable pass \S+ for function .*\n"
_RULE = re.compile(r"-fdisable-([\w-]+)=[A-Za-z_][\w.$]*(,[A-Za-z_][\w.$]*)*", re.A)
_SPELLED = {"lto": "-flto", "hidden-visibility": "-fvisibility=hidden"}
ONLY_FOR_CLANG = ("thin-lto", "virtual-function-elimination")


def rule(name: str, functions: Iterable[str]) -> str:
    """The option that turns a pass off for some functions."""
    return f"-fdisable-{name}={','.join(sorted(functions))}"


def is_rule(word: str) -> bool:
    return bool((match := _RULE.fullmatch(word)) and match[1] in PASSES)


def checked(words: Iterable[str]) -> tuple[str, ...]:
    """Raises ValueError for one that a plan may not hold."""
    words = tuple(words)
    if wrong := [
        word for word in words if word not in (*OPTIONS, NOT_IN_LEAVES) and not is_rule(word)
    ]:
        raise ValueError(f"{wrong[0][:100]} is not an option of gcc's that a plan may set")
    return words


def spelled(names: Iterable[str]) -> list[str]:
    """What a compile by gcc gets for some build flags."""
    texts = (_SPELLED.get(name, build_flags.CATALOGUE[name].compile) for name in names)
    return [word for text in texts for word in text.split()]
