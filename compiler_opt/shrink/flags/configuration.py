"""Which of the build flags a build has already, and which must not be forced on it."""

from __future__ import annotations

import os
from typing import NamedTuple

from compiler_opt.llvm import lto_plugin, toolchain
from compiler_opt.shrink.flags import build_parts
from compiler_opt.shrink.flags import target as targets
from compiler_opt.shrink.plan import build_flags, gcc_options
from compiler_opt.shrink.plan import scope as scopes

_LTO = {"full": "lto", "thin": "thin-lto", None: "no-lto"}
_SLOW_EVERYWHERE = {"frame-pointer", "save-restore"}


class Configuration(NamedTuple):
    """`present` are the flags that would change nothing, and `barred` has a reason for each."""

    present: frozenset[str]
    barred: dict[str, str]
    guess: tuple[str, ...] = ()  # The flags that usually pay on its target alone.


def of(reach: build_parts.BuildParts, *, has_hot_list: bool = False) -> Configuration:
    """From what the shipped build ran."""
    links = [reach.links[output] for output in reach.named]
    target = targets.Target(reach)
    present, barred = target.futile, target.barred
    for name, flag in build_flags.CATALOGUE.items():
        if name in present:
            continue
        group = build_flags.group_of(name)
        is_open = reach.open_to(group) if flag.compile else reach.links_open_to(group)
        if not is_open and name != "no-lto":
            reasons = (
                why for repair, why in reach.choices.items() if repair.what in (group, "all")
            )
            barred[name] = f"it could go nowhere: {next(reasons, 'no source reaches the binary')}"
        elif _is_present(reach, name):
            present.add(name)
    if any(os.path.basename(each.link.command[0]) == "zig" for each in links):
        for_links = [
            n for n, flag in build_flags.CATALOGUE.items() if flag.linker or n in _LTO.values()
        ]
        barred |= dict.fromkeys(for_links, "zig runs the link, with flags of its own")
    if reach.gnu.keys() >= {*reach.named}:
        why = "it needs lld, and the build keeps its own linker"
        barred |= dict.fromkeys(build_flags.ONLY_FOR_LLD - present, why)
    drivers = {scopes.CLANG} if reach.has_clang else {scopes.GCC}
    if {*reach.gnu.values()} - drivers:
        barred["no-pie"] = "the compiler does not run the link"
    if any(step.gcc for step in reach.compiles.values()):
        barred |= dict.fromkeys(gcc_options.ONLY_FOR_CLANG, "gcc does not have it")
    by_clang = [step for step in reach.compiles.values() if not step.gcc]
    for step in by_clang[:1] if reach.gnu else ():
        if not lto_plugin.beside(clang := step.words[0]):
            barred |= dict.fromkeys(
                ("lto", "thin-lto"), lto_plugin.advice(toolchain.inspect(clang).release[0])
            )
    guess = (name for name in target.guess if not has_hot_list or name not in _SLOW_EVERYWHERE)
    return Configuration(frozenset(present), barred, tuple(guess))


def _is_present(reach: build_parts.BuildParts, name: str) -> bool:
    flag, group = build_flags.CATALOGUE[name], build_flags.group_of(name)
    if group == "level":
        return reach.level == flag.compile
    if group == "lto":
        return all(_LTO[step.lto] == name for step in reach.open_to(group))
    links = [each.link for each in reach.links_open_to(group)]
    if name == "lld":
        return all(link.is_lld or link.output in reach.gnu for link in links)
    if flag.linker:
        spellings = {flag.linker, flag.linker[1:], *(["--icf=all"] if name == "icf" else [])}
        return not any(spellings.isdisjoint(link.command) for link in links)
    return all({*flag.compile.split()} <= {*step.words} for step in reach.open_to(group))
