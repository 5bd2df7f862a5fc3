"""Compares staged modules with the build's objects, and says what the user should know."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from compiler_opt.base import files
from compiler_opt.builds.extract.inventory import Skipped
from compiler_opt.builds.extract.staging import StagedModule

ADVICE_ON_LEVEL = "Changing that flag will save more than better inlining can."
_NAMES_SHOWN = 10


def one_for_each_object(
    modules: Sequence[StagedModule],
) -> tuple[list[StagedModule], list[Skipped]]:
    """Of the entries that compile one source to one object, keeps the one that made it.

    An appended database keeps stale commands, and a plan could not tell their modules apart.
    """
    groups = collections.defaultdict(list)
    for module in modules:
        source, output = module.candidate.source, module.candidate.output
        groups[(source, output) if source and output else module.stem].append(module)
    kept, skipped = [], []
    for group in groups.values():
        fitting = [m for m in group if m.built_size is not None and _fits(m)]
        chosen = (fitting or group)[-1]
        kept.append(chosen._replace(candidate=group[0].candidate))
        which = "the last that gives the object's size" if fitting else "the last"
        skipped += [
            Skipped(
                str(other.candidate.source),
                f"entries with different flags write {other.candidate.output}, and {which} was "
                "kept. If the others are stale, delete compile_commands.json and build again",
            )
            for other in group
            if other is not chosen and _digest(other) != _digest(chosen)
        ]
    return kept, skipped


def first_few(names: Sequence[str]) -> str:
    """A list for a warning, which may be long."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _fits(module: StagedModule) -> bool:
    return module.built_size in (module.size, module.size_from_source)


def _digest(module: StagedModule) -> str:
    return files.digest(module.stem + ".bc", module.stem + ".cmd")


def warnings(modules: Sequence[StagedModule]) -> list[str]:
    lines, outdated = [], []
    for module in modules:
        name, size, built = module.candidate.name, module.size, module.built_size
        if built in (None, size):
            continue
        if module.size_from_source == size:
            outdated.append(f"{name} ({built:,} bytes, not {size:,})")
        elif module.size_from_source is None:
            lines.append(
                f"size mismatch: {name} compiles to {size:,} bytes, and the build's object has "
                f"{built:,}. Was it built by another clang, or under a plan or a policy?"
            )
        else:
            lines.append(
                f"size mismatch: {name} compiles to {size:,} bytes from the corpus and to "
                f"{module.size_from_source:,} from its source; the build's object has {built:,}. "
                "Results for it may not hold in the build. Leave it out with --module_filter."
            )
    if outdated:
        lines.append(
            "size mismatch: the corpus agrees with the build's commands, but these objects do not: "
            f"{first_few(outdated)}. They "
            "are out of date, were changed later, or were built under a plan or a policy. Rebuild "
            "plainly before giving their binary to tune."
        )
    levels = collections.Counter(m.level for m in modules if m.level not in ("-Oz", "-Os"))
    if levels:
        lines.append(
            f"{levels.total()} modules are built with {', '.join(sorted(levels))}, not -Oz or "
            f"-Os. {ADVICE_ON_LEVEL}"
        )
    return lines
