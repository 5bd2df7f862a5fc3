"""Writes plan.cmake, which applies a plan on a machine that has neither this package nor Python."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from compiler_opt import files
from compiler_opt.plans import index, rules
from compiler_opt.plans import scope as scopes

FILE_NAME = "plan.cmake"
_SCRIPTS = (FILE_NAME, "quiet.sh")
_TARGET = re.compile(r"(?:^|/)CMakeFiles/([^/]+)\.dir/")


def render(plan: index.Index) -> dict[str, str]:
    """The content of each file, by name."""
    here = os.path.dirname(__file__)
    scripts = {name: files.read_bytes(os.path.join(here, name)).decode() for name in _SCRIPTS}
    lines = [
        _call("set", "compiler_opt_tuned_with", plan.release),
        _call("set", "compiler_opt_landmarks", *index.landmarks(plan.entries)),
    ]
    if scope := plan.scope:
        lines += _flag_lines(plan.flags, scope)
    for where, entry in _places(plan.entries):
        if any(entry.effect):
            lines.append(_call("compiler_opt_rules", *where, entry.rules, *entry.option_names))
    before = "TRUE" if any(entry.rules for entry in plan.entries) else "FALSE"
    for link in plan.links:
        file = link.rules if link.passes else ""
        passes, options = rules.pipeline(link.passes, bool(file), link.option_names)
        lines.append(_call("compiler_opt_link", before, link.object, passes, file, *options))
    text = "".join(f"  {line}\n" for line in lines)
    scripts[FILE_NAME] = scripts[FILE_NAME].replace("  #PLAN\n", text)
    return scripts


def _flag_lines(flags: Sequence[str], scope: scopes.Scope) -> Iterator[str]:
    yield _call("set", "compiler_opt_flag_landmarks", *index.landmarks(scope.sources))
    for key, value in scope.cmake.items():
        yield _call("set", f"compiler_opt_built_{key}", f"={value}")
    yield _call("set", "compiler_opt_adds_lto", str(bool({"lto", "thin-lto"} & {*flags})))
    for where, source in _places(scope.sources):
        if words := scopes.for_compile(flags, [source]):
            yield _call("compiler_opt_source", *where, *words)
    for binary in scope.binaries:
        words = scopes.for_link(flags, binary, "@PLAN@")
        yield _call("compiler_opt_binary", "", binary.name, *words)


def _places(entries: Iterable[Any]) -> Iterator[tuple[tuple[str, str, str], Any]]:
    """How CMake is to find each entry's source. One compiled in several ways is by target."""
    by_source = collections.defaultdict(list)
    for entry in entries:
        by_source[entry.source].append(entry)
    for group in by_source.values():
        are_alike = len({entry.effect for entry in group}) == 1
        for entry in group[:1] if are_alike else group:
            target = _TARGET.search(entry.object)
            name = "" if are_alike else target[1] if target else entry.object
            yield ("loose" if entry.is_loose else "root", entry.source, name), entry


def _call(command: str, first: str, *texts: str) -> str:
    quoted = ('"' + re.sub(r'[\\"$;]', r"\\\g<0>", text) + '"' for text in texts)
    return f"{command}({' '.join([first, *quoted]).lstrip()})"
