"""A whole plan in memory, and writing it without touching a file that is not its own."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from compiler_opt.base import files, transaction
from compiler_opt.compiling import marks, rules
from compiler_opt.compiling.kinds import Attribute, InliningRule, LlvmOption
from compiler_opt.compiling.setting import ON, Setting, Settings
from compiler_opt.shrink.plan import cmake, index
from compiler_opt.shrink.screen import kept_names

_FOR_GIT = {
    ".gitignore": "# These differ from run to run.\n/result.json\n/report.html\n",
    ".gitattributes": "* text eol=lf\n",
}


@dataclasses.dataclass(frozen=True)
class ModulePlan:
    """One module's or link's place, its settings, and the bytes that each saved."""

    entry: index.Entry
    settings: Settings = dataclasses.field(default_factory=dict)
    saved: Mapping[Setting, int] = dataclasses.field(default_factory=dict)

    @property
    def rules(self) -> dict[str, int]:
        """Those that go into its file, by name."""
        return {key.name: value for key, value in self.settings.items() if key.function}

    def only(self, wanted: Callable[[Setting], object]) -> ModulePlan:
        """With some of its settings."""
        settings = {key: value for key, value in self.settings.items() if wanted(key)}
        return dataclasses.replace(self, settings=settings)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`parts` are its modules and links, and take the place of the entries in `head`."""

    head: index.Index
    parts: Sequence[ModulePlan] = ()

    @property
    def settings(self) -> set[Setting]:
        return {key for part in self.parts for key in part.settings}

    @property
    def effect(self) -> object:
        """Equal for plans that build alike. False for one that does nothing."""
        scope = self.head.scope
        rules = {part.entry[:2]: part.settings for part in self.parts if part.settings}
        return (rules or self.head.changes_build) and (
            rules,
            [*self.head.flags],
            scope and scope[:2],
        )

    def only(self, wanted: Callable[[Setting], object]) -> Plan:
        """With some of its settings."""
        return Plan(self.head, [part.only(wanted) for part in self.parts])

    def names(self) -> list[str]:
        """Those of its settings, the ones that saved most first."""
        saved = collections.Counter[str]()
        for part in self.parts:
            for key in part.settings:
                saved[key.name] += part.saved.get(key, 0)
        return sorted(saved, key=lambda name: (-saved[name], name))


def link_key(binary: str) -> str:
    """What stands for a link among modules' names, none of which starts with a slash."""
    return f"/{index.unversioned(binary)}"


def _read_part(directory: str, entry: index.Entry) -> ModulePlan:
    lines, saved = rules.read(os.path.join(directory, entry.rules))[1:] if entry.rules else ({}, {})
    rows = [
        ((Attribute if "," in name else InliningRule)(name), rule, saved[name])
        for name, rule in lines.items()
    ]
    options = [(LlvmOption(name), ON, count) for name, count in entry.options]
    values: Settings = {key: value for key, value, _ in (*rows, *options)}
    return ModulePlan(entry, values, {key: count for key, _, count in (*rows, *options)})


def read(directory: str) -> Plan:
    """An empty one if the directory has none yet. Raises PlanError."""
    head = index.read_or_empty(directory)
    kept_names.check_patterns(head.keep, "In plan.json, the pattern to keep")
    kept_names.check_patterns(head.scope.hot if head.scope else (), "In plan.json, the hot pattern")
    return Plan(head, [_read_part(directory, entry) for entry in (*head.entries, *head.links)])


