"""A whole plan in memory, and writing it without touching a file that is not its own."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compiler_opt.base import files
from compiler_opt.compiling import marks
from compiler_opt.compiling import rules as rule_files
from compiler_opt.compiling.kinds import Attribute, InliningRule, LlvmOption
from compiler_opt.compiling.setting import ON, Setting, Settings
from compiler_opt.shrink.plan import cmake, index
from compiler_opt.shrink.plan import scope as scopes

_RULES = "rules"
_FOR_GIT = {
    ".gitignore": b"# These differ from run to run.\n/result.json\n/report.html\n",
    ".gitattributes": b"* text eol=lf\n",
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


def link_key(binary: str) -> str:
    """What stands for a link among modules' names, none of which starts with a slash."""
    return f"/{scopes.unversioned(binary)}"


def read_entry(directory: str, entry: index.Entry) -> ModulePlan:
    """An entry with its settings."""
    rules, saved = (
        rule_files.read(os.path.join(directory, entry.rules))[1:] if entry.rules else ({}, {})
    )
    rows = [
        ((Attribute if "," in name else InliningRule)(name), rule, saved[name])
        for name, rule in rules.items()
    ]
    options = [(LlvmOption(name), ON, count) for name, count in entry.options]
    values: Settings = {key: value for key, value, _ in (*rows, *options)}
    return ModulePlan(entry, values, {key: count for key, _, count in (*rows, *options)})


def parts(directory: str) -> list[ModulePlan]:
    """All of a plan's modules and links."""
    plan = index.read_or_empty(directory)
    return [read_entry(directory, entry) for entry in (*plan.entries, *plan.links)]


class Writer:
    """Brings a plan's directory up to date. A file whose rules are the same stays as it is."""

    def __init__(self, directory: str, present: Iterable[ModulePlan] = ()) -> None:
        self._directory = directory
        self._present = {part.entry.rules: part.rules for part in present if part.entry.rules}

    def write(self, head: index.Index, modules: Sequence[ModulePlan]) -> list[index.Entry]:
        """`head` has all but the entries. Returns those, each with the file of its rules."""
        entries, written = [], dict[str, dict[str, int]]()
        # Files already chosen, which twins share.
        by_source: dict[str, list[str]] = collections.defaultdict(list)
        taken = {name.lower() for name in (*self._present, *(m.entry.rules for m in modules))}
        for module in modules:
            name, source, shared = "", module.entry.source, by_source[module.entry.source]
            if rules := module.rules:
                name = next((n for n in shared if written[n] == rules), module.entry.rules)
                if not name or written.get(name, rules) != rules:
                    name = self._new_name(source, shared, taken)
                if name not in written and self._present.get(name) != rules:
                    saved = {key.name: count for key, count in module.saved.items()}
                    content = rule_files.render(source, rules, saved)
                    files.write_atomically(os.path.join(self._directory, name), content)
                written[name] = rules
                shared.append(name)
            options = (key for key in sorted(module.settings) if key.llvm_option)
            credited = tuple((key.llvm_option, module.saved.get(key, 0)) for key in options)
            entries.append(module.entry._replace(rules=name, options=credited))
        ordered = sorted(set(entries), key=lambda entry: (entry.source, entry.object, entry.rules))
        plan = head._replace(
            entries=[e for e in ordered if not e.lto], links=[e for e in ordered if e.lto]
        )
        scripts, stale = _scripts(plan, written), {"quiet.sh"}
        with contextlib.suppress(index.Version1Error):
            stale.update(_scripts(index.read_or_empty(self._directory), {}))
        for name, advice in _FOR_GIT.items():
            if not os.path.lexists(os.path.join(self._directory, name)):
                self._update(name, advice)
        texts = {**scripts, index.FILE_NAME: _index_text(plan), cmake.FILE_NAME: cmake.render(plan)}
        for name, text in texts.items():
            self._update(name, text.encode(errors="surrogateescape"))
        for name in {*self._present, *stale} - {*written, *scripts}:
            files.remove(self._directory, name)
        self._present = written
        return entries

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


def _scripts(plan: index.Index, rules: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    """For the linker, by name. `rules` are by file."""
    scripts = {}
    for binary in plan.scope.binaries if plan.scope else ():
        if binary.script:
            scripts[binary.script] = binary.script_text()
        if mark := binary.mark(plan.flags):
            scripts[marks.script(marks.FLAGS, binary.name)] = marks.script_text(mark)
    for link in (link for link in plan.links if any(link.effect)):
        mark = marks.symbol(
            marks.RULES, str(sorted(rules.get(link.rules, {}).items())), *link.option_names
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
    more = {key: getattr(plan, key) for key in ("flags", "allowed", "marks", "guards", "unseen")}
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
