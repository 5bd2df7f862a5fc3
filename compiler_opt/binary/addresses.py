"""The addresses that a run of instructions names, for a binary that has no relocations left."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

from compiler_opt.llvm.objects import relocations

_Row = tuple[int, int, str, str]  # As a Machine decodes it.
Named = tuple[int, int, bool]  # By which instruction, what address, and whether it goes there.
_NUMBER = r"(-?(?:0x[0-9a-f]+|\d+))"
_RELATIVE, _LARGE = re.compile(r"rip ([+-]) (\w+)"), re.compile(r"0x[0-9a-f]{4,}")
_AARCH64_LOW = re.compile(rf"\[(\w+)(?:, #{_NUMBER})?\]|^\w+, (\w+), #{_NUMBER}$")
_RISCV_LOW = re.compile(rf"{_NUMBER}\((\w+)\)|(\w+), {_NUMBER}$")


def _last(operands: str) -> int | None:
    match = re.fullmatch(f"#?{_NUMBER}", operands.rpartition(" ")[2])
    return int(match[1], 0) if match else None


def _x86(rows: Iterable[_Row], is_fixed: bool, base: int) -> Iterator[Named]:
    for address, size, mnemonic, operands in rows:
        goes = mnemonic[:1] == "j" or mnemonic.endswith(("call", "jmp"))
        if relative := _RELATIVE.search(operands):
            yield address, address + size + int(relative[1] + relative[2], 0), goes
        elif goes and operands[:2] == "0x":
            yield address, int(operands, 0), True
        elif is_fixed:
            yield from ((address, int(text, 0), False) for text in _LARGE.findall(operands))


def _arm(rows: Iterable[_Row], is_fixed: bool, base: int) -> Iterator[Named]:
    """Most are in pools of constants, which are read as data."""
    low: dict[str, int] = {}
    for address, _, mnemonic, operands in rows:
        register = operands.partition(",")[0]
        if mnemonic.startswith("movw"):
            low[register] = _last(operands) or 0
        elif mnemonic.startswith("movt") and register in low:
            yield address, (_last(operands) or 0) << 16 | low.pop(register), False


def _aarch64(rows: Iterable[_Row], is_fixed: bool, base: int) -> Iterator[Named]:
    pages: dict[str, int] = {}
    for address, _, mnemonic, operands in rows:
        register = operands.partition(",")[0]
        if mnemonic == "adrp":
            pages[register] = _last(operands) or 0
            continue
        if mnemonic in ("adr", "b", "bl") and (target := _last(operands)) is not None:
            yield address, target, mnemonic != "adr"
        elif pages and (low := _AARCH64_LOW.search(operands)) and (low[1] or low[3]) in pages:
            yield address, pages[low[1] or low[3]] + int(low[2] or low[4] or "0", 0), False
        if not mnemonic.startswith(("st", "cb", "tb", "cmp")):
            pages.pop(f"x{register[1:]}", None)


def _riscv(rows: Iterable[_Row], is_fixed: bool, base: int) -> Iterator[Named]:
    uppers = {"gp": base} if base else {}
    for address, _, mnemonic, operands in rows:
        mnemonic, register = mnemonic.removeprefix("c."), operands.partition(",")[0]
        if mnemonic in ("lui", "auipc"):
            upper = ((_last(operands) or 0) + 0x80000 & 0xFFFFF) - 0x80000 << 12
            uppers[register] = (upper + address if mnemonic == "auipc" else upper) % 2**32
            continue
        if (low := _RISCV_LOW.search(operands)) and (low[2] or low[3]) in uppers:
            target = uppers[low[2] or low[3]] + int(low[1] or low[4], 0)
            yield address, target, mnemonic == "jalr"
        if mnemonic not in ("sb", "sh", "sw", "sd") and register != "gp":
            uppers.pop(register, None)


# Each takes the rows, whether the binary has fixed addresses, and RISC-V's global pointer.
SCANNERS: dict[int, Callable[[Iterable[_Row], bool, int], Iterator[Named]]] = {
    relocations.I386: _x86,
    relocations.X86_64: _x86,
    relocations.ARM: _arm,
    relocations.AARCH64: _aarch64,
    relocations.RISCV: _riscv,
}
