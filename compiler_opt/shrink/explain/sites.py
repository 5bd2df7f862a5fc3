"""Says where in the sources a reference is made."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler_opt.binary.image import Image
from compiler_opt.shrink.explain import origins, source_lines
from compiler_opt.shrink.explain.parts import Part


class Sites:
    """`shorten` gives a path as the other views have it."""

    def __init__(self, image: Image, shorten: Callable[[str], str]) -> None:
        self._image, self._shorten = image, shorten

    def of(self, sites: Sequence[tuple[Part, int]]) -> list[str]:
        """FILE:LINE for an address in a part. Without debug information, the file or nothing."""
        asked = [(at, True) if p.atom.is_code else (p.address, False) for p, at in sites]
        answers = source_lines.of(self._image, asked)
        return [self._place(part, lines) for (part, _), lines in zip(sites, answers, strict=True)]

    def _place(self, part: Part, lines: list[source_lines.Line]) -> str:
        # A line in an inlined header of the system's is not one that the user can change.
        own = [line for line in lines if not line.path.startswith(origins.OF_THE_SYSTEM)] or lines
        if line := next((line for line in own if line.number), None):
            return f"{self._shorten(line.path)}:{line.number}"
        return "" if part.piece.file.startswith("(") else part.piece.file
