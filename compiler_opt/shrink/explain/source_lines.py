"""Asks llvm-symbolizer where in the sources some addresses come from."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.binary.image import Image
from compiler_opt.llvm import process, toolchain

_OF_CODE = re.compile(r"^  Filename: (.+)\n(?:  Function .*\n)*  Line: (\d+)$", re.M)
_OF_DATA = re.compile(r"^(\S.*):(\d+)\Z", re.M)
_START = re.compile(r"^  Function start address: (0x\w+)\n(?!(?s:.*)^  Filename: )", re.M)


class Line(NamedTuple):
    """`number` is 0 where the compiler gave none."""

    path: str
    number: int


def has_debug_information(image: Image) -> bool:
    sections = set(map(image.file.name, image.file.headers))
    return not sections.isdisjoint((".debug_info", ".zdebug_info", ".gnu_debuglink"))


def symbolizer() -> str | None:
    """The newest that is installed."""
    return max(
        toolchain.installed("llvm-symbolizer"),
        key=lambda path: [*map(int, re.findall(r"\d+", os.path.realpath(path)))],
        default=None,
    )


def of(image: Image, places: Sequence[tuple[int, bool]]) -> list[list[Line]]:
    """For each address, and whether it is of code, its lines from the innermost inlined one out."""
    if not (places and has_debug_information(image) and (path := symbolizer())):
        return [[] for _ in places]
    with tempfile.NamedTemporaryFile("w", prefix="compiler-opt-") as questions:
        questions.writelines(f"{'CODE' if is_code else 'DATA'} {at:#x}\n" for at, is_code in places)
        questions.flush()
        # Its JSON leaves out the file of data.
        tool = [path, "--verbose", "--functions=short", "--no-debuginfod", f"--obj={image.path}"]
        try:
            done = process.run(["/bin/sh", "-c", 'exec "$@" <"$0"', questions.name, *tool])
        except process.ToolError as error:
            raise errors.Error(
                f"the debug information of {image.path} cannot be read: {error}"
            ) from None
    answers = done.stdout.decode(errors="replace").split("\n\n") + [""] * len(places)
    return [_lines(image, answer, *place) for answer, place in zip(answers, places, strict=False)]


def _lines(image: Image, answer: str, address: int, is_code: bool) -> list[Line]:
    # GNU ld moves the records of discarded functions to address 0, where firmware has code.
    if (start := _START.search(answer)) and not int(start[1], 0) & ~1:
        if image.at(0) is not image.at(address):
            return []
    found = (_OF_CODE if is_code else _OF_DATA).findall(answer)
    return [Line(os.path.normpath(path), int(line)) for path, line in found if path.strip("?")]
