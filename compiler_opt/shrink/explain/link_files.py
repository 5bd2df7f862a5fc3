"""Finds the map and the linker script that belong to a binary."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, views
from compiler_opt.binary.image import Image
from compiler_opt.llvm import link_map
from compiler_opt.shrink.explain import regions

_SCRIPTS = ("*.ld", "*.lds", "*.x", "*.ldscript")
_INCLUDE = re.compile(r'^\s*INCLUDE\s+"?([^\s";]+)', re.M)
_MOST_FILES = 50


class LinkFiles(NamedTuple):
    """`map` is its text, or empty. `notes` say what was looked for in vain."""

    map: str
    regions: list[views.Region]
    notes: list[str]


def of_texts(image: Image, map_text: str, scripts: Sequence[str]) -> LinkFiles:
    """For those that the link is known to have had."""
    try:
        return LinkFiles(
            map_text, regions.of_map(map_text) or regions.of_scripts(scripts, image), []
        )
    except ValueError as error:
        return LinkFiles(map_text, [], [f"No regions are shown: in the linker script, {error}."])


def find(image: Image, map_path: str | None, script_path: str | None) -> LinkFiles:
    """Those that are not given are looked for near the binary, and used if they fit it."""
    text = _text(map_path) if map_path else map_near(image)
    if map_path and not _is_map_of(image, text):
        raise errors.Error(f"{map_path} is not the map of {image.path}. Link with -Wl,-Map=FILE.")
    found = of_texts(image, text, _with_includes(script_path) if script_path else [])
    if script_path and not found.notes and not regions.fit(found.regions, image):
        raise errors.Error(
            f"{script_path} has no MEMORY that {image.path} fits in. Is it its script?"
        )
    if found.regions or script_path or image.is_hosted:
        return found
    fitting = {
        path: each
        for path in _nearby(image.path, _SCRIPTS)
        if regions.fit((each := of_texts(image, text, _with_includes(path))).regions, image)
    }
    if len({str(each.regions) for each in fitting.values()}) == 1:
        path, each = next(iter(fitting.items()))
        return each._replace(notes=[f"The regions are those of {os.path.relpath(path)}."])
    problem = "several scripts nearby would fit" if fitting else "no script with MEMORY is nearby"
    note = f"No regions are shown, since {problem}. Give --script_path, or GNU ld's -Wl,-Map=FILE."
    return found._replace(notes=[note])


def map_near(image: Image) -> str:
    """The text of one that fits, or nothing."""
    texts = map(_text, _nearby(image.path, ["*.map", "*.Map"]))
    return next((each for each in texts if _is_map_of(image, each)), "")


def _text(path: str) -> str:
    return files.read_text(path, errors.Error).replace("\r\n", "\n")


def _nearby(binary: str, patterns: Sequence[str]) -> Iterator[str]:
    """Those that are named like the binary come first."""
    home, stem = (
        os.path.dirname(os.path.abspath(binary)),
        os.path.basename(binary).partition(".")[0],
    )
    for directory in dict.fromkeys((home, os.path.dirname(home), os.getcwd())):
        paths = (
            p for each in patterns for p in glob.glob(os.path.join(glob.escape(directory), each))
        )
        ordered = sorted(
            paths, key=lambda path: (not os.path.basename(path).startswith(stem), path)
        )
        yield from filter(_is_readable, ordered[:_MOST_FILES])


def _is_readable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _with_includes(path: str) -> list[str]:
    """Each before the one that includes it."""
    paths, texts = [os.path.abspath(path)], []
    for each in paths:
        texts.append(_text(each))
        for name in _INCLUDE.findall(texts[-1]):
            places = (os.path.abspath(os.path.join(d, name)) for d in (os.path.dirname(each), "."))
            paths += [place for place in places if _is_readable(place) and place not in paths][:1]
    return texts[::-1]


def _is_map_of(image: Image, text: str) -> bool:
    listed = link_map.output_sections(text)
    own = {(h.address, h.size) for h in image.outputs.values() if h.size}
    return bool(listed) and own <= listed
