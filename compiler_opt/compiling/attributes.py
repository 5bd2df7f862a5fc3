"""The attributes that a plan may give to a single function, as a file of rules spells them."""

from __future__ import annotations

import re

FRAME_POINTER, NO_FRAME_POINTER = "frame-pointer=all", "frame-pointer=none"
NO_TAIL_CALLS, NO_JUMP_TABLES = "disable-tail-calls=true", "no-jump-tables=true"
# LLVM replaces a function's features whole, so a line has the function's own, and then ours.
FEATURES = "target-features="
ARM_FEATURES = ("+reserve-r9", "+disable-postra-scheduler")
# By the start of a triple. Tuning changes the order and choice of instructions, never their set.
TUNINGS = {"aarch64": "tune-cpu=apple-a14", "riscv": "tune-cpu=rocket"}
WORDS = {
    **dict.fromkeys(TUNINGS.values(), "tune for another processor"),
    FRAME_POINTER: "keep a frame pointer",
    NO_FRAME_POINTER: "keep no frame pointer",
    NO_TAIL_CALLS: "make no tail calls",
    NO_JUMP_TABLES: "use no jump tables",
    ARM_FEATURES[0]: "leave r9 unused",
    ARM_FEATURES[1]: "do not schedule after register allocation",
}

# After a compile's own flags, these print its functions' features. plan.cmake has them too.
SHOW_FEATURES = ["-w", "-Qunused-arguments", "-MF", "/dev/null", "-S", "-emit-llvm"]
SHOW_FEATURES += ["-Xclang", "-disable-llvm-passes", "-o", "-"]
OTHER_FEATURES = "its rules are for other features of the processor. Shrink or tune this build."


def split(attribute: str) -> tuple[str, tuple[str, ...]]:
    """The function's own features if it repeats them, and what it asks for. Empty if not ours."""
    if not attribute.startswith(FEATURES):
        return "", (attribute,) if attribute in WORDS and attribute not in ARM_FEATURES else ()
    names = attribute.removeprefix(FEATURES).split(",")
    own = [name for name in names if name not in ARM_FEATURES]
    is_sound = own and all(re.fullmatch(r"[+-][\w.-]+", name, re.A) for name in own)
    return ",".join(own), tuple(name for name in names if name in ARM_FEATURES and is_sound)


def with_features(own: str, more: set[str]) -> str:
    """The attribute that adds some features to a function's own."""
    return FEATURES + ",".join([own, *sorted(more)])


def describe(attribute: str) -> str:
    """What an attribute does, in words. Empty unless a plan may set it."""
    return " and ".join(WORDS[part] for part in split(attribute)[1])
