"""Where `shrink` works until a plan is tested, so that the earlier plan stays whole."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable

from compiler_opt.base import files, identity
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.plan import index, plan


def copy(source: str, target: str, wanted: Callable[[Setting], object] = bool) -> None:
    """Makes one plan like another, with those of its settings that are wanted."""
    present, chosen = plan.parts(target), []
    known = {part.entry.rules for part in present}
    for part in plan.parts(source):
        # A file of the user's own may have the name.
        if part.entry.rules not in known and os.path.lexists(f"{target}/{part.entry.rules}"):
            part = dataclasses.replace(part, entry=part.entry._replace(rules=""))
        chosen.append(part.only(wanted))
    plan.Writer(target, present).write(index.read(source), chosen)


class Draft:
    """The next plan, with its search state. It starts from the published one if its flags match."""

    def __init__(self, plan_path: str, head: index.Index) -> None:
        flags = head.flags
        self._published, earlier = plan_path, index.read_or_empty(plan_path)
        self.path = os.path.join(plan_path, index.SEARCH_STATE, "draft")
        self._mark = os.path.join(self.path, index.SEARCH_STATE, "origin")
        self.has_earlier_rules = list(earlier.flags) == list(flags)
        own = index.read_or_empty(self.path)
        if list(own.flags) != list(flags) or not own.compiler:
            shutil.rmtree(self.path, ignore_errors=True)
        # An interrupted run may have got further than the published plan.
        is_ahead = os.path.isfile(self._mark) and files.read_bytes(self._mark) == self._origin()
        if self.has_earlier_rules and earlier.compiler and not is_ahead:
            copy(plan_path, self.path)
        present, own = plan.parts(self.path), index.read_or_empty(self.path)
        kept = present if is_ahead or self.has_earlier_rules else []
        dropped = list(dict.fromkeys([*earlier.dropped, *own.dropped]))
        self.head = head._replace(dropped=dropped)
        plan.Writer(self.path, present).write(self.head, kept)
        files.write_atomically(self._mark, self._origin())

    def _origin(self) -> bytes:
        """Changes when the published plan is edited."""
        parts, head = plan.parts(self._published), index.read_or_empty(self._published)
        settings = [{key.name: value for key, value in part.settings.items()} for part in parts]
        return identity.fingerprint(settings, [*head.keep], [*head.dropped]).encode()
