"""`check`'s findings for a pull request's comment or summary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from compiler_opt.base import results, views

_ROWS_SHOWN, _LONGEST = 15, 300


def render(record: Mapping[str, Any], found: views.Explanation | None) -> str:
    """`found` is None if the binary could not be read."""
    lines = [f"### {_code(_for_anyone(record['binary']))}: {record['verdict']}", ""]
    problems = record["problems"]
    lines += [f"- {_code(_for_anyone(problem))}" for problem in problems[:_ROWS_SHOWN]]
    if rest := problems[_ROWS_SHOWN:]:
        lines.append(f"- and {len(rest):,} more, which the log has")
    lines += ["", describe_guards(record["plan"])] if "plan" in record else []
    lines += [*_totals(record, found), *_grew(found)] if found else []
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


def describe_guards(plan: Mapping[str, Any]) -> str:
    """What the guards found, or why they did not run."""
    if "guards" not in plan:
        return "The guards did not run: that needs --build_command."
    if not plan["guards"].get("enabled", True):
        return "The guards did not run, since Guards.enabled is False."
    changed = "".join(f", with Guards.{name} = {value}" for name, value in plan["guards"].items())
    return f"Broken guards: {len(plan['broken_guards']) or 'none'}{changed}."


def _for_anyone(problem: str) -> str:
    """Without this machine's paths, or what a command printed. Nothing masks a token here."""
    line = problem.partition("\n")[0].partition(" Make it succeed when run from ")[0]
    return str(results.without_paths(" " + line.replace(os.getcwd() + "/", ""))).strip()


def _code(text: str, *, in_table: bool = False) -> str:
    """In a code span, no name can be markup, a link or a mention."""
    text = " ".join(text.split())[:_LONGEST]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    text = re.sub(r"\\*\|", r"\\|", text) if in_table else text
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _totals(record: Mapping[str, Any], found: views.Explanation) -> Iterator[str]:
    regions = found.regions[:_ROWS_SHOWN]
    rows = [
        ("flash", found.flash, found.flash_change, record.get("max_size")),
        ("RAM", found.ram, found.ram_change, None),
        *((_code(r.name, in_table=True), r.used, r.change, r.size) for r in regions),
    ]
    if found.stack:
        name = "stack" if all(root.bounded for root in found.stack) else "stack, at least"
        rows.append((name, found.deepest, found.stack_change, record.get("max_stack")))
    yield from ("", "| | bytes | change | limit |", "|---|--:|--:|--:|")
    for name, size, change, limit in rows:
        cells = (f"{change:+,}" if found.baseline else "", "" if limit is None else f"{limit:,}")
        yield f"| {name} | {size:,} | {' | '.join(cells)} |"


def _grew(found: views.Explanation) -> Iterator[str]:
    rows = [row for row in found.symbols if row.flash_change > 0 or row.ram_change > 0]
    if rows := sorted(rows, key=lambda row: -max(row.flash_change, row.ram_change)):
        yield from ("", "| what grew | flash | RAM |", "|---|--:|--:|")
    for row in rows[:_ROWS_SHOWN]:
        yield f"| {_code(row.name, in_table=True)} | {row.flash_change:+,} | {row.ram_change:+,} |"
    if rest := rows[_ROWS_SHOWN:]:
        flash, ram = sum(row.flash_change for row in rest), sum(row.ram_change for row in rest)
        yield f"| and {len(rest):,} more | {flash:+,} | {ram:+,} |"
    if roots := sorted((r for r in found.stack if r.change > 0), key=lambda root: -root.change):
        yield from ("", "| stack that grew, from | bytes | change |", "|---|--:|--:|")
    for root in roots[:_ROWS_SHOWN]:
        yield f"| {_code(root.name, in_table=True)} | {root.bytes:,} | {root.change:+,} |"
