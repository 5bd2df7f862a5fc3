"""x86-64 and i386."""

from __future__ import annotations

import re

import capstone

from compiler_opt.binary.machines import machine
from compiler_opt.binary.machines.machine import (
    ADDRESS,
    PC,
    SP,
    SPARE,
    TARGET,
    Effect,
    Flow,
    Op,
    Operand,
    forget,
)

_REGISTERS = ["ax", "cx", "dx", "bx", SP, "bp", "si", "di", *(f"r{n}" for n in range(8, 16))]
_WHOLE = {prefix + name: name for name in _REGISTERS[:8] for prefix in "re"} | {"rip": PC}
_WHOLE |= {name + suffix: name for name in _REGISTERS[8:] for suffix in ("", "d")}
_PARTS = {name + suffix: name for name in _REGISTERS[8:] for suffix in "wb"}
_PARTS |= {part: name for name in _REGISTERS[:4] for part in (name, name[0] + "l", name[0] + "h")}
_PARTS |= {part: name for name in _REGISTERS[4:8] for part in (name, name + "l")}
_MEMORY = re.compile(r"(?:(\w+) ptr )?(\w+:)?\[(.*)\]")
_WIDTHS = {"byte": 1, "word": 2, "dword": -4, "qword": 8}
_FLOWS = {
    **dict.fromkeys(("iret", "iretd", "iretq", "sysret", "sysretq", "sysexit"), Flow.EXIT),
    **dict.fromkeys(("int3", "hlt", "int", "syscall", "sysenter"), Flow.PAUSE),
    **dict.fromkeys((machine.UNDECODED, "retf", "retfq", "ljmp", "lcall"), Flow.UNKNOWN),
    "ud0": Flow.STOP,
    "ud2": Flow.STOP,
    "ud1": Flow.FAILED_CHECK,
}
_BRANCHES = {"call": Flow.CALL, "jmp": Flow.JUMP}
_ONLY_READS = re.compile(r"cmp|test|bt|prefetch.*|out|i?div|mul|wr[fg]sbase|incssp.")
# The registers that an instruction writes without naming them.
_ALSO_WRITES = [
    (re.compile(r"i?div|mul|cdq|cqo|cwde?|cbw|lahf|xgetbv|cmpxchg.*|rd(pmc|msr|pkru)"), "ax dx"),
    (re.compile(r"(movs|stos|lods|scas|cmps|ins|outs)[bwdq]"), "ax cx si di"),
    (re.compile(r"cpuid|rdtscp?"), "ax bx cx dx"),
    (re.compile(r"syscall|int|v?pcmp[ei]stri|xlatb|loop.*"), "ax cx r11"),
]
_VECTOR_PREFIXES = {0xC5: 2, 0xC4: 3, 0x62: 4}  # With their lengths.
_VECTOR_WITH_BYTE = (0x70, 0x71, 0x72, 0x73, 0xC2, 0xC4, 0xC5, 0xC6)  # Of the first opcode map.


