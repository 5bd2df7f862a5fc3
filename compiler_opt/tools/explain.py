"""Shows where a binary's flash, RAM and stack go. It takes any ELF binary, and needs no plan.

$ compiler-opt explain --binary build/app --why printf --output_path app.html

Debug information (-g) names the files, and a map (-Wl,-Map=app.map) the libraries.
"""

from __future__ import annotations

import json
import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, records, views
from compiler_opt.shrink.explain import explanation
from compiler_opt.tools import cli

_ROWS_SHOWN, _ROOTS_SHOWN, _WIDTH = 8, 4, 100

COMMAND = cli.Command("explain", __doc__)
COMMAND.text("binary", "The program, shared library or firmware.", required=True)
COMMAND.text("baseline", "Show each view as a difference from this binary.")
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
    found = explanation.of_file(flags.binary, flags.why, flags.map_path, flags.script_path)
    if flags.baseline:
        explanation.compare(found, flags.baseline)
    if flags.output_path:
        from compiler_opt.tools.report import page

        files.write_atomically(flags.output_path, page.explain(found).encode(errors="replace"))
    if flags.json:
        print(json.dumps(records.plain(found), indent=1))
        return
    (_print_chains if flags.why else _print_views)(found)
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
    roots = sorted(found.stack, key=lambda root: -abs(root.change))
    for at, root in enumerate(roots[:_ROOTS_SHOWN]):
        start = "" if at else "\n"
        depth = f"{'' if root.bounded else 'at least '}{root.bytes:,}{change(root.change)} bytes"
        print(f"{start}Stack from {_short(root.name, 60)}: {depth}")
        print(f"  {_short(' > '.join(f'{_short(n, 30)} {size}' for n, size in root.path), 200)}")
        for reason in root.reasons:
            print(f"  unbounded: {_short(reason, 2 * _WIDTH)}")
    for note in found.notes:
        print(f"note: {note}")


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
