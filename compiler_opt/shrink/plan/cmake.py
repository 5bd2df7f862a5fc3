"""Writes plan.cmake, which applies a plan on a machine that has neither this package nor Python."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from compiler_opt.base import files
from compiler_opt.compiling import marks, rules
from compiler_opt.shrink.plan import build_flags, index
from compiler_opt.shrink.plan.scope import (
    GCC,
    LD,
    Scope,
    for_compile,
    for_link,
    for_tool,
    unversioned,
)

FILE_NAME = "plan.cmake"
_TARGET = re.compile(r"(?:^|/)CMakeFiles/([^/]+)\.dir/")


def render(plan: index.Index) -> str:
    """Its content."""
    lines = [
        _call("set", "compiler_opt_tuned_with", plan.release),
        _call("set", "compiler_opt_landmarks", *index.landmarks(plan.entries)),
        _call("set", "compiler_opt_marks", str(plan.marks)),
        _call("set", "compiler_opt_is_for_lto", str(bool(plan.links))),
    ]
    if scope := plan.scope:
        lines += _flag_lines(plan, scope)
    for where, entry in _places(plan.entries):
        if any(entry.effect):
            lines.append(_call("compiler_opt_rules", *where, entry.rules, *entry.option_names))
    before = "TRUE" if any(entry.rules for entry in plan.entries) else "FALSE"
    for link in plan.links:
        file = link.rules if link.passes else ""
        passes, options = rules.pipeline(link.passes, bool(file), link.option_names)
        mark = marks.script(marks.RULES, link.object) if any(link.effect) else ""
        binary = plan.scope and plan.scope.binary(link.object)
        lines.append(_call("set", "compiler_opt_linker", binary.linker if binary else ""))
        lines.append(_call("set", "compiler_opt_is_gnu", str(link.linker == index.GNU)))
        lines.append(_call("compiler_opt_link", before, link.object, mark, passes, file, *options))
    template = files.read_bytes(os.path.join(os.path.dirname(__file__), FILE_NAME)).decode()
    return template.replace("  #PLAN\n", "".join(f"  {line}\n" for line in lines))


def _flag_lines(plan: index.Index, scope: Scope) -> Iterator[str]:
    flags = list(plan.flags)
    yield _call("set", "compiler_opt_flag_landmarks", *index.landmarks(scope.sources))
    for key, value in scope.cmake.items():
        yield _call("set", f"compiler_opt_built_{key}", f"={value}")
    yield _call("set", "compiler_opt_adds_lto", str(bool({"lto", "thin-lto"} & {*flags})))
    yield _call("set", "compiler_opt_sets_lto", str(bool({"lto", "thin-lto", "no-lto"} & {*flags})))
    shared: dict[tuple[str, ...], str] = {}  # Most sources get the same words.
    releases = sorted({source.gcc for source in scope.sources})
    yield _call("set", "compiler_opt_gcc_releases", *filter(None, releases))
    for where, source in _places(scope.sources):
        if source.gcc:
            mark = marks.for_gcc(source.gcc_mark(flags) if plan.marks else "")
            if for_compile(flags, [source]):
                yield _call("compiler_opt_for_gcc", "own", source.gcc, *source.options, *mark)
                portable = for_compile(flags, [source._replace(options=())])
                yield _call("compiler_opt_gcc_source", *where, *portable)
        elif words := tuple(for_compile(flags, [source])):
            if words not in shared:
                shared[words] = f"compiler_opt_words_{len(shared)}"
                yield _call("set", shared[words], *words)
            yield _call(
                "compiler_opt_source", *where, shared[words], marks.of_flags(source.source, words)
            )
    for binary in scope.binaries:
        direct = [*build_flags.for_lld(binary.flags(flags)), *binary.repairs(flags, "@PLAN@")]
        by_driver = for_link(flags, binary, "@PLAN@")
        if binary.linker in (GCC, LD):
            direct = binary.for_gnu(flags, "@PLAN@", "@PLUGIN@" if "" in releases else None)
            by_driver = [*binary.for_gcc(flags), *for_tool(binary.linker, direct)]
        yield _call("compiler_opt_for_gcc", "own", binary.gcc, *binary.options)
        yield _call("set", "compiler_opt_linker", binary.linker)
        yield _call("set", "compiler_opt_direct", *direct)
        names = unversioned(binary.name), binary.name
        yield _call("compiler_opt_binary", "", *names, *by_driver)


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
