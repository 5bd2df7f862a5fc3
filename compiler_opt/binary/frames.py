"""Reads a function's code for its frame, and for how deep its stack is at each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt.binary.instructions import Flow, Machine


class Call(NamedTuple):
    """A call or a tail call. One through a pointer has no `target`."""

    start: int
    end: int
    target: int | None
    depth: int
    is_tail: bool


class Frame(NamedTuple):
    """`addresses` are those that the code computes with no relocation."""

    size: int
    calls: list[Call]
    addresses: list[int]
    has_trap: bool
    has_return: bool


def read(
    machine: Machine,
    bounds: range,
    spans: Sequence[tuple[int, int, str]],
    has_jump_table: bool,
    prologues: Mapping[int, int],
) -> Frame:
    """Goes through the code once, in order.

    `spans` are the offsets and modes of what is not data. `prologues` has the bytes that each
    routine adds to its caller's frame, as RISC-V's for saving registers do.
    """
    size, calls, addresses, ends = 0, list[Call](), list[int](), set[Flow]()
    entered: dict[int, int] = {}  # The depth at each place that a branch leads to.
    # A block that no branch leads to is a case of a switch, or else handles an exception.
    at_switch, at_branches, at_calls = None, 0, 0
    previous, falls_through = "", True
    rows = (row for span in spans for row in machine.decode(*span))
    for address, length, mnemonic, operands in rows:
        if address in entered:
            machine.depth = entered[address]
        elif not falls_through:
            machine.depth = max(at_branches, at_calls) if at_switch is None else at_switch
        step = machine.step(address, length, mnemonic, operands)
        depth, falls_through = machine.depth, True
        size = max(size, depth)
        follows_addition, previous = previous.startswith("add"), f"{mnemonic} {operands}"
        previous = "" if "sp" in operands else previous
        if step is None:
            continue
        flow, target = step
        falls_through = flow in (Flow.CALL, Flow.BRANCH, Flow.ADDRESS)
        if flow is Flow.ADDRESS:
            addresses.append(target or 0)
        elif flow in (Flow.RETURN, Flow.TRAP):
            ends.add(flow)
        elif target in prologues:
            machine.depth += prologues[target or 0]
            ends.add(Flow.RETURN if flow is Flow.JUMP else flow)
            size = max(size, machine.depth)
        elif (
            target is not None
            and target in bounds
            and (flow is not Flow.CALL or target != bounds.start)
        ):
            entered.setdefault(target, depth)
            at_branches = max(at_branches, depth)
        elif (flow, target) == (Flow.JUMP, None) and (
            depth > 0
            or follows_addition
            or mnemonic.startswith("tb")
            or (has_jump_table and at_switch is None)
        ):
            at_switch = depth
        else:
            if flow is Flow.CALL:
                at_calls = min(at_calls or depth, depth)
                depth += machine.return_address_bytes
            calls.append(Call(address, address + length, target, depth, flow is not Flow.CALL))
    return Frame(size, calls, addresses, Flow.TRAP in ends, Flow.RETURN in ends)
