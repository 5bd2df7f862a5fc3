"""Finds the map and the linker script that belong to a binary."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, views
from compiler_opt.binary.image import Image
from compiler_opt.llvm import link_map
from compiler_opt.shrink.explain import regions

_SCRIPTS = ("*.ld", "*.lds", "*.x", "*.ldscript")
_INCLUDE = re.compile(r'\bINCLUDE\s+(?:"([^"]+)"|([^\s";}]+));?')
_MOST_FILES = 50
_MOST_INCLUDES = 200


class LinkFiles(NamedTuple):
    """`map` is its text, or empty. `notes` say what was looked for in vain."""

    map: str
    regions: list[views.Region]
    notes: list[str]


def of_texts(image: Image, map_text: str, scripts: Mapping[str, str]) -> LinkFiles:
    """For those that the link is known to have had. `scripts` has the text of each, by its path."""
    by_name = {os.path.basename(path): text for path, text in scripts.items()}
    included = {os.path.basename(a or b) for t in by_name.values() for a, b in _INCLUDE.findall(t)}
    outermost = "\n".join(text for name, text in by_name.items() if name not in included)
    script, _ = _with_includes(outermost, lambda name: by_name.get(os.path.basename(name)))
    return _of_script(image, map_text, script)


def _of_script(image: Image, map_text: str, script: str) -> LinkFiles:
    try:
        return LinkFiles(map_text, regions.of_map(map_text) or regions.of_script(script, image), [])
    except ValueError as error:
        return LinkFiles(map_text, [], [f"No regions are shown: in the linker script, {error}."])


def find(image: Image, map_path: str | None, script_path: str | None) -> LinkFiles:
    """Those that are not given are looked for near the binary, and used if they fit it."""
    text = _text(map_path) if map_path else map_near(image)
    if map_path and not _is_map_of(image, text):
        raise errors.Error(f"{map_path} is not the map of {image.path}. Link with -Wl,-Map=FILE.")
    script, missing = _read_script(script_path, image.path) if script_path else ("", [])
    found = _of_script(image, text, script)
    if script_path and missing and not regions.fit(found.regions, image):
        raise errors.Error(
            f"{script_path} includes {missing[0]}, which is not beside it, beside the binary or in "
            "the current directory. Run explain in the directory that has it."
        )
    if script_path and not found.notes and not regions.fit(found.regions, image):
        raise errors.Error(
            f"{script_path} has no MEMORY that {image.path} fits in. Is it its script?"
        )
    if found.regions or script_path or image.is_hosted:
        return found
    nearby = {
        path: _of_script(image, text, _read_script(path, image.path)[0])
        for path in _nearby(image.path, _SCRIPTS)
    }
    fitting = {path: each for path, each in nearby.items() if regions.fit(each.regions, image)}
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


def _read_script(path: str, binary: str) -> tuple[str, list[str]]:
    """The linker's -L directories are not known, so the likely ones are searched."""
    home = os.path.dirname(os.path.abspath(binary))
    directories = [".", os.path.dirname(path), home, os.path.dirname(home)]

    def read(name: str) -> str | None:
        place = next(filter(_is_readable, (os.path.join(d, name) for d in directories)), None)
        if place:
            directories.append(os.path.dirname(place))
        return place and _text(place)

    return _with_includes(_text(path), read)


def _with_includes(script: str, read: Callable[[str], str | None]) -> tuple[str, list[str]]:
    """A script with each INCLUDE replaced by its text, and the names that `read` did not find."""
    script, missing = regions.without_comments(script), []
    for _ in range(_MOST_INCLUDES):  # A script may include itself.
        if not (match := _INCLUDE.search(script)):
            break
        if (text := read(name := match[1] or match[2])) is None:
            missing.append(name)
        script = "\n".join(
            (script[: match.start()], regions.without_comments(text or ""), script[match.end() :])
        )
    return script, missing


def _is_map_of(image: Image, text: str) -> bool:
    listed = link_map.output_sections(text)
    own = {(h.address, h.size) for h in image.outputs.values() if h.size}
    return bool(listed) and own <= listed
