"""Which flags mean anything for a build's target, and the best guess at those that pay."""

from __future__ import annotations

from compiler_opt.llvm import cc1
from compiler_opt.shrink.flags import build_parts

_READS_FRAMES = ("-fno-omit-frame-pointer", "-fsanitize=", "-pg", "-finstrument-functions")
FRAME_FLAGS = ("frame-pointer", "omit-frame-pointer")


class Target:
    """From what clang's driver makes of one of the build's compiles.

    `futile` has the flags that could change nothing, and `guess` those that usually pay.
    """

    def __init__(self, reach: build_parts.BuildParts) -> None:
        steps = reach.open_to("level") or list(reach.compiles.values())
        known = (reach.sources[step.key] for step in steps if step.key in reach.sources)
        options = next((source.options for source in known), ())
        triple = cc1.value_of(options, "-triple") or ""
        has_frames = "-mframe-pointer=none" not in options
        unwinds = any(word.startswith("-funwind-tables") for word in options)
        links = [{*reach.links[output].link.command} for output in reach.named]
        is_dynamic = any({"-shared", "-dynamic-linker", "--dynamic-linker"} & w for w in links)
        words = {word for step in steps for word in step.words}
        is_x86 = triple.startswith(("x86", "i686", "i386"))
        keeps_frames = has_frames and "-fno-omit-frame-pointer" in words
        is_relevant = {
            # It pays by making the unwind tables smaller.
            "frame-pointer": not has_frames and unwinds and is_x86,
            "omit-frame-pointer": has_frames and bool(options),
            "save-restore": triple.startswith("riscv")
            and "+save-restore" not in options
            and (reach.has_clang or not keeps_frames),  # gcc would not use it.
            "relax": "-mno-relax" in words,
            "tail-calls": "-fno-optimize-sibling-calls" in words,
            "no-frame-pointer": keeps_frames,
            "no-plt": is_dynamic,
            "no-pie": all("-pie" in link and "-static" not in link for link in links),
            "virtual-function-elimination": any("-xc++" in step.words for step in steps),
        }
        self.futile = {name for name, is_so in is_relevant.items() if not is_so}
        self.guess = [name for name in (*FRAME_FLAGS, "save-restore") if name not in self.futile]
        self.barred = {name: why for name in FRAME_FLAGS if (why := _against_frames(reach, name))}
        if not (reach.has_clang or is_x86) and reach.level == "-Os":
            self.barred["Oz"] = "for this target gcc makes the same code as with -Os"


def _against_frames(reach: build_parts.BuildParts, name: str) -> str:
    """LTO can inline any function into any other, so one source decides for all."""
    sources, steps = reach.sources.values(), reach.compiles.values()
    if name == "frame-pointer":
        if any("-fno-omit-frame-pointer" in step.words for step in steps):
            return "a part of the build asks for its own"
        is_taken = any(source.may_use_frame_register for source in sources)
        return "inline assembly may use its register" if is_taken else ""
    words = (word for step in steps for word in step.words)
    if flag := next((word for word in words if word.startswith(_READS_FRAMES)), ""):
        return f"the build has {flag}"
    return "the program reads its own frames" if any(s.reads_frames for s in sources) else ""
