"""Follows every way through a function, for its frame and its stack's depth at each call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from compiler_opt.binary import values
from compiler_opt.binary.atoms import Atom
from compiler_opt.binary.callees import Callees, Target
from compiler_opt.binary.code import Code, Listing, Row
from compiler_opt.binary.execution import PROBED, Execution, stack_pointer
from compiler_opt.binary.machines.machine import SP, TARGET, Flow
from compiler_opt.binary.values import Entry, Guess, Link, Stack, State, Value
from compiler_opt.binary.ways import Doubt, Ways

_PROBING_BYTES = 24  # The most that a loop which probes a frame has.
_MOST_CASES = 4096
_FAR_BYTES = 1500  # In a longer function of Thumb-1, `bl` may be a jump that `b` cannot reach.


class Call(NamedTuple):
    """A call or a tail call, by the instruction from `start` to `end`."""

    start: int
    end: int
    target: Target
    is_tail: bool


class Frame(NamedTuple):
    """`calls` has the depth at each. If there is a `problem`, the figures may be too small."""

    size: int
    calls: dict[Call, int]
    addresses: set[tuple[int, int]]  # Each that an instruction names, after the instruction's own.
    only_called: set[int]  # Those that it loads to call, and lets nothing else have.
    parts: list[Atom]  # Those to which the compiler moved some of its blocks.
    is_variable: bool
    has_trap: bool
    has_return: bool
    problem: str


def read(code: Code, callees: Callees, atom: Atom, start: int) -> Frame:
    """Of the code that is entered at `start`, which lies in `atom`."""
    walk = _Walk(code, callees, atom, start)
    if walk.called_constants:
        # Only then does it matter where a constant goes, and every way by which it might change.
        walk = _Walk(code, callees, atom, start, walk.called_constants, walk.table_targets)
    run, is_leaf = walk.execution, all(call.is_tail for call in walk.calls)
    return Frame(
        max(run.deepest, run.deepest_below if is_leaf else 0),
        walk.calls,
        run.addresses,
        {address & callees.mask for address in walk.called_constants - walk.escaped},
        walk.atoms[1:],
        run.is_variable,
        walk.has_trap,
        walk.has_return,
        run.problem,
    )


class _Walk:
    """One reading of a function. Where the `watched` constants go is noted in `escaped`."""

    def __init__(
        self,
        code: Code,
        callees: Callees,
        atom: Atom,
        start: int,
        watched: Set[int] = frozenset(),
        table_targets: Set[int] = frozenset(),
    ) -> None:
        self._code, self._callees, self._machine = code, callees, code.machine
        self._atom, self._start, self._watched = atom, start, watched
        self._is_whole = atom.is_code and start == atom.address  # Else its end is not known.
        self.execution, self.has_trap, self.has_return = Execution(code, atom), False, False
        self.calls: dict[Call, int] = {}
        self.called_constants, self.escaped, self.table_targets = set[int](), set[int](), set[int]()
        self.atoms: list[Atom] = []
        self._listings: list[Listing] = []
        self._rows: dict[int, Row] = {}
        self._stops, self._blocks = {start, *table_targets}, set[int]()
        self._add_part(atom)
        for part in callees.parts_of(atom) if self._is_whole else ():
            self._add_part(part)
        self._ways, self._visited = Ways(self._stops, watched), set[int]()
        self._cases: dict[int, list[int]] = {}  # Of each jump that was seen to be a switch.
        self._at_deepest_call: State | None = None
        self._ways.enter(start, callees.state_at_entry(atom))
        self._finish()
        self._add_unreached()
        self.execution.is_variable |= self._ways.has_growing_loop
        self.escaped |= self._ways.lost

    def _add_part(self, atom: Atom) -> None:
        listing = self._code.listing(atom)
        # No ways meet in a stub of the PLT, and there may be thousands of them in one atom.
        self._stops |= set() if atom.source.output.startswith(".plt") else listing.stops
        self.atoms.append(atom)
        self._listings.append(listing)
        if self.atoms[1:]:
            self._rows, self._blocks = self._rows | listing.rows, self._blocks | listing.blocks
        else:
            self._rows, self._blocks = listing.rows, listing.blocks

    def _holder(self, address: int) -> Atom | None:
        return next((a for a in self.atoms if 0 <= address - a.address < a.size), None)

    def _finish(self) -> None:
        for address, state in self._ways:
            self._run(address, state)

    def _add_unreached(self) -> None:
        """Such a block handles an exception of one of the calls, or is entered from elsewhere."""
        self._ways.is_guessing = True
        for address in sorted(self._blocks) if self._is_whole else ():
            if address not in self._visited:
                state = self._at_deepest_call or self._callees.state_at_entry(self._atom)
                guessed: State = {
                    k: Guess(v) if isinstance(v, int) else v for k, v in state.items()
                }
                self._ways.enter(address, guessed)
                self._finish()

    def _run(self, address: int, state: State) -> None:
        """To the next place where ways may meet."""
        condition = ""
        if not (row := self._rows.get(address)) and (holder := self._holder(address)):
            row = self._code.row_at(holder, address)
        if not row:
            self.execution.problem = self.execution.problem or f"there is data at {address:#x}"
        while row:
            effect = row.effect
            self._visited.add(row.address)
            if effect.condition and effect.condition != condition:
                self._go_on(self._last_under(row), dict(state))
            condition = "" if effect.sets_flags or effect.flow is Flow.CALL else effect.condition
            self._execute(row, state)
            if effect.flow is not Flow.NEXT and not self._follow(row, state):
                return
            if row.end not in self._rows or row.end in self._stops:
                self._go_on(row, state)
                return
            row = self._rows[row.end]

    def _last_under(self, row: Row) -> Row:
        """Of a run of instructions that have one condition, and so all run or none."""
        while not row.effect.sets_flags and row.effect.flow is Flow.NEXT:
            following = self._rows.get(row.end)
            if not following or following.effect.condition != row.effect.condition:
                break
            if row.end in self._stops:
                break
            row = following
        return row

    def _go_on(self, row: Row, state: State) -> None:
        """To the next instruction, which may be the next function's."""
        if row.end in self._rows:
            self._ways.enter(row.end, state)
        elif self._ways.is_guessing or row.effect.flow is Flow.UNKNOWN:
            return
        elif self._holder(row.end):
            self.execution.give_up(row, "runs on into data")
        elif self._callees.runs_on(self._holder(row.address) or self._atom):
            self._call(row, row.end, state, is_tail=True)

    def _execute(self, row: Row, state: State) -> None:
        if self._watched:
            self._watch(row, state)
        if row.effect.ops:
            self.execution.run(row, state)

    def _watch(self, row: Row, state: State) -> None:
        """Notes the watched constants that an instruction does anything with but copy or call."""
        effect, machine = row.effect, self._machine
        read: set[object] = {op.register for op in effect.ops if op.name == "store"}
        read |= {x for op in effect.ops if op.name != "mov" for x in (op.first, op.second)}
        if effect.flow is Flow.NEXT:
            named = set(map(machine.register, re.findall(r"\w+", row.operands)))
            read |= named - {x for op in effect.ops for x in (op.register, op.first)}
        elif effect.flow is Flow.CALL or effect.target not in self._rows:
            read |= machine.arguments - {effect.target}
        held = (values.number_of(state.get(each)) for each in read if isinstance(each, str))
        self.escaped |= self._watched & {*held}

    def _follow(self, row: Row, state: State) -> bool:
        """Returns whether control simply goes on to the next instruction."""
        flow, target = row.effect.flow, self._target(row, state)
        if flow is Flow.CALL:
            return self._after_call(row, target, state)
        if flow is Flow.BRANCH:
            probed = state.pop(PROBED, None)
            is_loop = isinstance(target, int) and 0 < row.address - target <= _PROBING_BYTES
            if probed and is_loop and row.mnemonic.endswith("ne") and target in self._visited:
                self.execution.move_stack(probed, row, state)  # Where that loop ends.
            else:
                self._jump(row, target, dict(state))
            return True
        if flow is Flow.JUMP:
            self._jump(row, target, state)
        elif flow is Flow.RETURN:
            self._return(row, target, state)
        elif flow is Flow.PAUSE:
            self._resume(row, state)
        elif flow is Flow.UNKNOWN and (self._cases or not self._ways.is_guessing):
            self.execution.give_up(row, "is not an instruction that is known")
        self.has_return |= flow in (Flow.EXIT, Flow.UNKNOWN)
        self.has_trap |= flow is Flow.FAILED_CHECK
        return flow is Flow.UNKNOWN and bool(self._machine.link)  # x86 does not tell its length.

    def _target(self, row: Row, state: State) -> Value:
        operand = row.effect.target
        target = self.execution.value(operand, row, state)
        if not isinstance(target, int):
            return target
        if isinstance(operand, str) and operand != TARGET and row.effect.flow is not Flow.RETURN:
            self.called_constants.add(target)
        return target & self._callees.mask

    def _call(self, row: Row, target: Value, state: State, *, is_tail: bool) -> None:
        depth = stack_pointer(state).depth + (0 if is_tail else self._machine.pushed_by_call)
        is_certain = not isinstance(row.effect.target, str) or row.effect.flow is Flow.NEXT
        final, borrowed = self._callees.behind(target, self._atom, is_certain=is_certain)
        self.execution.deepest = max(self.execution.deepest, depth + borrowed if borrowed else 0)
        call = Call(row.address, row.end, final, is_tail)
        self.calls[call] = max(self.calls.get(call, depth), depth)

    def _after_call(self, row: Row, target: Value, state: State) -> bool:
        machine, callees, run = self._machine, self._callees, self.execution
        depth, slack = stack_pointer(state)
        if isinstance(target, int) and self._holder(target) and target != self._start:
            if target == row.end and not machine.link:  # i386 finds its own address so.
                state[depth + machine.word] = target
                run.move_stack(Stack(depth + machine.word, slack), row, state)
            if row.address - 4 <= target <= row.end:  # Or a linker took out a weak symbol's call.
                return self._resume(row, state)
            if self._code.is_arm and self._is_whole and self._atom.size > _FAR_BYTES:
                self._ways.enter(target, state)
                return self._resume(row, state)
        callee = callees.starting_at(callees.behind(target, self._atom)[0], self._atom)
        if saved := callees.saved_bytes(target):
            run.move_stack(Stack(depth + saved, slack), row, state)
            return True
        self._call(row, target, state, is_tail=False)
        if callee and callees.is_inline(callee):
            self._run_inline(row, callee, state, is_tail=False)
            return self._resume(row, state)
        if callee and (table := callees.table_after(callee, row)):
            self._switch(row, table, state)
            return False
        self._forget_unsaved(state, callee)
        if not self._at_deepest_call or depth > stack_pointer(self._at_deepest_call).depth:
            self._at_deepest_call = self._at_deepest_call if self._ways.is_guessing else dict(state)
        if callee and (popped := callees.popped_by(callee)):
            state[SP] = Stack(depth - popped, slack)
        return self._resume(row, state, callee)

    def _forget_unsaved(self, state: State, callee: Atom | None = None) -> None:
        """gcc goes on using any register that it knows a callee to leave alone."""
        machine = self._machine
        for key in [k for k in state if isinstance(k, str) and k != SP]:
            value = state[key] if key in machine.preserved else state.pop(key)
            if callee and key not in state and key != machine.results[0]:
                number = values.number_of(value) or 0
                if isinstance(value, Stack):
                    state[key] = value
                elif number > 0xFF and number not in self._watched and key not in machine.results:
                    state[key] = value if self._callees.spares(callee, key) else Guess(number)
        if self._machine.link:
            state[self._machine.link] = Link.CALLER

    def _resume(self, row: Row, state: State, callee: Atom | None = None) -> bool:
        """After what may not come back. Returns whether control simply goes on."""
        address = row.end
        while address in self._rows and self._rows[address].effect.is_padding:
            if address in self._stops:
                break
            address = self._rows[address].end
        if address in self._rows and address not in self._stops:
            return True
        if callee and not self._callees.may_return(callee):
            return False
        # With a frame pointer, ways may rightly meet at different depths.
        has_frame_pointer = any(isinstance(state.get(r), Stack) for r in self._machine.preserved)
        returns = callee is not None and self._callees.has_return(callee)
        if (
            address in self._rows
            and returns
            and has_frame_pointer
            and self._machine.pushed_by_call != 4
        ):
            self._ways.enter(address, state)
        elif address in self._rows:
            self._ways.doubt(Doubt.AFTER_CALL, address, state)
        elif returns and not stack_pointer(state).depth and not self._holder(address):
            self._go_on(row._replace(end=address), state)
        return False

    def _run_inline(self, call: Row, callee: Atom, state: State, *, is_tail: bool) -> None:
        """A run of instructions that functions share works on its caller's registers."""
        machine, run, before = self._machine, self.execution, stack_pointer(state)
        deepest, resolved = run.deepest, self._callees.calls_seen_in(callee)
        if not is_tail and not machine.link:
            state[SP] = Stack(before.depth + machine.word, before.slack)
            state[before.depth + machine.word] = call.end
        elif not is_tail and machine.link:
            state[machine.link] = state["t0"] = Link.CALLER  # RISC-V calls these by t0.
        for row in self._code.listing(callee).rows.values():
            self._execute(row, state)
            if (flow := row.effect.flow) is Flow.UNKNOWN:
                run.give_up(row, "is not an instruction that is known")
            elif flow in (Flow.CALL, Flow.JUMP):
                target = self._target(row, state)
                inner = self._callees.starting_at(target, callee)
                if target is Link.CALLER:
                    break
                if row.address not in resolved:
                    self._call(row, target, state, is_tail=flow is Flow.JUMP)
                if inner and inner is not callee and self._callees.is_inline(inner):
                    self._run_inline(row, inner, state, is_tail=flow is Flow.JUMP)
                else:
                    self._forget_unsaved(state)
            if flow in (Flow.JUMP, Flow.RETURN, Flow.EXIT):
                break
        # Its own frame counts as a callee's. On RISC-V it may also build or drop its caller's.
        state[SP] = state[SP] if machine.link else before
        run.deepest = max(deepest, stack_pointer(state).depth)
        if not callee.is_outlined:  # It hands back the address after the call.
            state |= {k: call.end for k, value in state.items() if value == Guess(call.end)}

    def _jump(self, row: Row, target: Value, state: State) -> None:
        depth, is_direct = stack_pointer(state).depth, isinstance(row.effect.target, int)
        if isinstance(target, Link) and target is Link.CALLER:
            self._return(row, target, state)
        elif isinstance(target, int) and self._leads_inside(target) and is_direct:
            self._ways.enter(target, state)
        elif isinstance(target, int) and target != self._start and target in self._rows:
            self._ways.doubt(Doubt.CASE, target, state)
        elif not is_direct and self._switch(row, target, state):
            return
        elif isinstance(back := state.get(self._machine.link or ""), int) and (
            back & self._callees.mask in self._rows
        ):  # A call, as on Armv4T, which sets the link register by hand.
            self._call(row, target, state, is_tail=False)
            self._forget_unsaved(state)
            self._ways.enter(back & self._callees.mask, state)
        elif isinstance(target, int | str) or depth <= 0:
            self._leave(row, target, state)
        elif not self._atom.has_jump_table or not self._switch(row, Guess(row.address), state):
            self.execution.give_up(row, "jumps through a register, and no table was found")
            self._call(row, None, state, is_tail=True)

    def _leads_inside(self, target: int) -> bool:
        is_outside = target not in self._rows and not self._holder(target)
        if is_outside and (part := self._callees.part_at(target, self._atom)):
            self._add_part(part)
        # From another entry, a jump to the function's start is a tail call.
        is_call = not self._is_whole and self._atom.is_code and target == self._atom.address
        return (target in self._rows or bool(self._holder(target))) and not is_call

    def _leave(self, row: Row, target: Value, state: State) -> None:
        callees = self._callees
        if callees.saved_bytes(target) is not None:
            self.has_return = True
            return
        final, _ = callees.behind(target, self._atom)
        if (
            isinstance(final, int)
            and final != self._start
            and final in self._rows
            and final != target
        ):
            self._ways.enter(final, state)  # By way of a linker's patch for an erratum.
            return
        is_at_end = target == self._atom.address + self._atom.size and stack_pointer(state).depth
        if is_at_end and not callees.runs_on(self._atom):
            return  # A compiler puts what is unreachable there.
        self._call(row, target, state, is_tail=True)
        if (callee := callees.starting_at(target, self._atom)) and callees.is_inline(callee):
            self._run_inline(row, callee, state, is_tail=True)

    def _return(self, row: Row, target: Value, state: State) -> None:
        depth, slack = stack_pointer(state)
        depth += self._machine.pushed_by_call if row.effect.flow is Flow.RETURN else 0
        is_sure = not slack and not self._ways.is_guessing
        number = values.number_of(target)
        if number and self._code.image.holders(number & self._callees.mask, self._atom):
            # A veneer pushes its target, and then returns to it.
            self._jump(
                row._replace(effect=row.effect._replace(target=number)),
                number & self._callees.mask,
                state,
            )
        elif target is None and is_sure and depth >= 0 and self._may_be_pushed(row, depth):
            depth -= self._machine.pushed_by_call
            if depth > 0:
                self.execution.give_up(row, "returns to an unknown place")
            self._call(row, None, state | {SP: Stack(max(depth, 0))}, is_tail=True)
        else:
            if target is Link.CALLER and is_sure and depth > 0:
                self.execution.give_up(row, "returns with more on the stack than it was given")
            self.has_return = True

    def _may_be_pushed(self, row: Row, depth: int) -> bool:
        """On i386 the depth may be too great, since a callee out of sight may pop an argument."""
        if self._machine.link or self._machine.word > 4 or not depth:
            return True
        before = (each for each in self._rows.values() if each.end == row.address)
        return any(op.name == "store" for each in before for op in each.effect.ops)

    def _switch(self, row: Row, target: Value, state: State) -> bool:
        """Returns whether a jump is to one of the function's own blocks, and then follows it."""
        if row.address not in self._cases:
            if isinstance(target, Entry) and (cases := list(self._entries(target))):
                self.table_targets.update(cases)
                cases = [each for each in cases if each in self._blocks or self._watched]
            elif isinstance(target, Guess) and self._is_inner(target.number & self._callees.mask):
                # The index picks one of a run of instructions, or the address was in a variable.
                labels = {label for each in self._listings for label in each.labels}
                cases = sorted(self._blocks - labels - {self._start}) if self._is_whole else []
                cases += [row.end] if row.end in self._rows else []
            else:
                return False
            self._cases[row.address] = list(dict.fromkeys(cases))
        for address in self._cases[row.address]:
            self._ways.doubt(Doubt.CASE, address, state)
        return True

    def _is_inner(self, address: int) -> bool:
        return address != self._start and self._holder(address) is not None

    def _entries(self, entry: Entry) -> Iterator[int]:
        """Up to the first that leads to no instruction of the function. That may be too many."""
        ends, mask = {a.address + a.size for a in self.atoms}, self._machine.mask
        for place in range(
            entry.table, entry.table + _MOST_CASES * abs(entry.width), abs(entry.width)
        ):
            value = self._code.read(place, entry.width, self._atom, may_vary=True)
            if not isinstance(value, int) or place in self._rows:
                return
            target = (value << entry.shift) + entry.offset & mask & self._callees.mask
            if target != self._start and self._leads_inside(target) and target in self._rows:
                yield target
            elif target not in ends:
                return
