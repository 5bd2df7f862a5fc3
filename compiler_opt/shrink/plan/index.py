"""plan.json: which file of rules goes with which source, wherever the checkout has moved to."""

from __future__ import annotations

import collections
import os

from compiler_opt import errors
from compiler_opt.base import files, transaction
from compiler_opt.llvm import llvm_options, toolchain
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.plan.fields import items, need, take
from compiler_opt.shrink.plan.scope import Scope, Source, unversioned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any, TypeVar

    _Placed = TypeVar("_Placed", "Entry", Source)

FILE_NAME = "plan.json"
SEARCH_STATE = ".search"  # A directory beside it, which is not checked in.
FORMAT_VERSION = 4
GNU = "gnu"  # As a link's `linker`.
_LANDMARKS = 9
_PASSES = [f"forceattrs,{kind}<O{level}>" for kind in ("lto", "thinlto") for level in range(4)]


_ENTRY = collections.namedtuple(
    "_ENTRY",
    "object source rules is_loose options lto passes linker",
    defaults=("", False, (), "", "", ""),
)
_INDEX = collections.namedtuple(
    "_INDEX",
    "compiler entries keep dropped links flags scope marks guards unseen allowed seen_hot",
    defaults=((), (), (), (), None, False, {}, {}, (), {}),
)


class Version1Error(errors.PlanError):
    """Such a plan holds answers to replay, which only `tune` can turn into rules."""


class Entry(_ENTRY):
    """A module: the ends of its object's and source's paths, and its rules' file if it has any.

    A source's path is from the project's root. A loose one, such as a generated file's, is not.
    `options` are LLVM's, each with the bytes that it saved. An LTO link is an entry too: it has
    its binary's name for both paths, its kind of `lto`, the `passes` that read its rules, and the
    release of its `linker`, unless that is GNU's.
    """

    @property
    def option_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.options)

    @property
    def effect(self) -> tuple[str, tuple[str, ...]]:
        """Equal for entries that give the same flags."""
        return self.rules, self.option_names

    def to_json(self) -> dict[str, Any]:
        record = {"source": self.source, "object": self.object, "loose": self.is_loose}
        if self.lto:
            record = {"binary": self.object, "lto": self.lto, "passes": self.passes}
            record["linker"] = self.linker
        record |= {"rules": self.rules, "options": dict(self.options)}
        return {key: value for key, value in record.items() if value}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Entry:
        saved = take(row, "options", dict)
        options = tuple((name, take(saved, name, int)) for name in saved)
        rules, passes = take(row, "rules", str), take(row, "passes", str)
        if rules and not files.is_inside(rules) or passes and passes not in _PASSES:
            raise ValueError("it names a file outside the plan, or unknown passes")
        known = {*llvm_options.REASONS, *(llvm_options.ENDINGS if passes else [])}
        if unknown := dict(options).keys() - known:
            raise ValueError(f"{min(unknown)} is not an option that a plan may set")
        if "binary" in row:
            name, lto = need(row, "binary"), need(row, "lto")
            return cls(name, name, rules, True, options, lto, passes, take(row, "linker", str))
        return cls(
            need(row, "object"), need(row, "source"), rules, take(row, "loose", bool), options
        )


class Index(_INDEX):
    """The compiler that a plan was tuned with, its modules and its links.

    `keep` has the patterns of `--keep`, and `dropped` the functions whose rules failed the tests.
    `flags` are the names of build flags, and `scope` says where they apply. With `marks`, each
    compile leaves one. `guards` has the settings that it was guarded with, and `unseen` has for
    each binary the parts that the tested one showed no mark of. `allowed` has the names that
    --allow was given. `seen_hot` has for each binary the hot functions that had a symbol in it.
    """

    @property
    def has_rules(self) -> bool:
        """Or options."""
        return any(any(entry.effect) for entry in (*self.entries, *self.links))

    @property
    def changes_build(self) -> bool:
        """Whether it has any flags, or options of gcc's."""
        return bool(self.flags or self.scope and self.scope.gcc_options)

    @property
    def release(self) -> str:
        """The compiler's."""
        return toolchain.release_name(self.compiler)

    @property
    def binary_names(self) -> list[str]:
        """Those whose links get anything."""
        scoped = (each.name for each in self.scope.binaries) if self.scope else ()
        return sorted(set(map(unversioned, [*scoped, *(link.object for link in self.links)])))

    def link(self, name: str) -> Entry | None:
        """The one that makes a binary, of whatever version."""
        return next((e for e in self.links if unversioned(e.object) == unversioned(name)), None)


