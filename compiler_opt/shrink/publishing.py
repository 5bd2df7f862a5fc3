"""The directory of --output_path: the earlier plan, the draft of the next, and replacing it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, results
from compiler_opt.data.snapshot import locks
from compiler_opt.shrink.plan import index, plan

_ORIGIN = f"{index.SEARCH_STATE}/origin"  # In a draft: a hash of the plan that it started from.


@contextlib.contextmanager
def claim(path: str) -> Iterator[None]:
    """Makes a plan's directory, and keeps other runs out of it."""
    files.claim_directory(path, "plan", {index.FILE_NAME, index.SEARCH_STATE}.__contains__)
    # Someone else's plan.json must be refused before anything is written beside it.
    with contextlib.suppress(index.Version1Error):
        index.read_or_empty(path)
    state = os.path.join(path, index.SEARCH_STATE)
    if not os.path.exists(ignore := os.path.join(state, ".gitignore")):
        files.write_atomically(ignore, b"*\n")
    locks.create(lock := os.path.join(state, "lock"))
    if (descriptor := locks.try_lock(lock)) is None:
        raise errors.Error(f"another run is writing {path}. Wait for it, or choose another path.")
    with open(descriptor):
        yield


class Output:
    """A claimed directory, and the `earlier` plan that it held.

    A plan that is not yet verified is stored as a draft, so the earlier one stays as it is.
    """

    def __init__(self, path: str, earlier: plan.Plan) -> None:
        self.path, self.earlier, self.is_changed = path, earlier, False
        self.draft_path = os.path.join(path, index.SEARCH_STATE, "draft")
        settings = [{k.name: value for k, value in p.settings.items()} for p in earlier.parts]
        self._origin = identity.fingerprint(
            settings, [*earlier.head.keep], [*earlier.head.dropped]
        ).encode()

    def start(self, head: index.Index) -> plan.Plan:
        """The rules to go on from. The draft has them, unless the plan has changed since."""
        latest, mark = self.earlier, os.path.join(self.draft_path, _ORIGIN)
        draft = plan.read(self.draft_path)
        if os.path.isfile(mark) and files.read_bytes(mark) == self._origin:
            latest = draft
        # Rules are of use only under the flags that they were found with.
        usable = (each for each in (latest, self.earlier) if [*each.head.flags] == [*head.flags])
        parts = next(usable, plan.Plan(head)).parts
        return plan.Plan(head._replace(dropped=latest.head.dropped), parts)

    def store_draft(self, draft: plan.Plan) -> None:
        plan.write(self.draft_path, draft, {_ORIGIN: self._origin})

    def set_aside(self, why: str) -> None:
        """Tells the user that an earlier plan which may be the smaller is to be replaced."""
        plan.write(copy := os.path.join(self.path, index.SEARCH_STATE, "earlier"), self.earlier)
        progress.say(f"warning: the earlier plan {why}\nIt will be replaced. A copy is in {copy}.")

    def publish(
        self, new: plan.Plan, result: results.PlanResult, more: Mapping[str, bytes] = {}
    ) -> None:
        """Replaces the plan, its result and `more` files, all or none."""
        was_changed, self.is_changed = self.is_changed, True
        try:
            plan.write(self.path, new, {results.PLAN_RESULT: result.to_json(), **more})
        except OSError:
            self.is_changed = was_changed
            raise

    @contextlib.contextmanager
    def reassuring(self) -> Iterator[None]:
        """If the block fails or is interrupted, says that nothing is lost."""
        try:
            yield
        except BaseException:
            if not self.is_changed:
                progress.say(
                    f"No plan in {self.path} was changed, and the same command goes on from here."
                )
            raise