class X86(machine.Machine):
    """`word` tells the two apart."""

    results = ("ax", "dx")

    def __init__(self, word: int) -> None:
        super().__init__(word)
        self.preserved = frozenset(("bx", "bp", *(_REGISTERS[12:] if word == 8 else ("si", "di"))))
        self.arguments = frozenset(_REGISTERS[:10]) - self.preserved

    def register(self, name: str) -> Operand:
        return _WHOLE.get(name) or _PARTS.get(name)

    def _decoder(self, mode: str) -> capstone.Cs:
        bits = capstone.CS_MODE_64 if self.word == 8 else capstone.CS_MODE_32
        return machine.decoder(capstone.CS_ARCH_X86, bits)

    def _is_misread(self, code: bytes, at: int, mode: str) -> bool:
        return code.startswith(b"\x67\x0f\xb9", at)

    def _decode_one(self, code: bytes, address: int, mode: str) -> tuple[int, str, str]:
        code = code.ljust(8, b"\0")
        if self._is_misread(code, 0, mode):  # A sanitizer's trap, with or without its number.
            return 5 if code[3] & 0x40 else 4, "ud1", ""
        if not (at := _VECTOR_PREFIXES.get(code[0])):
            return 1, machine.UNDECODED, ""
        # Capstone lacks much of AVX-512. None of it moves the stack or jumps.
        table, opcode, modrm = 1 if at == 2 else code[1] & 7, code[at], code[at + 1]
        form, has_index = modrm >> 6, modrm < 0xC0 and modrm & 7 == 4
        base = code[at + 2] & 7 if has_index else modrm & 7
        size = at + 2 + has_index + (4 if base == 5 else 0, 1, 4, 0)[form]
        size += table == 3 or table == 1 and opcode in _VECTOR_WITH_BYTE
        written = _REGISTERS[modrm >> 3 & 7 | (0 if code[1] & 0x80 else 8)]
        return size, "(vector)", "xmm0" if written == SP else f"{written}, xmm0"

    def _effect(self, mnemonic: str, operands: str) -> Effect:
        name, parts = mnemonic.rpartition(" ")[2], operands.split(", ")  # Without a prefix.
        if name == "nop" or name == "lea" and re.fullmatch(r"(e.i), \[\1( \+ eiz)?\]", operands):
            return machine.PADDING
        if name == "ret":
            pop = Op("load", TARGET, SP, 0, self.word), Op("add", SP, SP, self.word)
            return Effect(pop, Flow.RETURN, TARGET)
        if operands[:2] == "0x" and name in ("call", "jmp") or re.fullmatch("j[^m]+", name):
            return Effect((), _BRANCHES.get(name, Flow.BRANCH), int(operands, 0))
        ops: list[Op] = []
        places = [self._place(part, ops, name) for part in parts]
        for pattern, registers in _ALSO_WRITES:
            ops += forget(*registers.split()) if pattern.fullmatch(name) else ()
        if name in _FLOWS:
            return Effect(tuple(ops), _FLOWS[name])
        if name[0] == "j" or name in ("call", "xbegin") or name.startswith("loop"):
            flow = _BRANCHES.get(name, Flow.BRANCH)
            target = self._read(parts[0], places[0], TARGET, ops)
            return Effect(tuple(ops), flow, target)
        for value in filter(None, map(machine.number, parts)):
            ops += [Op("absolute", None, value)] if value > 0xFFF else []
        self._add_data_ops(name, parts, places, ops)
        return Effect(tuple(ops))

    def _add_data_ops(
        self, name: str, parts: list[str], places: list[Op | None], ops: list[Op]
    ) -> None:
        word, first, place = self.word, self.register(parts[0]), places[0]
        is_whole = parts[0] in _WHOLE
        if name.startswith(("push", "pop")) and name != "popcnt":
            size = word * (8 if name.endswith("al") else 1)
            if name.startswith("push"):
                value = self._read(parts[0], place, SPARE, ops)
                ops += Op("store", value, SP, -size), Op("sub", SP, SP, size)
            else:
                ops += Op("load", SPARE, SP, 0, word), Op("add", SP, SP, size)
                ops += [Op("mov", first, SPARE)] if first else []
                ops += forget(*{*_REGISTERS} - {SP}) if size > word else ()
        elif name == "enter":  # With a level, it copies the pointers of outer frames.
            size = word + int(parts[0], 0) + word * int(parts[1], 0)
            ops += Op("sub", "bp", SP, word), Op("sub", SP, SP, size)
        elif name == "leave":
            ops += Op("add", SP, "bp", word), Op("load", "bp", SP, -word, word)
        elif name == "cmp" and SP in (first, other := self.register(parts[1])):
            ops.append(Op("probe", None, other if first == SP else first))
        elif _ONLY_READS.fullmatch(name):
            ops += [each._replace(register=SPARE) for each in places if each]
        elif place:
            value = self._read(parts[-1], None, SPARE, ops) if name == "mov" else None
            ops.append(place._replace(name="store", register=value))
            ops += forget(self.register(parts[-1])) if name in ("xchg", "xadd") else ()
        elif name == "lea" and is_whole and places[1]:
            ops.append(Op("add", first, places[1].first, places[1].second))
        elif name in ("mov", "movabs", "movsxd", "movzx") and is_whole:
            ops.append(Op("mov", first, self._read(parts[1], places[1], SPARE, ops)))
        elif name in ("add", "sub", "and", "shl") and is_whole:
            ops.append(Op(name, first, first, self._read(parts[-1], places[-1], SPARE, ops)))
        else:
            ops += [each._replace(register=SPARE) for each in places if each]
            count = 2 if name in ("xchg", "xadd", "mulx") else 1
            ops += forget(*map(self.register, parts[:count]))
            ops += forget("ax", "dx") if name == "imul" and not parts[1:] else ()

    def _place(self, text: str, ops: list[Op], name: str) -> Op | None:
        """A load from an operand in memory. What works out its address goes to `ops`."""
        if not (memory := _MEMORY.search(text)):
            return None
        base: Operand = 0
        index, offset = None, 0
        for term in memory[3].replace("- ", "+ -").split(" + "):
            if (value := machine.number(term)) is not None:
                offset = value
            elif "*" in term or base:
                index = term
            else:
                base = self.register(term)
        if memory[2] in ("fs:", "gs:"):
            base = index = None
        if self.word == 8 and offset < 0 and base != PC:
            ops.append(Op("below", None, base, offset, bool(index)))
        if index and not base:
            ops.append(Op("offset", ADDRESS, None, offset))
            base, offset = ADDRESS, 0
        elif index:  # Without a scale, either may be the base.
            ops.append(Op("offset", ADDRESS, base, self.register(index)))
            if "*" in index:
                ops[-1:] = forget(ADDRESS) + (Op("offset", ADDRESS, base, ADDRESS),)
            base = ADDRESS
        return Op("load", SPARE, base, offset, _WIDTHS.get(memory[1], 0))

    def _read(self, text: str, place: Op | None, into: str, ops: list[Op]) -> Operand:
        if place:
            ops.append(place._replace(register=into))
            return into
        return None if text in _PARTS else self.operand(text)