def binary_name(path: str) -> str:
    """How a plan knows a link: by the base name of the file that it makes, less any version."""
    return unversioned(os.path.basename(os.path.realpath(path)))


def landmarks(entries: Iterable[_Placed]) -> list[str]:
    """A few sources, by which to tell the project's root from another directory."""
    sources = sorted({entry.source for entry in entries if not entry.is_loose})
    return sources[:: len(sources) // _LANDMARKS + 1]


def is_root(entries: Iterable[_Placed], directory: str) -> bool:
    """Whether most of some entries' sources lie under a directory."""
    present = [os.path.exists(os.path.join(directory, name)) for name in landmarks(entries)]
    return 2 * sum(present) >= len(present) and (sum(present) > 1 or len(present) <= 2)


def look_up(entries: Sequence[_Placed], source: str, output: str) -> _Placed | None:
    """The entry for a compile, given by absolute paths."""
    candidates = [
        entry
        for entry in entries
        if source.endswith("/" + entry.source)
        if entry.is_loose or is_root(entries, source.removesuffix(entry.source))
    ]
    return best_fit(candidates, output)


def shared_ending(first: str, second: str) -> int:
    """How many of their last parts two paths have in common."""
    count = 0
    for ours, theirs in zip(reversed(first.split("/")), reversed(second.split("/")), strict=False):
        if ours != theirs:
            break
        count += 1
    return count


def best_fit(entries: Iterable[_Placed], output: str) -> _Placed | None:
    """Of entries for one source, that whose object's path ends most like `output`."""

    def fit(entry: _Placed) -> tuple[int, int, bool]:
        is_whole = ("/" + output).endswith("/" + entry.object)
        return entry.source.count("/"), shared_ending(entry.object, output), is_whole

    ranked = sorted(entries, key=fit, reverse=True)
    if rivals := [
        e for e in ranked[1:] if fit(e) == fit(ranked[0]) and e.effect != ranked[0].effect
    ]:
        raise errors.PlanError(
            f"the plan has different rules for {ranked[0].object} and {rivals[0].object}, and "
            "this object could be either. Extract this build and tune again."
        )
    return ranked[0] if ranked else None


def read(directory: str) -> Index:
    """Opens a plan."""
    transaction.finish(directory)
    path = os.path.join(directory, FILE_NAME)
    record = files.read_json(path, errors.PlanError)
    files.check_version(record, FORMAT_VERSION, path, errors.PlanError)
    if record["format_version"] == 1:
        raise Version1Error(
            f"{directory} is a version 1 plan. Carry it forward with `compiler-opt tune`."
        )
    try:
        return _from_json(record)
    except ValueError as error:
        raise errors.PlanError(f"{path} is damaged: {error}.") from None


def _from_json(record: dict[str, Any]) -> Index:
    flags, allowed = items(record, "flags"), items(record, "allowed")
    if unknown := {*flags, *allowed} - build_flags.CATALOGUE.keys():
        raise ValueError(f"{min(unknown)} is not a build flag that a plan may set")
    if record["format_version"] < 4:  # It does not say what was allowed, but its flags show that.
        allowed += [name for name in flags if build_flags.CATALOGUE[name].risk]
    unseen, seen_hot = (take(record, key, dict) for key in ("unseen", "seen_hot"))
    return Index(
        compiler=need(record, "compiler"),
        entries=[Entry.from_json(row) for row in items(record, "modules", dict)],
        links=[Entry.from_json(row) for row in items(record, "links", dict)],
        keep=items(record, "keep"),
        dropped=items(record, "dropped"),
        flags=flags,
        allowed=allowed,
        scope=Scope.from_json(take(record, "scope", dict)) if "scope" in record else None,
        marks=take(record, "marks", bool),
        guards=take(record, "guards", dict),
        unseen={name: items(unseen, name) for name in unseen},
        seen_hot={name: items(seen_hot, name) for name in seen_hot},
    )


def read_or_empty(directory: str) -> Index:
    """An empty one if the directory has no plan yet."""
    transaction.finish(directory)
    has_plan = os.path.lexists(os.path.join(directory, FILE_NAME))
    return read(directory) if has_plan else Index("", [])
