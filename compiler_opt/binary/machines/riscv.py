"""RV32 and RV64."""

from __future__ import annotations

import re

import capstone

from compiler_opt.binary.machines import machine
from compiler_opt.binary.machines.machine import (
    PC,
    SP,
    SPARE,
    TARGET,
    Effect,
    Flow,
    Op,
    Operand,
    forget,
    number,
)

_REGISTERS = "zero ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7".split()
_REGISTERS += [*(f"s{n}" for n in range(2, 12)), *(f"t{n}" for n in range(3, 7))]
_SAVED = [name for name in _REGISTERS if re.fullmatch(r"s\d+", name)]
_MEMORY = re.compile(r"(\w+), (\S*)\((\w+)\)")
_ACCESS = re.compile(r"(f?)([ls])([bhwdq])(u?)(?:sp)?")
_OPERATIONS = re.compile(r"(add|sub|and|or|xor|sll|srl)(?:i?w?|i16sp|i4spn)")
_FLOWS = {
    **dict.fromkeys(("mret", "sret", "uret", "dret", "cm.popret"), Flow.EXIT),
    "ebreak": Flow.PAUSE,
    "ecall": Flow.PAUSE,
    "unimp": Flow.STOP,
    machine.UNDECODED: Flow.UNKNOWN,
}
# Major opcodes, of which none jumps.
_WRITE_INTEGER = (0x03, 0x13, 0x1B, 0x2F, 0x33, 0x3B, 0x73)
_MAY_WRITE_INTEGER = (0x53, 0x57)  # Floating point and vectors.
_WRITE_NO_INTEGER = (0x07, 0x0F, 0x23, 0x27, 0x43, 0x47, 0x4B, 0x4F, 0x77)


