"""Runs instructions on what is known of the registers, and notes what they do to the stack."""

from __future__ import annotations

from compiler_opt.binary import values
from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.code import Code, Row
from compiler_opt.binary.machines.machine import ALIGNED_PC, PC, SP, Flow, Op, Operand
from compiler_opt.binary.values import Entry, Guess, Link, Slack, Stack, State, Value

PROBED = "probed"  # In a state: what the stack pointer was last compared with.
MOVES_STACK = "moves the stack pointer by an unknown amount"
_HALF_SET = "half set"  # The place just after the upper half of a new stack's address.
_RED_ZONE = 128
_MOST_COUNTED = 0xFFF


def stack_pointer(state: State) -> Stack:
    value = state[SP]
    assert isinstance(value, Stack)
    return value


class Execution:
    """For one function. `addresses` has what each instruction names, and `problem` the first thing
    that could not be followed."""

    def __init__(self, code: Code, atom: Atom) -> None:
        self._code, self._atom, self._mask = code, atom, code.machine.mask
        self.deepest = self.deepest_below = 0  # Of the stack pointer, and of what lies below it.
        self.is_variable, self.problem = False, ""
        self._named, self._varying = set[tuple[int, int]](), set[int]()

    @property
    def addresses(self) -> set[tuple[int, int]]:
        """Less the first values of a loop's counter, which at address 0 look like addresses."""
        return {(at, to) for at, to in self._named if to > _MOST_COUNTED or at not in self._varying}

    def give_up(self, row: Row, why: str) -> None:
        self.problem = self.problem or f"{row} {why}"

    def value(self, operand: Operand, row: Row, state: State) -> Value:
        if operand is None or isinstance(operand, int):
            return operand and operand & self._mask
        if operand == PC or operand == ALIGNED_PC:
            return row.pc if operand == PC else row.pc & ~3
        return state.get(operand)

    def run(self, row: Row, state: State) -> None:
        for op in row.effect.ops:
            name, first = op.name, self.value(op.first, row, state)
            if name == "mov":
                result = first
            elif name == "load":
                result = self._load(op, first, row)
                if isinstance(first, Stack):
                    result = self._from_stack(op, first, state)
            elif name in values.ARITHMETIC:
                second, is_immediate = self.value(op.second, row, state), type(op.second) is int
                result = values.compute(name, first, second, self._mask, is_immediate=is_immediate)
                if result and name in ("add", "or") and (is_immediate or type(result) is int):
                    self._note(result, 0, row)
                elif result is None:
                    self._varying.add(row.address)
            else:
                self._other(op, first, row, state)
                continue
            if op.register == SP:
                self.move_stack(result, row, state, is_half=name == "offset")
            elif result is None:
                state.pop(op.register, None)  # type: ignore[arg-type]
            elif op.register:
                state[op.register] = result

    def move_stack(self, to: Value, row: Row, state: State, *, is_half: bool = False) -> None:
        if state.pop(_HALF_SET, None) == row.address:
            return
        if isinstance(to, Stack):
            state[SP], self.deepest = to, max(self.deepest, to.depth)
            self.is_variable |= to.slack is Slack.VARIABLE
        elif not isinstance(to, int):
            self.give_up(row, MOVES_STACK)
            state[SP] = Stack(stack_pointer(state).depth, Slack.AT_MOST)
        elif is_half:  # Start-up code sets up a stack, which counts on from the present depth.
            state[_HALF_SET] = row.end

    def _note(self, base: Value, offset: int, row: Row) -> int | None:
        if (address := values.number_of(base)) is None:
            return None
        address = address + offset & self._mask
        # A call through the linker's table of addresses takes none.
        if row.effect.flow is Flow.NEXT or not self._code.is_slot(address):
            self._named.add((row.address, address))
        return address

    def _load(self, op: Op, base: Value, row: Row) -> Value:
        base = Guess(base.offset) if isinstance(base, Entry) and base.offset else base
        address = self._note(base, int(op.second or 0), row)
        if address is None:
            return Link.RESTORED if op.register == self._code.machine.link else None
        if isinstance(base, Guess):
            return Entry(address, op.width) if op.width else None
        value = self._code.read(address, op.width, self._atom, may_vary=False)
        return Link.RESTORED if value is None and op.register == self._code.machine.link else value

    def _from_stack(self, op: Op, base: Stack, state: State) -> Value:
        """A callee may have written to the word, so a number there is no longer certain."""
        if base.slack:
            return Link.RESTORED if op.register == self._code.machine.link else None
        value = state.get(base.depth - int(op.second or 0))
        return Guess(value) if isinstance(value, int) else None if type(value) is str else value

    def _other(self, op: Op, first: Value, row: Row, state: State) -> None:
        offset = int(op.second or 0)
        if op.name == "store" and isinstance(first, Stack) and not first.slack:
            if (value := self.value(op.register, row, state)) is None:
                state.pop(first.depth - offset, None)
            else:
                state[first.depth - offset] = value
        elif op.name == "store" or op.name == "absolute" and self._code.is_fixed:
            self._note(first, offset, row)
        elif op.name == "below" and isinstance(first, Stack):
            depth = stack_pointer(state).depth
            if (below := first.depth - offset - depth) > 0:  # An index may be negative.
                below = _RED_ZONE if op.width else min(below, _RED_ZONE)
                self.deepest_below = max(self.deepest_below, depth + below)
        elif op.name == "probe" and isinstance(first, Stack):
            state[PROBED] = first
        elif op.name == "signed" and isinstance(entry := state.get(str(op.register)), Entry):
            state[str(op.register)] = entry._replace(width=-abs(entry.width))
