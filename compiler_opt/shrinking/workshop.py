"""Where `shrink` works until a plan is tested, so that the earlier plan stays whole."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

from compiler_opt import errors, files, identity
from compiler_opt.plans import index, plan
from compiler_opt.plans import scope as scopes
from compiler_opt.tuning import checkpoint, plan_directory

_FORMAT_VERSION = 1
# Raise it when a guard or a repair changes, so that no earlier verdict is taken for a new one.
_GUARDS_VERSION = 1


class Trials:
    """What each set of flags gave, for as long as `key` stays the same."""

    def __init__(self, plan_path: str, key: str) -> None:
        self._directory = os.path.join(plan_path, checkpoint.DIRECTORY, "flags")
        self._key = key

    def _path(self, flags: Sequence[str]) -> str:
        return os.path.join(self._directory, "+".join(["build", *flags]) + ".json")

    def _key_for(self, start: object) -> str:
        return identity.fingerprint(self._key, start, _GUARDS_VERSION)

    def get(self, flags: Sequence[str], start: object) -> dict[str, Any] | None:
        """None unless they were tried on this very build, from the same `start`."""
        if not os.path.lexists(path := self._path(flags)):
            return None
        try:
            record = files.read_json(path, errors.PlanError)
            files.check_version(record, _FORMAT_VERSION, path, errors.PlanError)
            if record.get("digest") != identity.fingerprint(record.get("trial")):
                raise errors.PlanError(f"{path} is damaged.")
        except errors.PlanError as error:
            raise errors.PlanError(f"{error}\nDelete it to try those flags again.") from None
        return dict(record["trial"]) if record.get("key") == self._key_for(start) else None

    def forget(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def put(self, flags: Sequence[str], start: object, trial: dict[str, Any]) -> None:
        """Not for a build that failed, since the machine may have been at fault."""
        record = {"format_version": _FORMAT_VERSION, "key": self._key_for(start), "trial": trial}
        files.write_json(self._path(flags), record | {"digest": identity.fingerprint(trial)})


def parts(path: str) -> list[plan.ModulePlan]:
    """All of a plan's modules and links."""
    found = plan_directory.index_of(path)
    return [plan.read_entry(path, entry) for entry in (*found.entries, *found.links)]


def copy(source: str, target: str, wanted: Callable[[str], bool] = lambda key: True) -> None:
    """Makes one plan like another, with those of its rules and options that are wanted."""
    found = index.read(source)
    present = parts(target)
    known = {part.entry.rules for part in present}
    chosen = []
    for part in parts(source):
        # A file of the user's own may have the name.
        name = part.entry.rules
        is_free = name in known or not os.path.lexists(os.path.join(target, name))
        rules = {key: rule for key, rule in part.rules.items() if wanted(key)}
        chosen.append(plan.ModulePlan(part.entry._replace(rules=name * is_free), rules, part.saved))
    plan.Writer(target, present).write(
        found.compiler, chosen, found.keep, found.dropped, found.flags, found.scope
    )


class Draft:
    """The next plan, with its search state. It starts from the published one if its flags match."""

    def __init__(
        self, plan_path: str, flags: Sequence[str], scope: scopes.Scope, keep: Sequence[str]
    ) -> None:
        self._published, earlier = plan_path, plan_directory.index_of(plan_path)
        self.path = os.path.join(plan_path, checkpoint.DIRECTORY, "draft")
        self._mark = os.path.join(self.path, checkpoint.DIRECTORY, "origin")
        self.has_earlier_rules = list(earlier.flags) == list(flags)
        self.keep, self.dropped = list(dict.fromkeys([*earlier.keep, *keep])), earlier.dropped
        own = plan_directory.index_of(self.path)
        if list(own.flags) != list(flags) or not own.compiler:
            shutil.rmtree(self.path, ignore_errors=True)
        # An interrupted run may have got further than the published plan.
        is_ahead = os.path.isfile(self._mark) and files.read_bytes(self._mark) == self._origin()
        if self.has_earlier_rules and earlier.compiler and not is_ahead:
            copy(plan_path, self.path)
        present, own = parts(self.path), plan_directory.index_of(self.path)
        kept = present if is_ahead or self.has_earlier_rules else []
        dropped = list(dict.fromkeys([*self.dropped, *own.dropped]))
        writer = plan.Writer(self.path, present)
        writer.write(own.compiler or "-", kept, self.keep, dropped, flags, scope)
        files.write_atomically(self._mark, self._origin())

    def _origin(self) -> bytes:
        """Changes when the published plan is edited."""
        found = plan_directory.index_of(self._published)
        rules = [dict(part.rules) for part in parts(self._published)]
        return identity.fingerprint(rules, [*found.keep], [*found.dropped]).encode()
