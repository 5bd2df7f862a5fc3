"""The few operations into which every processor's instructions are translated."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import capstone

# Every machine has these registers. The last three last for one instruction.
SP, PC, ALIGNED_PC, TARGET, ADDRESS, SPARE = "sp", "pc", "pc & ~3", "target", "address", "spare"
UNDECODED = "(undecoded)"
Operand = str | int | None  # A register, a number, or something that is not followed.
Text = tuple[int, int, str, str]  # An instruction's address, size, mnemonic and operands.
# A Cortex-M has no such instruction, since its hardware saves what a call may change.
RETURNS_FROM_TRAP = re.compile(r"[msu]ret|mnret|eret|iret|rfe|subs(\.w)? pc, lr|movs pc, lr")
_NUMBER = re.compile(r"#?(-?(?:0x[0-9a-f]+|\d+))")


class Flow(enum.Enum):
    """Where control goes after an instruction."""

    NEXT = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()  # To its target, or to the next.
    RETURN = enum.auto()  # A jump of the kind that returns, unless its target says otherwise.
    EXIT = enum.auto()  # A return for certain, as from an interrupt.
    PAUSE = enum.auto()  # A breakpoint or a system call, which may not come back.
    STOP = enum.auto()
    FAILED_CHECK = enum.auto()  # The trap of a sanitizer or of CFI.
    UNKNOWN = enum.auto()


class Op(NamedTuple):
    """One step of an instruction. By `name`:

    mov, add, sub, and, or, xor, shl, shr: `register` = `first` with `second`.
    offset: as add, but the sum is only a part of an address, and so refers to nothing.
    load, store: `register` and the `width` bytes at `first` + `second`. Signed if that is negative.
    signed: says that `register` is taken as signed.
    absolute: `first` is an address, if the binary is not moved when it is loaded.
    below: the code may use the stack at `first` + `second`. With a `width`, an index is added.
    probe: the stack pointer is compared with `first`, as at the end of a loop that probes a frame.
    """

    name: str
    register: Operand
    first: Operand = None
    second: Operand = 0
    width: int = 0


class Effect(NamedTuple):
    """What an instruction does. One that has a `condition` may be skipped."""

    ops: tuple[Op, ...] = ()
    flow: Flow = Flow.NEXT
    target: Operand = None
    condition: str = ""
    sets_flags: bool = False
    is_padding: bool = False


PADDING = Effect(is_padding=True)


def number(text: str) -> int | None:
    return int(match[1], 0) if (match := _NUMBER.fullmatch(text)) else None


def forget(*registers: Operand) -> tuple[Op, ...]:
    """For what writes to some registers in a way that is not followed."""
    return tuple(Op("mov", register) for register in registers if isinstance(register, str))


@functools.cache
def decoder(architecture: int, mode: int) -> capstone.Cs:
    return capstone.Cs(architecture, mode)


class Machine:
    """A processor with its calling convention. Capstone decodes its instructions."""

    link: str | None = None  # The register with the return address, unless a call pushes that.
    preserved: frozenset[str] = frozenset()  # By a call.
    arguments: frozenset[str] = frozenset()  # The registers that pass values, in or out.
    results: tuple[str, ...] = ()
    pc_ahead: dict[str, int] = {}  # By mode: how far past an instruction its `pc` reads.
    has_relative_branches = False  # Whether Capstone gives their targets as offsets.

    def __init__(self, word: int) -> None:
        self.word, self.mask = word, (1 << 8 * word) - 1
        self.pushed_by_call = 0 if self.link else word
        self.effect = functools.lru_cache(1 << 16)(self._effect)

    def decode(self, code: bytes, address: int, mode: str) -> Iterator[Text]:
        """`mode` is the letter of a mapping symbol."""
        at = 0
        while at < len(code):
            for text in self._decoder(mode).disasm_lite(code[at:], address + at):
                if self._is_misread(code, at, mode):
                    break
                at += text[1]
                yield text
            if at < len(code):
                size, mnemonic, operands = self._decode_one(code[at : at + 15], address + at, mode)
                yield address + at, size, mnemonic, operands
                at += size

    def register(self, name: str) -> Operand:
        """The one name of a register, whichever part of it is meant."""
        return name

    def operand(self, text: str) -> Operand:
        return self.register(text) if (value := number(text)) is None else value

    def _decoder(self, mode: str) -> capstone.Cs:
        raise NotImplementedError

    def _is_misread(self, code: bytes, at: int, mode: str) -> bool:
        """Whether Capstone takes an instruction for another."""
        return False

    def _decode_one(self, code: bytes, address: int, mode: str) -> tuple[int, str, str]:
        """The size, mnemonic and operands of an instruction that Capstone lacks or misreads."""
        return 4, UNDECODED, ""

    def _effect(self, mnemonic: str, operands: str) -> Effect:
        raise NotImplementedError
