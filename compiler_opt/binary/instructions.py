"""What each instruction does to the stack pointer and to the flow of control.

Capstone decodes them. Frames are read from the code because no record of the compiler's covers
assembly and prebuilt libraries.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator

import capstone

from compiler_opt.llvm.objects import relocations

# A register that holds an address on the stack has this, less the depth, for its value.
STACK_TOP = 1 << 100


class Flow(enum.Enum):
    """A BRANCH may fall through, and a JUMP does not. One with no target is through a pointer."""

    CALL, BRANCH, JUMP, RETURN, TRAP, ADDRESS = range(6)


Step = tuple[Flow, int | None] | None
_NUMBER = re.compile(r"#?(-?(?:0x[0-9a-f]+|\d+))")
_ARM_CONDITION = "(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?"
_ARM_FLOW = re.compile(rf"(blx|bl|bx|b){_ARM_CONDITION}(?:ns)?(?:\.w)?")
_X86_RELATIVE = re.compile(r"\[rip ([+-]) (\w+)\]")
_X86_BASED = re.compile(r"\[(\w+)(?: ([+-]) (0x[0-9a-f]+|\d+))?\]")


def _number(text: str) -> int | None:
    return int(match[1], 0) if (match := _NUMBER.fullmatch(text)) else None


@functools.cache
def _decoder(architecture: int, mode: int) -> capstone.Cs:
    return capstone.Cs(architecture, mode)


class _Lowered(int):
    """An address on the stack, less an amount that is not known."""


class Machine:
    """Follows one function. `values` has the registers that hold a known number."""

    stack_pointer = "sp"
    return_address_bytes = 0  # What a call itself pushes.

    def __init__(self, word_bytes: int, code: bytes, address: int) -> None:
        self._word, self._code, self._address = word_bytes, code, address
        self.values = {self.stack_pointer: STACK_TOP}
        self.has_variable_frame = False

    @property
    def depth(self) -> int:
        return STACK_TOP - self.values[self.stack_pointer]

    @depth.setter
    def depth(self, depth: int) -> None:
        self.values[self.stack_pointer] = STACK_TOP - depth

    def decode(self, start: int, end: int, mode: str) -> Iterator[tuple[int, int, str, str]]:
        """(address, size, mnemonic, operands) between two offsets. `mode` is a mapping symbol's."""
        while start < end:
            rest = self._code[start:end]
            for row in self._decoder(mode).disasm_lite(rest, self._address + start):
                if self._is_misread(start):
                    break
                start += row[1]
                yield row
            if start < end:
                row = (self._address + start, *self._unknown(start, mode))
                start += row[1]
                yield row

    def step(self, address: int, size: int, mnemonic: str, operands: str) -> Step:
        """Updates `values`, and says where control goes if not simply on."""
        raise NotImplementedError

    def _decoder(self, mode: str) -> capstone.Cs:
        raise NotImplementedError

    def _is_misread(self, offset: int) -> bool:
        return False

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        """The size, mnemonic and operands of an instruction that Capstone does not know."""
        return 4, "", ""

    def _value(self, operand: str) -> int | None:
        return self.values[operand] if operand in self.values else _number(operand)

    def _set(self, register: str, value: int | None) -> None:
        if register != self.stack_pointer:
            self.values.pop(register, None)
            if value is not None:
                self.values[register] = value
        elif value is not None and abs(value - STACK_TOP) < 1 << 31:
            self.values[register] = int(value)
            self.has_variable_frame |= isinstance(value, _Lowered)

    def _compute(self, operation: str, register: str, first: str, second: int | None) -> None:
        value = self._value(first)
        kind = _Lowered if isinstance(value, _Lowered) or second is None else int
        if value is None or second is None:
            # An array of variable length moves the stack by an amount that counts as 0.
            value = value if value and value > STACK_TOP // 2 and operation == "sub" else None
        elif operation == "and":  # Aligning the stack takes at most the alignment.
            value = value - (second & -second) if value > STACK_TOP // 2 else None
        else:
            value = value + second if operation == "add" else value - second
        self._set(register, value and kind(value))


