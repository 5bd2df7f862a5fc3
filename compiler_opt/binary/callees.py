"""What the reading of one function must know of the places that it calls or jumps to."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.code import Code, Row
from compiler_opt.binary.machines.machine import SP, Flow, Operand
from compiler_opt.binary.values import Entry, Link, Stack, State, Value

# An address, a symbol of a shared library, or None through a pointer.
Target = int | str | None
_VENEER = re.compile(
    r"__\w+?Thunk_.*|__.+_(veneer|from_thumb|from_arm)|__CortexA\w+_[0-9A-F]+", re.S
)
_PART = re.compile(r"(.+)\.(cold|eh|__part\.\d+)", re.S)
_PART_OR_FUNCTION = re.compile(r".+\.cold\.\d+", re.S)
_SAVES = re.compile(r"__riscv_(save|restore)_(\d+)")
_SWITCH_WIDTHS = {"uqi": 1, "sqi": -1, "uhi": 2, "shi": -2, "si": -4}
_MOST_VENEERS = 4  # On the way to one function.


class _Read(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def calls(self) -> Mapping[Any, int]: ...
    @property
    def has_return(self) -> bool: ...
    @property
    def problem(self) -> str: ...


class _Ends(NamedTuple):
    """How a function can end, and in what state, as a glance at its instructions shows."""

    has_return: bool
    may_leave: bool
    popped: int  # Bytes of its arguments.
    written: frozenset[Operand] | None  # Its registers, unless it runs other code.


def is_veneer(atom: Atom) -> bool:
    """Whether the linker made it, to pass a call on."""
    return bool(_VENEER.fullmatch(atom.symbol))


def is_fragment(atom: Atom) -> bool:
    """Whether code is no function, and so counts only for those that run it."""
    is_part = _PART.fullmatch(atom.symbol) or _PART_OR_FUNCTION.fullmatch(atom.symbol)
    return bool(is_part or _SAVES.fullmatch(atom.symbol)) or is_veneer(atom)


class Callees:
    """`read` gives the frame of the code at an address in an atom."""

    def __init__(self, code: Code, read: Callable[[Atom, int], _Read]) -> None:
        self._code, self._image, self._read = code, code.image, read
        self.mask = ~1 if code.is_arm else -1  # Takes the bit for Thumb from an address.
        self._saved: dict[Value, int] = {}
        for symbol in self._image.symbols:
            if saves := _SAVES.fullmatch(symbol.name):
                size = ((int(saves[2]) + 1) * code.machine.word + 15) // 16 * 16
                size = size if saves[1] == "save" else 0
                self._saved[symbol.value] = max(self._saved.get(symbol.value, 0), size)
        self._parts = collections.defaultdict(list)
        for atom in self._image.atoms:
            if atom.is_code and (part := _PART.fullmatch(atom.symbol)):
                self._parts[part[1]].append(atom)
        self._veneers: dict[tuple[Atom, int], tuple[Target, int]] = {}
        self._nesting = 0
        self._ends = functools.cache(self._find_ends)

    def state_at_entry(self, atom: Atom) -> State:
        state: State = {SP: Stack(0), self._code.machine.link or 0: Link.CALLER}
        if atom.is_outlined:
            state["t0"] = Link.CALLER  # RISC-V calls these by its other link register.
        elif atom.source.output.startswith((".plt", ".iplt")):  # i386's find their slots by it.
            table = self._image.outputs.get(".got.plt") or self._image.outputs.get(".got")
            state |= {"bx": table.address} if table else {}
        return state

    def starting_at(self, target: Value, user: Atom) -> Atom | None:
        """The one function that does."""
        holders = self._image.holders(target, user) if isinstance(target, int) else []
        is_start = len(holders) == 1 and holders[0].is_code and holders[0].address == target
        return holders[0] if is_start else None

    def parts_of(self, atom: Atom) -> list[Atom]:
        """Those that are known by name to have a function's unlikely blocks."""
        is_unique = len(self._image.named.get(atom.name, ())) == 1
        names = sorted({atom.symbol, *atom.names}) if is_unique else []
        return [part for name in names for part in self._parts.get(name, ())]

    def part_at(self, address: int, user: Atom) -> Atom | None:
        holders = (each for each in self._image.holders(address, user) if each.is_code)
        prefixes = tuple(f"{name}." for name in user.names)
        own = (each for each in holders if each.symbol.startswith(prefixes))
        return next(filter(is_fragment, own), None)

    def saved_bytes(self, target: Value) -> int | None:
        """What a routine of RISC-V's for saving registers adds to its caller's frame.

        For one that restores them and returns, it is 0.
        """
        return self._saved.get(target)

    def is_inline(self, atom: Atom) -> bool:
        """Whether it is a straight run of instructions that keeps to no calling convention."""
        return atom.is_outlined or ".get_pc_thunk." in atom.symbol

    def calls_seen_in(self, atom: Atom) -> set[int]:
        """The places of the calls whose targets a function itself shows."""
        calls = self._read(atom, atom.address).calls
        return {call.start for call in calls if call.target is not None}

    def table_after(self, callee: Atom, call: Row) -> Entry | None:
        """For Thumb-1, gcc makes a switch of a call that is followed by its table."""
        prefix, _, kind = callee.symbol.rpartition("_")
        if prefix != "__gnu_thumb1_case" or kind not in _SWITCH_WIDTHS:
            return None
        table = call.end + 2 & ~3 if kind == "si" else call.end
        return Entry(table, _SWITCH_WIDTHS[kind], int(kind != "si"), table)

    def runs_on(self, atom: Atom) -> bool:
        """Whether what follows a function may have been written to follow it."""
        after = self._image.holders(atom.address + atom.size, atom)
        if not after or after[0].source.output != atom.source.output:
            return False
        if self._code.mode(atom.source.output, atom.address + atom.size) == "d":
            return False
        if not self._image.has_link:
            return after[0].is_code or not after[0].symbol
        is_in_section = after[0].address < atom.source.address + atom.source.size
        return (
            is_in_section
            or atom.kind in ("init", "fini")
            or atom.has_own_section
            and after[0].is_code
            and after[0].source.name == atom.source.name
            and not after[0].symbol
        )

    def behind(self, target: Value, user: Atom, *, is_certain: bool = True) -> tuple[Target, int]:
        """Where a call ends up, past the linker's veneers and PLT, and the stack that those borrow.

        Unless `is_certain`, a number that is the address of no code is taken for a pointer.
        """
        if not isinstance(target, int):
            return target if isinstance(target, str) else None, 0
        holders = self._image.holders(target, user)
        if not any(self._code.is_executable(each) for each in holders):
            return target if is_certain or not target else None, 0
        holder = holders[0]
        if holders[1:] or holder.is_code and not is_veneer(holder) or self._nesting > _MOST_VENEERS:
            return target, 0
        if (holder, target) not in self._veneers:
            self._veneers[holder, target] = target, 0
            self._nesting += 1
            frame = self._read(holder, target)
            self._nesting -= 1
            if len(frame.calls) == 1 and not frame.has_return and not frame.problem:
                ((call, depth),) = frame.calls.items()
                if call.is_tail and not depth:
                    self._veneers[holder, target] = call.target, frame.size
        return self._veneers[holder, target]

    def has_return(self, atom: Atom) -> bool:
        return self._ends(atom).has_return

    def may_return(self, atom: Atom) -> bool:
        return self._ends(atom).has_return or self._ends(atom).may_leave

    def spares(self, atom: Atom, register: str) -> bool:
        """Whether a function is sure to leave a register alone."""
        return (written := self._ends(atom).written) is not None and register not in written

    def popped_by(self, atom: Atom) -> int:
        """Only on i386 does a callee pop arguments."""
        return self._ends(atom).popped if self._code.machine.pushed_by_call == 4 else 0

    def _find_ends(self, atom: Atom) -> _Ends:
        listing = self._code.listing(atom)
        rows = [row for row in listing.rows.values() if not row.effect.is_padding]
        returns = [row for row in rows if row.effect.flow in (Flow.RETURN, Flow.EXIT)]
        jumps = (row for row in rows if row.effect.flow in (Flow.JUMP, Flow.BRANCH, Flow.UNKNOWN))
        may_leave = any(row.effect.target not in listing.rows for row in jumps)
        may_leave |= not rows or rows[-1].effect.flow in (Flow.NEXT, Flow.BRANCH)
        popped = (int(row.operands or "0", 0) for row in returns if not self._code.machine.link)
        written = frozenset(op.register for row in rows for op in row.effect.ops)
        is_leaf = not may_leave and all(r.effect.flow not in (Flow.CALL, Flow.PAUSE) for r in rows)
        return _Ends(bool(returns), may_leave, min(popped, default=0), written if is_leaf else None)