class RiscV(machine.Machine):
    """`attributes` is the binary's section that names its extensions."""

    link = "ra"
    preserved = frozenset((*_SAVED, "gp"))
    arguments = frozenset(_REGISTERS[10:18])
    results = ("a0", "a1")
    pc_ahead = {"x": 0}
    has_relative_branches = True

    def __init__(self, word: int, attributes: bytes) -> None:
        super().__init__(word)
        self._has_push = bool(re.search(rb"_(zcm[pt]|xqccmp)", attributes))

    def register(self, name: str) -> Operand:
        return 0 if name == "zero" else name if name in _REGISTERS else None

    def _decoder(self, mode: str) -> capstone.Cs:
        bits = capstone.CS_MODE_RISCV64 if self.word == 8 else capstone.CS_MODE_RISCV32
        return machine.decoder(capstone.CS_ARCH_RISCV, bits | capstone.CS_MODE_RISCVC)

    def _is_misread(self, code: bytes, at: int, mode: str) -> bool:
        """Zcmp has the encodings of a store of doubles."""
        return self._has_push and code[at] & 3 == 2 and code[at + 1] >> 5 == 5

    def _decode_one(self, code: bytes, address: int, mode: str) -> tuple[int, str, str]:
        """Capstone knows no extension after IMAFDC."""
        bits = int.from_bytes(code[:4], "little")
        if bits & 3 != 3:
            return 2, *self._compressed(bits & 0xFFFF)
        to, first, second = (_REGISTERS[bits >> at & 31] for at in (7, 15, 20))
        opcode, kind = bits & 0x7F, bits >> 12 & 7
        if opcode == 0x33 and bits >> 25 == 0x10 and kind in (2, 4, 6):
            return 4, f"sh{kind // 2}add", f"{to}, {first}, {second}"
        if opcode == 0x13 and bits >> 26 == 0x0A and kind == 1:  # bseti
            return 4, "ori", f"{to}, {first}, {1 << (bits >> 20 & 63)}"
        if opcode in _WRITE_INTEGER:
            return 4, "(other)", f"{to}, {first}, {second}"
        if opcode in _MAY_WRITE_INTEGER:
            return 4, "f(other)", "" if to == SP else to
        return 4, "(other)" if opcode in _WRITE_NO_INTEGER else machine.UNDECODED, ""

    def _compressed(self, bits: int) -> tuple[str, str]:
        high, short = bits >> 8, [_REGISTERS[8 + (bits >> at & 7)] for at in (7, 2)]
        if bits >> 13 == 4 and bits & 3 < 2:  # Zcb: loads, stores, and arithmetic in place.
            is_store = not bits & 3 and bits & 0x800
            return "(other)", "" if is_store else f"{short[not bits & 3]}, {short[0]}"
        if self._is_misread(bits.to_bytes(2, "little"), 0, ""):
            count = 13 if bits >> 4 & 15 == 15 else (bits >> 4 & 15) - 3
            size = (count * self.word + 15) // 16 * 16 + (bits >> 2 & 3) * 16
            names = {0xB8: "push", 0xB9: "pushfp", 0xBA: "pop", 0xBC: "popret", 0xBE: "popret"}
            if high in names:
                return f"cm.{names[high]}", str(size)
            if high >> 2 == 0x2B:  # Two moves, to the arguments or from them.
                saved = ", ".join(_SAVED[bits >> at & 7] for at in (7, 2))
                return "cm.mva01s" if bits & 0x40 else "cm.mvsa01", saved
        return "unimp" if not bits else machine.UNDECODED, ""

    def _effect(self, mnemonic: str, operands: str) -> Effect:
        name, parts = mnemonic.removeprefix("c."), operands.split(", ")
        values = [self.operand(part) for part in parts]
        if name in _FLOWS or name == "nop":
            return Effect(forget("a0"), _FLOWS[name]) if name in _FLOWS else machine.PADDING
        if name in ("ret", "j", "jal", "jr", "jalr"):
            return self._jump(name, parts, values)
        if re.fullmatch(r"b(eq|ne|lt|ge|le|gt)[uz]?", name):
            probe = (Op("probe", None, values[parts[0] == SP]),) if SP in parts else ()
            return Effect(probe, Flow.BRANCH, values[-1])
        return Effect(tuple(op for op in self._ops(name, operands, values) if op.register != 0))

    def _jump(self, name: str, parts: list[str], values: list[Operand]) -> Effect:
        if name == "ret" or (name, parts) == ("jr", ["ra"]):
            return Effect((), Flow.RETURN, "ra")
        is_by_register = name.endswith("r")
        has_link = len(parts) > 1 + (is_by_register and number(parts[-1]) is not None)
        link = parts[0] if has_link else "ra" if "al" in name else "zero"
        flow = Flow.CALL if link in ("ra", "t0") else Flow.JUMP  # The PLT links in t1.
        if not is_by_register:
            return Effect((), flow, values[-1])
        base, offset = (*values[has_link:], 0)[:2]
        return Effect((Op("offset", TARGET, base, offset),), flow, TARGET)

    def _ops(self, name: str, operands: str, values: list[Operand]) -> tuple[Op, ...]:
        to, last = values[0], values[-1]
        if (access := _ACCESS.fullmatch(name)) and (memory := _MEMORY.fullmatch(operands)):
            width = {"b": 1, "h": 2, "w": 4}.get(access[3], 8) * (1 if access[4] else -1)
            place = self.register(memory[3]), number(memory[2]) or 0, width
            if access[2] == "s":
                return (Op("store", to or None, *place),)
            return (Op("load", "" if to is None else to, *place),)
        if name in ("lui", "auipc") and isinstance(last, int):
            upper = ((last + 0x80000 & 0xFFFFF) - 0x80000) << 12
            return (Op("offset", to, PC if name == "auipc" else 0, upper),)
        if name in ("mv", "li", "sext.w"):
            return (Op("add", to, last, 0),)
        if name in ("neg", "negw"):
            return (Op("sub", to, 0, last),)
        if (operation := _OPERATIONS.fullmatch(name)) and values[1:]:
            kind = {"sll": "shl", "srl": "shr"}.get(operation[1], operation[1])
            return (Op(kind, to, values[-2], last),)
        if re.fullmatch(r"sh\dadd", name):
            return Op("shl", SPARE, values[1], int(name[2])), Op("add", to, last, SPARE)
        if name.startswith("cm.push"):
            return (
                *([Op("mov", "s0", SP)] if "fp" in name else []),
                Op("store", "ra", SP, -self.word),
                Op("sub", SP, SP, to),
            )
        if name == "cm.pop":
            return (
                Op("add", SP, SP, to),
                Op("load", "ra", SP, -self.word, self.word),
                *forget(*_SAVED),
            )
        if name.startswith("cm.mv"):
            pairs = zip(("a0", "a1"), values, strict=True)
            return tuple(
                Op("mov", *(pair if name == "cm.mva01s" else pair[::-1])) for pair in pairs
            )
        return () if name.startswith(("fence", "sfence")) else forget(to)
