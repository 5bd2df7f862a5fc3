"""A whole plan in memory, and writing it without touching a file that is not its own."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compiler_opt import files
from compiler_opt.llvm.options import is_option
from compiler_opt.plans import cmake, index
from compiler_opt.plans import rules as rule_files
from compiler_opt.plans import scope as scopes

_RULES = "rules"


@dataclasses.dataclass(frozen=True)
class ModulePlan:
    """One module's or link's place, its rules and options, and the bytes that each saved."""

    entry: index.Entry
    rules: Mapping[str, int] = dataclasses.field(default_factory=dict)
    saved: Mapping[str, int] = dataclasses.field(default_factory=dict)


def link_key(binary: str) -> str:
    """What stands for a link among modules' names, none of which starts with a slash."""
    return f"/{binary}"


def read_entry(directory: str, entry: index.Entry) -> ModulePlan:
    """An entry with its rules."""
    rules, saved = (
        rule_files.read(os.path.join(directory, entry.rules))[1:] if entry.rules else ({}, {})
    )
    options = dict.fromkeys(entry.option_names, rule_files.ALWAYS)
    return ModulePlan(entry, rules | options, saved | dict(entry.options))


def _without_options(module: ModulePlan) -> ModulePlan:
    """Moves the options from among the rules into the entry."""
    options = tuple(
        (key, module.saved.get(key, 0)) for key in sorted(module.rules) if is_option(key)
    )
    rules = {key: rule for key, rule in module.rules.items() if not is_option(key)}
    return ModulePlan(module.entry._replace(options=options), rules, module.saved)


class Writer:
    """Brings a plan's directory up to date. A file whose rules are the same stays as it is."""

    def __init__(self, directory: str, present: Iterable[ModulePlan] = ()) -> None:
        self._directory = directory
        self._present = {
            module.entry.rules: module.rules
            for module in map(_without_options, present)
            if module.entry.rules
        }

    def write(
        self,
        compiler: str,
        modules: Iterable[ModulePlan],
        keep: Sequence[str],
        dropped: Sequence[str],
        flags: Sequence[str] = (),
        scope: scopes.Scope | None = None,
    ) -> list[index.Entry]:
        """Returns each module's entry, which now names the file of its rules."""
        entries, written = [], dict[str, Mapping[str, int]]()
        # Files already chosen, which twins share.
        by_source: dict[str, list[str]] = collections.defaultdict(list)
        modules = list(map(_without_options, modules))
        taken = {name.lower() for name in (*self._present, *(m.entry.rules for m in modules))}
        for module in modules:
            name, shared = "", by_source[module.entry.source]
            if module.rules:
                name = next((n for n in shared if written[n] == module.rules), module.entry.rules)
                if not name or written.get(name, module.rules) != module.rules:
                    name = self._new_name(module.entry.source, shared, taken)
                if name not in written and self._present.get(name) != module.rules:
                    content = rule_files.render(module.entry.source, module.rules, module.saved)
                    files.write_atomically(os.path.join(self._directory, name), content)
                written[name] = module.rules
                shared.append(name)
            entries.append(module.entry._replace(rules=name))
        ordered = sorted(set(entries), key=lambda entry: (entry.source, entry.object, entry.rules))
        found = index.Index(
            index.FORMAT_VERSION,
            compiler,
            [e for e in ordered if not e.lto],
            keep,
            dropped,
            [e for e in ordered if e.lto],
            flags,
            scope,
        )
        scripts, stale = _scripts(scope), _scripts(self._earlier_scope())
        texts = {**scripts, index.FILE_NAME: _index_text(found), **cmake.render(found)}
        for name, text in texts.items():
            self._update(name, text.encode(errors="surrogateescape"))
        for name in {*self._present, *stale} - {*written, *scripts}:
            files.remove(self._directory, name)
        self._present = written
        return entries

    def _earlier_scope(self) -> scopes.Scope | None:
        has_plan = os.path.lexists(os.path.join(self._directory, index.FILE_NAME))
        return index.read(self._directory).scope if has_plan else None

    def _new_name(self, source: str, shared: Sequence[str], taken: set[str]) -> str:
        # Only characters that no shell, build system or file system treats specially.
        parts = [
            re.sub(r"[^\w.+-]|^\.", "_", part, flags=re.A)[-100:] for part in source.split("/")
        ]
        stem, number = "/".join([_RULES, *parts]), len(shared) + 1
        while True:
            name = stem + (f".{number}" if number > 1 else "") + ".csv"
            if name.lower() not in taken and not os.path.lexists(f"{self._directory}/{name}"):
                taken.add(name.lower())
                return name
            number += 1

    def _update(self, name: str, content: bytes) -> None:
        # An unchanged file keeps its time, so that CMake does not configure again.
        path = os.path.join(self._directory, name)
        if not os.path.isfile(path) or files.read_bytes(path) != content:
            files.write_atomically(path, content)


def _scripts(scope: scopes.Scope | None) -> dict[str, str]:
    binaries = scope.binaries if scope else ()
    return {binary.script: binary.script_text() for binary in binaries if binary.script}


def _index_text(found: index.Index) -> str:
    """One line for each module, which reads and merges well."""
    head = {
        "format_version": found.version,
        "compiler": found.compiler,
        "keep": found.keep,
        "dropped": found.dropped,
        **({"flags": found.flags} if found.flags else {}),
    }
    parts = _fields(head, " ")
    if scope := found.scope:
        inner = _fields({key: getattr(scope, key) for key in ("cmake", "leave", "accepted")}, "  ")
        inner += [_rows("binaries", scope.binaries, "  "), _rows("sources", scope.sources, "  ")]
        parts.append(' "scope": {\n' + ",\n".join(inner) + "\n }")
    if found.links:
        parts.append(_rows("links", found.links, " "))
    return "{\n" + ",\n".join([*parts, _rows("modules", found.entries, " ")]) + "\n}\n"


def _fields(record: Mapping[str, object], indent: str) -> list[str]:
    return [f"{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]


def _rows(key: str, entries: Iterable[Any], indent: str) -> str:
    rows = ",".join(f"\n{indent} {json.dumps(entry.to_json())}" for entry in entries)
    return f'{indent}"{key}": [{rows}\n{indent}]'
