"""Names a corpus's modules as a plan does, and finds them in an earlier plan."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.shrink.plan import index, plan


class Paths(NamedTuple):
    """A module's source, which is absolute if it is known, and likewise its object."""

    source: str
    output: str


class Placement(NamedTuple):
    """Each module by name, with any earlier rules; and an earlier plan's other modules."""

    modules: dict[str, plan.ModulePlan]
    others: list[plan.ModulePlan]


def place(paths: Mapping[str, Paths], earlier: Sequence[plan.ModulePlan]) -> Placement:
    """Raises PlanError if the earlier plan has rules, and is for another project."""
    by_name = collections.defaultdict(list)
    for module in earlier:
        by_name[os.path.basename(module.entry.source)].append(module)
    old_root = _earlier_root(paths, by_name, earlier)
    matched = {}
    for name, (source, output) in paths.items():
        candidates = {
            module.entry: module
            for module in by_name[os.path.basename(source)]
            if _is_source(module.entry, source, old_root)
        }
        try:
            if entry := index.best_fit(candidates, output):
                matched[name] = candidates[entry]
        except errors.PlanError:
            continue  # It starts afresh, and the entries that it might have had stay.
    taken = {module.entry for module in matched.values()}
    rest = [module for module in earlier if module.entry not in taken]
    if not matched and old_root is None and any(module.settings for module in earlier):
        raise errors.PlanError("it holds a plan for other sources")
    # What is not in this corpus stays, unless its source is seen to be gone.
    sees_sources = any(os.path.exists(source) for source, _ in paths.values())
    outside = [
        (module, "" if module.entry.is_loose else os.path.join(old_root or "", module.entry.source))
        for module in rest
    ]
    outside = [(m, at) for m, at in outside if not (at and sees_sources) or os.path.exists(at)]
    root, build_root = _roots(paths, [at for _, at in outside if os.path.isabs(at)])

    def entry_of(name: str, source: str) -> index.Entry:
        is_generated = bool(build_root) and source.startswith(build_root + "/")
        is_loose = is_generated or not os.path.isabs(source)
        if os.path.isabs(source):
            source = os.path.relpath(source, build_root if is_generated else root)
        # `extract` numbers the second module of a name, and writes `..` as `__`.
        return index.Entry(re.sub(r"^(__/)+|~\d+$", "", name), source, "", is_loose)

    def moved(module: plan.ModulePlan, entry: index.Entry) -> plan.ModulePlan:
        return dataclasses.replace(module, entry=entry._replace(rules=module.entry.rules))

    modules = {}
    for name, (source, _) in paths.items():
        entry = entry_of(name, source)
        modules[name] = moved(matched[name], entry) if name in matched else plan.ModulePlan(entry)
    others = [moved(m, entry_of(m.entry.object, at)) if at else m for m, at in outside]
    return Placement(modules, others)


def _is_source(entry: index.Entry, source: str, root: str | None) -> bool:
    if entry.is_loose or not os.path.isabs(source):
        ends = sorted(("/" + entry.source, "/" + source), key=len)
        return ends[1].endswith(ends[0])
    return root is not None and source == os.path.join(root, entry.source)


def _earlier_root(
    paths: Mapping[str, Paths],
    by_name: Mapping[str, list[plan.ModulePlan]],
    earlier: Sequence[plan.ModulePlan],
) -> str | None:
    """The directory under which the corpus has most of an earlier plan's sources."""
    votes = collections.Counter(
        source.removesuffix(module.entry.source)
        for source, _ in paths.values()
        for module in by_name.get(os.path.basename(source), ())
        if source.endswith("/" + module.entry.source) and not module.entry.is_loose
    )
    entries = [module.entry for module in earlier]
    directory, above = os.path.dirname(next(iter(paths.values())).source), []
    while os.path.isabs(directory) and directory != "/":
        above.append(directory)
        directory = os.path.dirname(directory)
    voted = [root for root, _ in votes.most_common(8)]
    # Where the sources are not on this machine, the votes are all that there is.
    unseen = [root for root in voted if not os.path.isdir(root)]
    if not index.landmarks(entries):
        return None
    roots = (root for root in voted + above if index.is_root(entries, root))
    return next(roots, unseen[0] if unseen else None)


def _roots(paths: Mapping[str, Paths], more: Sequence[str]) -> tuple[str, str]:
    """The project's root, and the build's if that is a directory apart from the sources."""
    sources = [source for source, _ in paths.values() if os.path.isabs(source)] + list(more)
    builds = collections.Counter(
        output.removesuffix("/" + name) for name, (_, output) in paths.items() if output != name
    )
    build_root = builds.most_common(1)[0][0] if builds else ""
    apart = [source for source in sources if not source.startswith(build_root + "/")]
    if build_root and 2 * len(apart) >= len(sources) > 0:
        return os.path.commonpath([os.path.dirname(source) for source in apart]), build_root
    directories = [os.path.dirname(source) for source in sources]
    return os.path.commonpath([*filter(None, [*directories, build_root])] or ["/"]), ""
