"""The directory that `tune` writes: what it held before, and writing to it without loss."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors, files, results
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import locks
from compiler_opt.plans import index, placement, plan, replay
from compiler_opt.tuning import checkpoint

# Where a version 1 plan goes, whole and still usable, when its successor is written.
VERSION_1 = "version-1"


def _check_kind(
    corpus: corpora.Corpus, has_rules: bool, links: Mapping[str, plan.ModulePlan]
) -> None:
    """Modules' rules are for one way of linking, so a corpus of another would have to drop them."""
    if links and not corpus.links:
        raise errors.PlanError("it holds a plan for a build with -flto")
    if corpus.links and has_rules and not links:
        raise errors.PlanError("it holds a plan for a build without -flto")
    binaries = {plan.link_key(os.path.basename(link.binary)) for link in corpus.links}
    if has_rules and links and binaries != links.keys():
        raise errors.PlanError("it holds a plan for another set of binaries")


class Contents(NamedTuple):
    """A plan's parts for a corpus's modules and links, by name, and its parts for other modules."""

    modules: dict[str, plan.ModulePlan]
    others: list[plan.ModulePlan]
    stored: list[plan.ModulePlan]  # All of them, with their entries as the plan has them.


def _paths(corpus: corpora.Corpus) -> dict[str, placement.Paths]:
    return {
        module.name: placement.Paths(
            corpus.source_of(module), corpus.output_of(module) or module.name
        )
        for module in corpus.modules
    }


def read(path: str, found: index.Index, corpus: corpora.Corpus) -> Contents:
    """Writes nothing. Raises PlanError for a plan of another project or another way of linking."""
    earlier = [plan.read_entry(path, entry) for entry in found.entries]
    links = {plan.link_key(entry.object): plan.read_entry(path, entry) for entry in found.links}
    _check_kind(corpus, found.version == 1 or any(module.rules for module in earlier), links)
    modules, others = placement.place(_paths(corpus), earlier)
    return Contents(modules | links, others, [*earlier, *links.values()])


def claim(path: str) -> int:
    """Makes or locks a plan's directory. Returns a descriptor that keeps other runs out."""
    files.claim_directory(path, "plan", {index.FILE_NAME, checkpoint.DIRECTORY}.__contains__)
    # Someone else's plan.json must be refused before anything is written beside it.
    if os.path.lexists(os.path.join(path, index.FILE_NAME)):
        index.read(path)
    state = os.path.join(path, checkpoint.DIRECTORY)
    if not os.path.exists(ignore := os.path.join(state, ".gitignore")):
        files.write_atomically(ignore, b"*\n")
    locks.create(file := os.path.join(state, "lock"))
    if (descriptor := locks.try_lock(file)) is None:
        raise errors.Error(f"another run is writing {path}. Wait for it, or choose another path.")
    return descriptor


def index_of(path: str) -> index.Index:
    """An empty one if the directory has no plan yet."""
    has_plan = os.path.lexists(os.path.join(path, index.FILE_NAME))
    return index.read(path) if has_plan else index.Index(index.FORMAT_VERSION, "", [])


class PlanDirectory:
    """Holds the directory's lock until it is closed."""

    def __init__(self, path: str, corpus: corpora.Corpus, keep: Sequence[str]) -> None:
        self.path = path
        self.answers: dict[str, replay.Answers] = {}  # A version 1 plan's, by module.
        self._lock: int | None = None
        try:
            self._lock = claim(path)
            found = index_of(path)
            self.modules, self._others, stored = read(path, found, corpus)
            for name, (source, output) in _paths(corpus).items() if found.version == 1 else ():
                if (entry := replay.look_up(path, source, output)) and entry.answers:
                    self.answers[name] = entry.answers
        except errors.PlanError as error:
            self.close()
            raise errors.PlanError(
                f"cannot tune into {path}: {str(error).removesuffix('.')}.\n"
                "Nothing was changed. Repair that, or choose another --output_path."
            ) from None
        self._is_version_1, self._writer = found.version == 1, plan.Writer(path, stored)
        self._moved: Sequence[str] = ()
        self.keep = list(dict.fromkeys([*found.keep, *keep]))
        self.dropped, self.flags = list(found.dropped), list(found.flags)
        self._scope = found.scope

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def has_rules(self, name: str) -> bool:
        """Whether the plan decides anything in a module."""
        return bool(self.modules[name].rules) or name in self.answers

    def _set_version_1_aside(self) -> None:
        """Moves a version 1 plan's files, and only those, into a directory of their own."""
        if not self._is_version_1:
            return
        state = os.path.join(self.path, checkpoint.DIRECTORY)
        names = [*replay.file_names(self.path), results.PLAN_RESULT]
        for name in os.listdir(state) if os.path.isdir(state) else ():
            if re.fullmatch(r"[0-9a-f]{24}\.json", name):
                names.append(os.path.join(checkpoint.DIRECTORY, name))
        names = [name for name in names if os.path.isfile(os.path.join(self.path, name))]
        for name in [*names, index.FILE_NAME, os.path.join(checkpoint.DIRECTORY, ".gitignore")]:
            if os.path.isfile(source := os.path.join(self.path, name)):
                target = os.path.join(self.path, VERSION_1, name)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copy2(source, target)
        self._moved, self._is_version_1 = names, False

    def write(self, compiler: str, changes: Mapping[str, plan.ModulePlan]) -> None:
        """Writes the plan. A module or link that is not among the changes keeps its rules."""
        self._set_version_1_aside()
        self.modules |= changes
        modules = [*self.modules.values(), *self._others]
        entries = self._writer.write(
            compiler, modules, self.keep, self.dropped, self.flags, self._scope
        )
        placed = [dataclasses.replace(m, entry=e) for m, e in zip(modules, entries, strict=True)]
        self.modules = dict(zip(self.modules, placed, strict=False))
        self._others = placed[len(self.modules) :]
        for name in self._moved:
            files.remove(self.path, name)
        self._moved = ()

    def symbols(self) -> list[str]:
        """Every function that has a rule, those that saved most first."""
        saved: dict[str, int] = {}
        for module in (*self.modules.values(), *self._others):
            for symbol in module.rules:
                saved[symbol] = saved.get(symbol, 0) + module.saved.get(symbol, 0)
        return sorted(saved, key=lambda symbol: (-saved[symbol], symbol))

    def write_part(self, path: str, compiler: str, symbols: Iterable[str]) -> None:
        """Writes elsewhere a plan that has only some functions' rules."""
        chosen = set(symbols)
        modules = [
            plan.ModulePlan(m.entry, {s: rule for s, rule in m.rules.items() if s in chosen})
            for m in (*self.modules.values(), *self._others)
        ]
        plan.Writer(path).write(compiler, modules, self.keep, self.dropped, self.flags, self._scope)

    def drop(self, symbol: str) -> None:
        """Removes a function's rules, for good."""

        def without(module: plan.ModulePlan) -> plan.ModulePlan:
            rules = {name: rule for name, rule in module.rules.items() if name != symbol}
            return dataclasses.replace(module, rules=rules)

        self.dropped.append(symbol)
        self.modules = {name: without(module) for name, module in self.modules.items()}
        self._others = list(map(without, self._others))
