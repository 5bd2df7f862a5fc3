"""The directory that `tune` writes: what it held before, and writing to it without loss."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import locks
from compiler_opt.shrink.plan import index, placement, plan
from compiler_opt.shrink.search import migration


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


def read(path: str, head: index.Index, corpus: corpora.Corpus) -> Contents:
    """Writes nothing. Raises PlanError for a plan of another project or another way of linking."""
    earlier = [plan.read_entry(path, entry) for entry in head.entries]
    links = {plan.link_key(entry.object): plan.read_entry(path, entry) for entry in head.links}
    _check_kind(corpus, any(module.settings for module in earlier), links)
    modules, others = placement.place(_paths(corpus), earlier)
    return Contents(modules | links, others, [*earlier, *links.values()])


def claim(path: str) -> int:
    """Makes or locks a plan's directory. Returns a descriptor that keeps other runs out."""
    files.claim_directory(path, "plan", {index.FILE_NAME, index.SEARCH_STATE}.__contains__)
    # Someone else's plan.json must be refused before anything is written beside it.
    with contextlib.suppress(index.Version1Error):
        index.read_or_empty(path)
    state = os.path.join(path, index.SEARCH_STATE)
    if not os.path.exists(ignore := os.path.join(state, ".gitignore")):
        files.write_atomically(ignore, b"*\n")
    locks.create(file := os.path.join(state, "lock"))
    if (descriptor := locks.try_lock(file)) is None:
        raise errors.Error(f"another run is writing {path}. Wait for it, or choose another path.")
    return descriptor


class PlanDirectory:
    """Holds the directory's lock until it is closed. `head` has all of the plan but its entries."""

    def __init__(self, path: str, corpus: corpora.Corpus, keep: Sequence[str]) -> None:
        self.path, self._lock = path, -1
        self._version_1: migration.Version1Plan | None = None
        try:
            self._lock = claim(path)
            try:
                head = index.read_or_empty(path)
            except index.Version1Error:
                head = index.Index("", [])
                self._version_1 = migration.Version1Plan(path, _paths(corpus))
                _check_kind(corpus, True, {})
            self.modules, self._others, stored = read(path, head, corpus)
        except errors.PlanError as error:
            self.close()
            raise errors.PlanError(
                f"cannot tune into {path}: {str(error).removesuffix('.')}.\n"
                "Nothing was changed. Repair that, or choose another --output_path."
            ) from None
        self.answers = self._version_1.answers if self._version_1 else {}
        self.head = head._replace(keep=list(dict.fromkeys([*head.keep, *keep])))
        self._writer = plan.Writer(path, stored)

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)

    def has_settings(self, name: str) -> bool:
        """Whether the plan decides anything in a module."""
        return bool(self.modules[name].settings) or name in self.answers

    def write(self, changes: Mapping[str, plan.ModulePlan]) -> None:
        """Writes the plan. A module or link that is not among the changes keeps its settings."""
        replaced, self._version_1 = self._version_1.copy_aside() if self._version_1 else (), None
        self.modules |= changes
        modules = [*self.modules.values(), *self._others]
        entries = self._writer.write(self.head, modules)
        placed = [dataclasses.replace(m, entry=e) for m, e in zip(modules, entries, strict=True)]
        self.modules = dict(zip(self.modules, placed, strict=False))
        self._others = placed[len(self.modules) :]
        for name in replaced:
            files.remove(self.path, name)

    def names(self) -> list[str]:
        """Those of all its settings, the ones that saved most first."""
        saved: dict[str, int] = {}
        for module in (*self.modules.values(), *self._others):
            for key in module.settings:
                saved[key.name] = saved.get(key.name, 0) + module.saved.get(key, 0)
        return sorted(saved, key=lambda name: (-saved[name], name))

    def write_part(self, path: str, names: Set[str]) -> None:
        """Writes elsewhere a plan that has only some of the settings."""
        modules = (*self.modules.values(), *self._others)
        plan.Writer(path).write(self.head, [m.only(lambda key: key.name in names) for m in modules])

    def drop(self, name: str) -> None:
        """Removes the settings of a name, for good."""
        self.head = self.head._replace(dropped=[*self.head.dropped, name])
        self.modules = {n: m.only(lambda key: key.name != name) for n, m in self.modules.items()}
        self._others = [module.only(lambda key: key.name != name) for module in self._others]
