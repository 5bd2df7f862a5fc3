"""Shows where a binary's flash, RAM and stack go. It takes any ELF binary, and needs no plan.

$ compiler-opt explain --binary build/app --cuts --output_path app.html

Debug information (-g) names the files and lines, and a map (-Wl,-Map=app.map) the libraries.
"""

from __future__ import annotations

import json
import os
import textwrap
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, records, views
from compiler_opt.shrink.explain import explanation
from compiler_opt.tools import cli

_ROWS_SHOWN, _ROOTS_SHOWN, _WIDTH = 8, 4, 100
_CUTS_SHOWN, _USERS_SHOWN = 12, 2

COMMAND = cli.Command("explain", __doc__)
COMMAND.text("binary", "The program, shared library or firmware.", required=True)
COMMAND.text("baseline", "Show each view as a difference from this binary.")
COMMAND.switch("cuts", "Show what to cut: the references that alone keep the most bytes.")
COMMAND.text("why", "Show the chain of references that keeps this symbol.")
COMMAND.text("map_path", "The linker's map. Default: one that fits, near the binary.")
COMMAND.text("script_path", "The linker script, for its regions. Default: likewise.")
COMMAND.switch("json", "Print every row as JSON.")
COMMAND.text("output_path", "Write a page with a treemap here.")
COMMAND.gin()


def main(flags: Any) -> None:
    inputs = (flags.binary, flags.baseline, flags.map_path, flags.script_path)
    for path in filter(None, inputs):
        if not os.path.isfile(path):
            raise errors.Error(f"{path} is not a file. Build first, or correct the path.")
        if flags.output_path and files.is_same_file(path, flags.output_path):
            raise errors.Error(f"--output_path is {path}. Name a new file, such as app.html.")
    found = explanation.of_file(
        flags.binary,
        flags.why,
        flags.map_path,
        flags.script_path,
        with_cuts=flags.cuts or bool(flags.output_path),
    )
    if flags.baseline:
        explanation.compare(found, flags.baseline)
    if flags.output_path:
        from compiler_opt.tools.report import page

        files.write_atomically(flags.output_path, page.explain(found).encode(errors="replace"))
    if flags.json:
        print(json.dumps(records.plain(found), indent=1))
        return
    _print_chains(found)
    if flags.cuts:
        _print_cuts(found)
    elif not flags.why:
        _print_views(found)
    if flags.output_path:
        print(f"The page is in {flags.output_path}")


def _short(text: str, width: int) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _print_chains(found: views.Explanation) -> None:
    for chain in found.why:
        print(f"{_short(chain.names[0], 2 * _WIDTH)}: {chain.reason}.")
        for name in chain.names[1:]:
            print(f"  -> {_short(name, 2 * _WIDTH)}")


def describe(reference: views.Cut | views.Reference) -> str:
    """On one line."""
    place = f", at {_short(reference.source, 2 * _WIDTH)}" if reference.source else ""
    return f"{_short(reference.user, 50)} -> {_short(reference.target, 50)}{place}"


def _print_cuts(found: views.Explanation) -> None:
    print(f"{found.binary}: {found.flash:,} bytes of flash, and {found.ram:,} of RAM.")
    if found.cuts:
        print(f"\n{'flash':>10}{'RAM':>10}  that one reference alone keeps")
    else:
        print("No cut was found.")
    for rank, cut in enumerate(found.cuts[:_CUTS_SHOWN], 1):
        within = f" (part of {cut.within})" if cut.within else ""
        print(f"{cut.bytes:10,}{cut.ram:10,}  {rank}. {describe(cut)}{within}")
    if found.suspects:
        print(f"\n{'flash':>10}{'RAM':>10}  the usual suspects, whose prices may overlap")
    indent = " " * 24
    for suspect in found.suspects:
        print(f"{suspect.bytes:10,}{suspect.ram:10,}  {suspect.name}")
        for user in suspect.users[:_USERS_SHOWN]:
            print(f"{indent}{describe(user)}")
        if suspect.num_users > _USERS_SHOWN:
            print(f"{indent}and from {suspect.num_users - _USERS_SHOWN:,} more")
        lines = textwrap.wrap(suspect.remedy, _WIDTH - len(indent), break_on_hyphens=False)
        print(textwrap.indent("\n".join(lines), indent))
    _print_notes(found)


def _print_notes(found: views.Explanation) -> None:
    for note in found.notes:
        print(f"note: {note}")


def _print_strings(found: views.Explanation) -> None:
    print(f"\n{'bytes':>10}{'':10}  strings, {found.string_bytes:,} bytes in all")
    for row in found.strings[: _ROWS_SHOWN // 2]:
        user = f", in {_short(row.users[0], 30)}" if row.users else ""
        text = row.text if len(row.text) <= 40 else f"{row.text[:18]}...{row.text[-19:]}"
        print(f"{row.bytes:10,}{'':10}  {text!r}{user}")


def _print_views(found: views.Explanation) -> None:
    def change(count: int) -> str:
        return f" ({count:+,})" if found.baseline else ""

    flash, ram = f"{found.flash:,}{change(found.flash_change)}", f"{found.ram:,}"
    print(f"{found.binary}: {flash} bytes of flash, and {ram}{change(found.ram_change)} of RAM.")
    for region in found.regions:
        used = f"{region.used:,}{change(region.change)} of {region.size:,} bytes"
        print(f"  {_short(region.name, 30):12} {used}, {region.used / (region.size or 1):.2%}")
    for group in views.GROUPS:
        _print_rows(group, getattr(found, group), is_change=bool(found.baseline))
    if found.strings and not found.baseline:
        _print_strings(found)
    roots = sorted(found.stack, key=lambda root: -abs(root.change))
    for at, root in enumerate(roots[:_ROOTS_SHOWN]):
        start = "" if at else "\n"
        depth = f"{'' if root.bounded else 'at least '}{root.bytes:,}{change(root.change)} bytes"
        print(f"{start}Stack from {_short(root.name, 60)}: {depth}")
        print(f"  {_short(' > '.join(f'{_short(n, 30)} {size}' for n, size in root.path), 200)}")
        for reason in root.reasons:
            print(f"  unbounded: {_short(reason, 2 * _WIDTH)}")
    _print_notes(found)


def _print_rows(title: str, rows: list[views.Row], *, is_change: bool) -> None:
    sizes = [(r.flash_change, r.ram_change) if is_change else (r.flash, r.ram) for r in rows]
    names = [
        r.name + (f" ({r.count} of them)" if title == "symbols" and r.count > 1 else "")
        for r in rows
    ]
    listed = [(name, size) for name, size in zip(names, sizes, strict=True) if any(size)]
    if rest := [size for _, size in listed[_ROWS_SHOWN:]]:
        flash, ram = map(sum, zip(*rest, strict=True))
        listed[_ROWS_SHOWN:] = [(f"and {len(rest):,} more, which --json lists", (flash, ram))]
    sign = "+" if is_change else ""
    print(f"\n{'flash':>10}{'RAM':>10}  {title}")
    for name, (flash, ram) in listed:
        print(f"{flash:{sign}10,}{ram:{sign}10,}  {_short(name, _WIDTH - 22)}")


if __name__ == "__main__":
    COMMAND.run(main)
