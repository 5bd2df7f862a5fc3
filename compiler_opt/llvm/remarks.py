"""Reads LLVM's optimisation records: what was inlined where, and each function's frame and spills.

The records are YAML of a fixed shape. A parser would take longer over them than clang takes to
compile, so the few fields that matter are matched directly.
"""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.llvm import session

PASSES = "^(inline|inline-ml|prolog-?epilog)$"  # The last has its hyphen from LLVM 23.
ADVICE_PASSES = "^inline-ml$"
SPILL_PASSES = "^regalloc$"
# MLGO's weights. A folded spill or reload is one that another instruction does on the side.
_SPILL_WEIGHTS = {b"Reloads": 4.0, b"Spills": 1.0, b"Copies": 0.2}

_HEAD = rb"\n(?:(?:DebugLoc| ).*\n)*Function: +(.*)\n(?:Hotness.*\n)?Args:\n"
# "Inining" is LLVM's spelling.
_ADVICE = re.compile(rb"\nName: +(?:Inlining|Inining)\w+" + _HEAD + rb"  - Callee: +(.*)\n")
_LOCATION = re.compile(rb"DebugLoc: +\{ File: +(.*),\s+Line: (\d+),\s+Column: (\d+)")
_VALUE = re.compile(rb"^  - (\w+): +'(-?\d+)'$", re.M)
_CALL = re.compile(
    rb"\nPass: +inline\nName: +(\w+)" + _HEAD + rb"(?:  - String.*\n)?  - Callee: +(.*)\n"
    rb"(?:(?: (?! - Cost).*\n)*  - Cost: +'(-?\d+)')?"
)
_FRAME = re.compile(rb"\nName: +StackSize" + _HEAD + rb"  - NumStackBytes: +'(\d+)")

_SPILLS = re.compile(rb"\nName: +SpillReloadCopies" + _HEAD + rb"((?: .*\n)*)")
_SPILL_COST = re.compile(rb"Total(?:Folded)?(Reloads|Spills|Copies)Cost: +'([\d.e+-]+)'")


class CallRecord(NamedTuple):
    """What the heuristic made of one direct call."""

    caller: str
    callee: str
    inlined: bool
    cost: int | None  # None if it had no choice, as with `noinline` or a declaration.


def flags(path: str, passes: str = PASSES) -> list[str]:
    """The -cc1 flags that write the records to a file."""
    return ["-opt-record-file", path, "-opt-record-passes", passes]


def calls(text: bytes) -> list[CallRecord]:
    """Every direct call that the heuristic looked at, in order."""
    return [
        CallRecord(
            _symbol(caller),
            _symbol(callee),
            outcome in (b"Inlined", b"AlwaysInline"),
            int(cost) if cost and outcome in (b"Inlined", b"TooCostly") else None,
        )
        for outcome, caller, callee, cost in _CALL.findall(text)
    ]


def frames(text: bytes) -> dict[str, int]:
    """The bytes of stack that each compiled function takes for itself."""
    return {_symbol(function): int(size) for function, size in _FRAME.findall(text)}


def spill_costs(text: bytes) -> dict[str, float]:
    """Each function's reloads, spills and copies, weighted by kind and by how often they run."""
    return {
        _symbol(function): sum(
            _SPILL_WEIGHTS[kind] * float(cost) for kind, cost in _SPILL_COST.findall(arguments)
        )
        for function, arguments in _SPILLS.findall(text)
    }


def name_decisions(text: bytes, episode: session.Episode) -> list[tuple[str, str]]:
    """(caller, callee) for each decision on the channel, whose observations leave names out."""
    return [(_symbol(record[1]), _symbol(record[2])) for record in _advice(text, episode)]


def call_sites(text: bytes, episode: session.Episode) -> list[tuple[str, str, str]]:
    """(caller, callee, FILE:LINE:COLUMN) for each decision. The last may be empty."""

    def location(record: bytes) -> str:
        if not (found := _LOCATION.search(record)):
            return ""
        return f"{_yaml_text(found[1])}:{int(found[2])}:{int(found[3])}"

    return [(_symbol(r[1]), _symbol(r[2]), location(r[0])) for r in _advice(text, episode)]


def _yaml_text(scalar: bytes) -> str:
    if scalar[:1] == b"'":
        scalar = scalar[1:-1].replace(b"''", b"'")
    elif scalar[:1] == b'"':
        scalar = re.sub(rb'\\([\\"])', rb"\1", scalar[1:-1])
    return scalar.decode(errors="replace")


def _advice(text: bytes, episode: session.Episode) -> list[re.Match[bytes]]:
    records = list(_ADVICE.finditer(text))
    count = len(episode.observations)
    if len(records) != count or (count and not _agrees(text, records[-1], episode, count - 1)):
        # Mandatory inlining adds remarks, which repeat the last decision's features.
        kept: list[re.Match[bytes]] = []
        for record in records:
            if len(kept) < count and _agrees(text, record, episode, len(kept)):
                kept.append(record)
        records = kept
    if len(records) != count:
        raise errors.ProtocolError(
            f"the compiler's remarks name {len(records)} of its {count} decisions"
        )
    return records


def _agrees(text: bytes, record: re.Match[bytes], episode: session.Episode, index: int) -> bool:
    observation, spans = episode.observations[index], episode.header.spans
    end = text.find(b"\n...", record.end() - 1)
    return all(
        int.from_bytes(observation[spans[name.decode()]], sys.byteorder, signed=True) == int(value)
        for name, value in _VALUE.findall(text, record.end(), end)
        if name.decode() in spans
    )


def _symbol(name: bytes) -> str:
    # YAML quotes some names, and \01 marks one that the assembler must not decorate.
    return name.strip(b"'\"").removeprefix(b"\\x01").lstrip(b"\x01").decode(errors="replace")
