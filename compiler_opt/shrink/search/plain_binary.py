"""Decides whether a binary shows the corpus as it is built without a plan."""

from __future__ import annotations

from collections.abc import Mapping

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.binary import binary_match, link_model
from compiler_opt.llvm import demangle
from compiler_opt.llvm.objects.parts import STRONG, SymbolTable
from compiler_opt.shrink.search import checkpoint

# A few symbols can differ for reasons of the link's own, such as two libraries that define one.
_TOLERATED_SHARE = 0.01


def plain_image(
    saved: checkpoint.Checkpoint,
    path: str,
    image: SymbolTable,
    modules: Mapping[str, link_model.Pieces],
) -> SymbolTable:
    """The binary's image, or the one that an earlier run saw, if only that fits the corpus."""
    match = binary_match.compare(image, modules)
    if not match.different:
        if match.compared:
            saved.save_image(path, image)
        return image
    example = demangle.demangle(match.different[0])
    problem = (
        f"{path} is not what the corpus gives without a plan: {len(match.different)} of "
        f"{match.compared} symbols differ, such as {example}."
    )
    earlier = saved.load_image(path)
    strong = {n for pieces in modules.values() for n, p in pieces.items() if p.linkage == STRONG}
    had = strong & earlier.symbols.keys() if earlier else set()
    if earlier and 2 * len(had & image.symbols.keys()) > len(had):
        if not binary_match.compare(earlier, modules).different:
            progress.say(f"warning: {problem} Counting from the build that an earlier run saw.")
            return earlier
    if len(match.different) > _TOLERATED_SHARE * match.compared:
        raise errors.ObjectError(
            f"{problem}\nIt has a plan already, or is older or newer than the corpus, or is "
            "another program. Build it without a plan and extract again."
        )
    progress.say(f"warning: {problem} The figures may be off by as much.")
    return image