class _X86(Machine):
    def __init__(self, word_bytes: int, code: bytes, address: int) -> None:
        self.stack_pointer, self._frame = ("rsp", "rbp") if word_bytes == 8 else ("esp", "ebp")
        self.return_address_bytes = word_bytes
        super().__init__(word_bytes, code, address)

    def _decoder(self, mode: str) -> capstone.Cs:
        bits = capstone.CS_MODE_64 if self._word == 8 else capstone.CS_MODE_32
        return _decoder(capstone.CS_ARCH_X86, bits)

    def _is_misread(self, offset: int) -> bool:
        return self._code.startswith(b"\x67\x0f\xb9", offset)

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        if self._is_misread(offset):  # A sanitizer's trap, with or without its number.
            return 5 if self._code[offset + 3] & 0x40 else 4, "ud1", ""
        return 1, "", ""

    def step(self, address: int, size: int, mnemonic: str, operands: str) -> Step:
        mnemonic = mnemonic.rpartition(" ")[2]  # Without a prefix.
        first, _, second = operands.partition(", ")
        if mnemonic == "mov":
            self._set(first, self.values.get(second))
        elif mnemonic[:1] == "j" or mnemonic == "call":
            flow = {"call": Flow.CALL, "jmp": Flow.JUMP}.get(mnemonic, Flow.BRANCH)
            return flow, _number(operands)
        elif mnemonic in ("push", "pop"):
            self.depth += self._word if mnemonic == "push" else -self._word
        elif mnemonic in ("add", "sub", "and"):
            self._compute(mnemonic, first, first, _number(second))
        elif mnemonic == "lea":
            based = _X86_BASED.fullmatch(second)
            offset = int(based[2] + based[3], 0) if based and based[2] else 0
            self._compute("add", first, based[1] if based else "", offset)
            if relative := _X86_RELATIVE.fullmatch(second):
                return Flow.ADDRESS, address + size + int(relative[1] + relative[2], 0)
        elif mnemonic == "cmp" and (first, second) == ("rsp", "r11"):
            self._set(first, self.values.get(second))  # The end of a loop that probes a frame.
        elif mnemonic == "leave":
            self._compute("add", self.stack_pointer, self._frame, self._word)
        elif mnemonic in ("ret", "iretq", "iretd", "ud1"):
            return Flow.TRAP if mnemonic == "ud1" else Flow.RETURN, None
        return None


class _Arm(Machine):
    def _decoder(self, mode: str) -> capstone.Cs:
        thumb = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS
        return _decoder(capstone.CS_ARCH_ARM, capstone.CS_MODE_ARM if mode == "a" else thumb)

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        is_wide = mode == "a" or self._code[offset + 1 : offset + 2] >= b"\xe8"
        return 4 if is_wide else 2, "", ""

    def step(self, address: int, size: int, mnemonic: str, operands: str) -> Step:
        if flow := _ARM_FLOW.fullmatch(mnemonic):
            if flow[1] in ("bl", "blx"):
                return Flow.CALL, _number(operands)
            if operands == "lr":
                return None if flow[2] else (Flow.RETURN, None)
            return Flow.BRANCH if flow[2] else Flow.JUMP, _number(operands)
        mnemonic, parts = mnemonic.removesuffix(".w"), operands.split(", ")
        if mnemonic in ("cbz", "cbnz"):
            return Flow.BRANCH, _number(parts[1])
        if mnemonic in ("push", "vpush", "pop", "vpop") or parts[0] == "sp!":
            listed = operands.partition("{")[2].split(", ")
            count = sum(8 if name[0] == "d" else 4 for name in listed)
            self.depth += count if "push" in mnemonic or "stm" in mnemonic else -count
            return (Flow.RETURN, None) if listed[-1] == "pc}" else None
        self._write_back(operands)
        if parts[0] == "pc" or mnemonic in ("tbb", "tbh"):
            return (Flow.RETURN if "sp" in operands or "lr" in parts else Flow.JUMP), None
        if mnemonic == "udf":
            return Flow.TRAP, None
        return self._arithmetic(address, mnemonic, parts)

    def _write_back(self, operands: str) -> None:
        if "[sp" in operands and (match := re.search(r"\[sp(?:, (\S+)\]!|\], (\S+))$", operands)):
            self.depth -= _number(match[1] or match[2]) or 0

    def _arithmetic(self, address: int, mnemonic: str, parts: list[str]) -> Step:
        register = parts[0]
        if mnemonic in ("add", "adds", "addw", "sub", "subs", "subw", "adr"):
            if mnemonic == "adr" or parts[1] == "pc":
                offset = (_number(parts[-1]) or 0) * (-1 if mnemonic[:3] == "sub" else 1)
                return Flow.ADDRESS, (address + 4 & ~3) + offset & ~1
            self._compute(mnemonic[:3], register, parts[:3][-2], self._value(parts[-1]))
        elif mnemonic in ("mov", "movs", "movw"):
            self._set(register, self._value(parts[1]))
        elif mnemonic == "ldr" and parts[1] == "[pc":  # Thumb-1 keeps a large frame's size here.
            at = (address + 4 & ~3) + (_number(parts[2][:-1]) or 0) - self._address
            self._set(register, int.from_bytes(self._code[at : at + 4], "little", signed=True))
        elif mnemonic == "bfc" and parts[1] == "#0":
            self._compute("and", register, register, 1 << (_number(parts[2]) or 0))
        elif not mnemonic.startswith(("st", "cmp")):
            self._set(register, None)
        return None


