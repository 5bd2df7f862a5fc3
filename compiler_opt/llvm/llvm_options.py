"""The LLVM options that a plan may set.

Each changes only a heuristic. Left out are those with known miscompiles (-enable-ipra,
-enable-newgvn, -ir-outliner, -enable-gvn-hoist, -enable-gvn-sink, -arm-promote-constant), those
that change the ABI, and those that merge functions and so their addresses.
"""

from __future__ import annotations

import os
import zlib

from compiler_opt.llvm import toolchain

BOUND = "-ext-tsp-block-placement-max-blocks=3000"  # It saves time, and no bytes.
REASONS = {
    "-apply-ext-tsp-for-size": "Orders blocks for the fewest and shortest jumps.",
    BOUND: "That order takes long to find in a huge function.",
    "-disable-machine-licm": "A value hoisted out of a loop holds a register, and others spill.",
    "-disable-lsr": "Strength reduction adds induction variables, each with its set-up.",
    "-optsize-jump-table-density=70": "A sparse jump table is larger than a tree of comparisons.",
    "-min-jump-table-entries=8": "So is a short one, with its bounds check.",
    "-min-jump-table-entries=16": "The same, where an entry is wide and a comparison short.",
    "-tail-merge-size=2": "Shares shorter common endings of blocks than is good for speed.",
    "-jump-threading-threshold=0": "Threading a jump copies a block.",
    "-enable-pre=false": "Removing a partial redundancy copies the computation to another path.",
    "-instcombine-code-sinking=false": "Sinking a computation keeps its operands alive for longer.",
    "-enable-shrink-wrap=false": "A late prologue needs more epilogues and unwind data.",
    "-regalloc-csr-first-time-cost=100": "Each callee-saved register costs a save and a restore.",
    "-greedy-reverse-local-assignment": "Another order of assignment can favour short encodings.",
    "-split-spill-mode=size": "Splits live ranges for the fewest copies, not the fastest.",
    "-disable-constant-hoisting": "A hoisted constant holds a register.",
    "-disable-block-placement": "The source's order of blocks can need shorter branches.",
    "-lsr-preferred-addressing-mode=postindexed": "A load can step its own pointer for nothing.",
    "-addr-sink-using-gep=false": "Addresses that are sunk as integers can share their parts.",
    "-inline-threshold=-25": "LLVM rates a call dearer than it is, where a call is one short word.",
    "-enable-misched=false": "Scheduling gives like code unlike orders, which cannot be outlined.",
    "-enable-post-misched=false": "So does scheduling after register allocation.",
    "-outliner-benefit-threshold=3": "An outlined function's alignment can eat a small gain.",
    "-outliner-benefit-threshold=12": "So can its entry in Arm's unwind table.",
    "-outliner-benefit-threshold=32": "And DWARF's unwind data is larger still.",
}
_ARM = ("arm", "thumb", "aarch64")
_TARGETS = {
    **dict.fromkeys(("-lsr-preferred", "-addr-sink"), _ARM),
    **dict.fromkeys(("-outliner", "-inline-threshold"), (*_ARM, "riscv")),
    **dict.fromkeys(("-enable-misched", "-enable-post-misched"), ("aarch64", "riscv")),
}
# Under LTO their passes run in the compiles too, and the link cannot undo what they did there.
BEFORE_LINK = (
    "-jump-threading-threshold=0",
    "-enable-pre=false",
    "-instcombine-code-sinking=false",
)
FOR_COLD_CODE = (  # LLVM applies these only to functions that are built for size.
    *("-apply-ext-tsp-for-size", "-optsize-jump-table-density=70"),
    *(option for option in REASONS if option.startswith("-outliner")),
)
BUNDLE = (  # These seldom lose.
    *("-apply-ext-tsp-for-size", BOUND),
    *("-disable-machine-licm", "-disable-lsr"),
    *("-optsize-jump-table-density=70", "-tail-merge-size=2"),
)
KEEP_FRAMES = (  # These act once each function's frame is laid out.
    *(option for option in REASONS if "ext-tsp" in option or option.startswith("-outliner")),
    *("-tail-merge-size=2", "-enable-post-misched=false"),
)
INLINE = ("-optimise-twice", "-link-twice", "-inline-threshold=-25")  # These change inlining.
FOR_THE_OUTLINER = ("-enable-misched=false", "-enable-post-misched=false")
# Ours, for an LTO link only. lld's pipeline simplifies little after it inlines, so these follow
# it, in this order. AGAIN stands for that pipeline.
ENDINGS = {
    "-optimise-twice": "default<O2>",
    "-link-twice": "AGAIN",
    "-clean-up": "function(instcombine<no-verify-fixpoint>,simplifycfg,early-cse,dse,adce)",
    "-sink-last": "function(sink)",
}
# Among every plan's flags. It names no function, so it does nothing. Caches and build systems see
# the name of a file of rules but not its content, so this carries the content's hash.
MARK = "-force-remove-attribute=compiler-opt-"


def supported(compiler: toolchain.Compiler) -> list[str]:
    """The options that a compiler knows."""

    def probe() -> dict[str, list[str]]:
        return {"options": [option for option in REASONS if _accepts(compiler.path, option)]}

    topic = f"options-{zlib.crc32(' '.join(REASONS).encode()):08x}"
    return list(toolchain.remembered(compiler.path, topic, probe)["options"])


def for_target(names: list[str], triple: str) -> list[str]:
    """Leaves out the options that do nothing for a target."""
    others = tuple(start for start, targets in _TARGETS.items() if not triple.startswith(targets))
    return [name for name in names if not name.startswith(others)]


def are_rivals(option: str, other: str) -> bool:
    """Whether they are values of one option, so that only one can hold."""
    return option.partition("=")[0] == other.partition("=")[0]


def _accepts(path: str, option: str) -> bool:
    from compiler_opt.llvm import process  # The launcher only reads the list.

    try:
        process.run([path, "-cc1", "-fsyntax-only", "-mllvm", option, "-x", "c", os.devnull])
    except process.ToolError:
        return False
    return True