def write(directory: str, plan: Plan, more: Mapping[str, bytes] = {}) -> None:
    """Replaces a directory's plan in one step, together with `more` files.

    A file whose rules are the same stays as it is, with any comments of the user's.
    """
    try:
        present = read(directory)
    except index.Version1Error:
        present = Plan(index.Index("", []))
    old = {part.entry.rules: part.rules for part in present.parts if part.entry.rules}
    new: dict[str, dict[str, int]] = {}
    contents, entries = {}, set()
    for part, name in _with_file_names(directory, plan.parts, old):
        if name and old.get(name) != part.rules and name not in new:
            saved = {key.name: count for key, count in part.saved.items()}
            contents[name] = rules.render(part.entry.source, part.rules, saved)
        new[name] = part.rules
        options = (key for key in sorted(part.settings) if key.llvm_option)
        credited = tuple((key.llvm_option, part.saved.get(key, 0)) for key in options)
        entries.add(part.entry._replace(rules=name, options=credited))
    ordered = sorted(entries, key=lambda entry: (entry.source, entry.object, entry.rules))
    head = plan.head._replace(
        entries=[e for e in ordered if not e.lto], links=[e for e in ordered if e.lto]
    )
    # plan.cmake comes first, since it finishes a transaction that was cut short.
    texts = {cmake.FILE_NAME: cmake.render(head), index.FILE_NAME: _index_text(head)}
    texts |= _scripts(head, new)
    texts |= {n: text for n, text in _FOR_GIT.items() if not os.path.lexists(f"{directory}/{n}")}
    encoded = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    transaction.commit(directory, {**encoded, **contents, **more})
    for name in {*old, *_scripts(present.head, {}), "quiet.sh"} - {*new, *texts}:
        files.remove(directory, name)


def _with_file_names(
    directory: str, parts: Sequence[ModulePlan], ours: Container[str]
) -> Iterator[tuple[ModulePlan, str]]:
    """Each part's file of rules, if it has any. Parts of one source share a file if they can."""
    chosen: dict[tuple[str, frozenset[tuple[str, int]]], str] = {}
    reserved, taken = {part.entry.rules.lower() for part in parts}, set[str]()
    for part in parts:
        key = part.entry.source, frozenset(part.rules.items())
        if part.rules and key not in chosen:
            # Only characters that no shell, build system or file system treats specially.
            steps = (re.sub(r"[^\w.+-]|^\.", "_", s, flags=re.A)[-100:] for s in key[0].split("/"))
            stem = "/".join(["rules", *steps])
            fresh = (f"{stem}.{n}.csv" if n > 1 else f"{stem}.csv" for n in itertools.count(1))
            free = (name for name in fresh if name.lower() not in reserved)
            chosen[key] = next(
                name
                for name in itertools.chain(filter(None, [part.entry.rules]), free)
                if name.lower() not in taken
                if name in ours or not os.path.lexists(f"{directory}/{name}")
            )
            taken.add(chosen[key].lower())
        yield part, chosen.get(key, "")


def _scripts(plan: index.Index, by_file: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    """For the linker, by name. `by_file` has its rules."""
    scripts = {}
    for binary in plan.scope.binaries if plan.scope else ():
        if binary.script:
            scripts[binary.script] = binary.script_text()
        if mark := binary.mark(plan.flags):
            scripts[marks.script(marks.FLAGS, binary.name)] = marks.script_text(mark)
    for link in (link for link in plan.links if any(link.effect)):
        mark = marks.symbol(
            marks.RULES, str(sorted(by_file.get(link.rules, {}).items())), *link.option_names
        )
        scripts[marks.script(marks.RULES, link.object)] = marks.script_text(mark)
    return scripts


def _index_text(plan: index.Index) -> str:
    """One line for each module, which reads and merges well."""
    head = {
        "format_version": index.FORMAT_VERSION,
        "compiler": plan.compiler,
        "keep": plan.keep,
        "dropped": plan.dropped,
    }
    more = {
        key: getattr(plan, key)
        for key in ("flags", "allowed", "marks", "guards", "unseen", "seen_hot")
    }
    head |= {key: value for key, value in more.items() if value}
    parts = _fields(head, " ")
    if scope := plan.scope:
        keys = ["cmake", "leave", "accepted", *(["hot"] if scope.hot else [])]
        inner = _fields({key: getattr(scope, key) for key in keys}, "  ")
        inner += [_rows("binaries", scope.binaries, "  "), _rows("sources", scope.sources, "  ")]
        parts.append(' "scope": {\n' + ",\n".join(inner) + "\n }")
    if plan.links:
        parts.append(_rows("links", plan.links, " "))
    return "{\n" + ",\n".join([*parts, _rows("modules", plan.entries, " ")]) + "\n}\n"


def _fields(record: Mapping[str, object], indent: str) -> list[str]:
    return [f"{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]


def _rows(key: str, entries: Iterable[Any], indent: str) -> str:
    rows = ",".join(f"\n{indent} {json.dumps(entry.to_json())}" for entry in entries)
    return f'{indent}"{key}": [{rows}\n{indent}]'