class _AArch64(_Arm):
    def _decoder(self, mode: str) -> capstone.Cs:
        return _decoder(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        return 4, "", ""

    def step(self, address: int, size: int, mnemonic: str, operands: str) -> Step:
        parts = operands.split(", ")
        if mnemonic.startswith(("b.", "cb", "tbz", "tbnz")):
            return Flow.BRANCH, _number(parts[-1])
        if mnemonic in ("b", "br", "bl") or mnemonic.startswith(("blr", "bra")):
            return Flow.CALL if mnemonic[:2] == "bl" else Flow.JUMP, _number(operands)
        if mnemonic.startswith(("ret", "eret", "brk")):
            return Flow.TRAP if operands.startswith("#0x55") else Flow.RETURN, None
        if mnemonic == "adr":
            return Flow.ADDRESS, _number(parts[1])
        self._write_back(operands)
        if mnemonic in ("add", "sub", "and") and len(parts) > 2:
            amount = self._value(parts[2])
            amount = amount and (amount << 12 if parts[-1] == "lsl #12" else amount)
            self._compute(mnemonic, parts[0], parts[1], amount)
        elif mnemonic == "mov" or mnemonic == "cmp" and parts[0] == "sp":
            self._set(parts[0], self._value(parts[1]))
        elif not mnemonic.startswith(("st", "cmp")):
            self._set(parts[0], None)
        return None


class _RiscV(Machine):
    def _decoder(self, mode: str) -> capstone.Cs:
        bits = capstone.CS_MODE_RISCV64 if self._word == 8 else capstone.CS_MODE_RISCV32
        return _decoder(capstone.CS_ARCH_RISCV, bits | capstone.CS_MODE_RISCVC)

    def step(self, address: int, size: int, mnemonic: str, operands: str) -> Step:
        mnemonic, parts = mnemonic.removeprefix("c."), operands.split(", ")
        last = _number(parts[-1])
        if mnemonic in ("j", "jal") or mnemonic.startswith(
            ("beq", "bne", "blt", "bge", "ble", "bgt")
        ):
            flow = {"j": Flow.JUMP, "jal": Flow.CALL}.get(mnemonic, Flow.BRANCH)
            return flow, address + (last or 0)
        if mnemonic in ("ret", "mret", "sret") or mnemonic == "jr" and parts[0] in ("ra", "t0"):
            return Flow.RETURN, None
        if mnemonic in ("jr", "jalr"):
            base = self.values.pop(parts[-1] if last is None else parts[-2], None)
            flow = Flow.JUMP if mnemonic == "jr" or parts[0] == "zero" else Flow.CALL
            return flow, None if base is None else base + (last or 0)
        if mnemonic in ("lui", "auipc"):
            upper = ((last or 0) + 0x80000 & 0xFFFFF) - 0x80000 << 12
            self._set(parts[0], upper + address if mnemonic == "auipc" else upper)
        elif mnemonic.startswith(("add", "sub", "andi")):
            self._compute(mnemonic[:3], parts[0], parts[-2], self._value(parts[-1]))
        elif mnemonic in ("mv", "li"):
            self._set(parts[0], self._value(parts[1]))
        elif mnemonic == "cm.popret":
            return Flow.RETURN, None
        elif mnemonic not in ("sw", "sd", "swsp", "sdsp"):
            self._set(parts[0], None)
        return None

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        return 4 if self._code[offset] & 3 == 3 else 2, "", ""


class _RiscVWithPush(_RiscV):
    """The extension Zcmp, which Capstone takes for stores of doubles."""

    def _is_misread(self, offset: int) -> bool:
        return self._code[offset] & 3 == 2 and self._code[offset + 1] >> 5 == 5

    def _unknown(self, offset: int, mode: str) -> tuple[int, str, str]:
        if not self._is_misread(offset):
            return super()._unknown(offset, mode)
        low, high = self._code[offset : offset + 2]
        if high in (0xBC, 0xBE):
            return 2, "cm.popret", ""
        registers = 13 if low >> 4 == 15 else (low >> 4) - 3
        count = (registers * self._word + 15) // 16 * 16 + (low >> 2 & 3) * 16
        return 2, "addi", f"sp, sp, { {0xB8: -count, 0xBA: count}.get(high, 0) }"


def machine_for(number: int, attributes: bytes) -> type[Machine] | None:
    """By ELF's number for a little-endian machine, and the binary's section of attributes."""
    return {
        relocations.I386: _X86,
        relocations.X86_64: _X86,
        relocations.ARM: _Arm,
        relocations.AARCH64: _AArch64,
        relocations.RISCV: _RiscVWithPush if b"_zcmp" in attributes else _RiscV,
    }.get(number)
