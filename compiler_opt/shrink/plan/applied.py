"""Which parts of a plan a binary was built with, from the marks in it."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler_opt.base import files
from compiler_opt.compiling import marks, rules
from compiler_opt.llvm import objects
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.plan import index
from compiler_opt.shrink.plan.scope import for_compile

_LTO_OBJECT = "ld-temp.o"


class Part(NamedTuple):
    """What a plan does to one source or link, and the marks that would show it."""

    kind: str
    source: str  # Empty for a link.
    marks: frozenset[str]

    def __str__(self) -> str:
        return f"the {self.kind} for {self.source or 'the link'}"


class Marked:
    """A binary's marks, its functions, and the base names of the sources that it came from."""

    def __init__(self, path: str) -> None:
        objects.symbol_table(path).require_symbols(path)
        with objects.parsing(path):
            file = elf_file.ElfFile(files.read_bytes(path))
            sections = (h for h in file.headers if file.name(h) == marks.SECTION)
            strings = b"".join(map(file.content, sections)).decode(errors="replace").split("\0")
            symbols = file.symbols(elf_file.SYMTAB)
        self.marks = {*strings, *(s.name for s in symbols if s.name.startswith(marks.SYMBOL))}
        self.functions = {s.name.partition(".")[0] for s in symbols if s.type == elf_file.FUNCTION}
        self.files = {os.path.basename(s.name) for s in symbols if s.type == elf_file.FILE}


def parts(plan: index.Index, path: str, name: str) -> Iterator[Part]:
    """Those that may reach the binary of a name."""
    link = plan.link(name)
    scoped = plan.scope.binary(name) if plan.scope else None
    for kind, known_as in (
        (marks.FLAGS, scoped and scoped.name),
        (marks.RULES, link and link.object),
    ):
        if known_as and os.path.isfile(script := os.path.join(path, marks.script(kind, known_as))):
            text = files.read_bytes(script).decode(errors="replace")
            yield Part(kind, "", frozenset(re.findall(rf"{marks.SYMBOL}\w+", text)))
    if not plan.marks:
        return
    by_source: dict[str, set[str]] = {}
    for entry in (entry for entry in plan.entries if any(entry.effect)):
        content = rules.read(os.path.join(path, entry.rules))[0] if entry.rules else b""
        by_source.setdefault(entry.source, set()).add(
            marks.of_rules(entry.source, entry.option_names, content)
        )
    yield from (Part(marks.RULES, source, frozenset(each)) for source, each in by_source.items())
    with_rules: dict[str, list[str]] = {}
    for source in by_source:
        with_rules.setdefault(os.path.basename(source), []).append(source)
    flagged: dict[str, set[str]] = {}
    for each in plan.scope.sources if plan.scope else ():
        if each.gcc:
            if mark := each.gcc_mark(plan.flags):
                flagged.setdefault(each.source, set()).add(mark)
        elif words := for_compile(plan.flags, [each]):
            own = flagged.setdefault(each.source, set())
            own.add(marks.of_flags(each.source, words))
            for other in with_rules.get(os.path.basename(each.source), ()):
                if index.shared_ending(other, each.source) > min(
                    other.count("/"), each.source.count("/")
                ):
                    own |= by_source[other]
    yield from (Part(marks.FLAGS, source, frozenset(each)) for source, each in flagged.items())


def observe(path: str, binaries: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    """A plan's `unseen` and `seen_hot`, from the binaries that it has just built."""
    plan, unseen, seen_hot = index.read(path), {}, {}
    for binary in filter(objects.is_elf, binaries):
        marked, name = Marked(binary), index.binary_name(binary)
        if absent := [str(p) for p in parts(plan, path, name) if marked.marks.isdisjoint(p.marks)]:
            unseen[name] = sorted(absent)
        if plan.scope and (hot := plan.scope.hot_functions & marked.functions):
            seen_hot[name] = sorted(hot)
    return {"unseen": unseen, "seen_hot": seen_hot}


class Applied(NamedTuple):
    """What a binary shows of a plan. `name` is that of the plan's binary that it stands for."""

    name: str
    present: list[Part]
    missing: list[Part]
    lost_hot: set[str]  # The hot functions that had a symbol in the tested binary, and have none.


def compare(plan: index.Index, path: str, binary: str) -> Applied:
    """A binary that the plan does not name is held against the one whose link it has most of."""
    marked, present, missing = Marked(binary), list[Part](), list[Part]()

    def link_marks(name: str) -> int:
        return sum(len(p.marks & marked.marks) for p in parts(plan, path, name) if not p.source)

    if (name := index.binary_name(binary)) not in plan.binary_names:
        name = max(plan.binary_names, key=link_marks, default=name)
    unseen = set(plan.unseen.get(name, ()))
    # Where the build has LTO of its own, its symbols do not say which sources went into it.
    is_blind = _LTO_OBJECT in marked.files and not {"lto", "thin-lto"} & {*plan.flags}
    root = _root(plan, path, binary) if is_blind else None
    for part in parts(plan, path, name):
        if not marked.marks.isdisjoint(part.marks):
            present.append(part)
        elif str(part) in unseen:
            continue
        elif not part.source or os.path.basename(part.source) in marked.files:
            missing.append(part)
        elif is_blind and (root is None or (root / part.source).exists()):
            missing.append(part)
    return Applied(name, present, missing, {*plan.seen_hot.get(name, ())} - marked.functions)


def _root(plan: index.Index, path: str, binary: str) -> pathlib.Path | None:
    entries = plan.scope.sources if plan.scope else plan.entries
    places = (pathlib.Path(each, "-").absolute().parents for each in (".", path, binary))
    above = (directory for parents in places for directory in parents)
    is_known = bool(index.landmarks(entries))
    return next((each for each in above if is_known and index.is_root(entries, str(each))), None)
