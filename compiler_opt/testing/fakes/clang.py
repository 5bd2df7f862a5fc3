"""A stand-in for clang that speaks LLVM's interactive protocol over real FIFOs.

A module is text: a mode, then a line "COST USERS" for each call. Inlining a call adds its cost,
less 40 bytes if the callee has one user and 10 if it has more. The heuristic inlines below a cost
of 10, so it misses the single-user calls from 10 to 39. The object is WebAssembly in outline.
In the mode "registers", the lines are for registers.py instead.
"""

from __future__ import annotations

import os
import struct
import sys
import time

TYPE_CHECKING = False  # It starts once for each compile, so it imports little.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

HEADER = (
    b'{"features":[{"name":"cost_estimate","type":"int64_t","port":0,"shape":[1]},'
    b'{"name":"callee_users","type":"int64_t","port":0,"shape":[1]},'
    b'{"name":"inlining_default","type":"int64_t","port":0,"shape":[1]}],'
    b'"advice":{"name":"inlining_decision","type":"int64_t","port":0,"shape":[1]}}\n'
    b'{"context":""}\n'
)
BASE_SIZE = 1000
MODES = "ok registers slow gate crash hang cut garbage flood deaf exit hog empty".split()


def growth(cost: int, users: int) -> int:
    return cost - (40 if users == 1 else 10)


def spin() -> None:
    while True:
        time.sleep(0.05)


def ask(base: str, calls: list[Any], mode: str) -> Iterator[int]:
    answers = os.open(base + ".in", os.O_RDONLY)
    questions = os.open(base + ".out", os.O_WRONLY)
    os.write(questions, b"\x89not json\n" if mode == "garbage" else HEADER)
    for index, (cost, users) in enumerate(calls):
        record = b'{"observation":%d}\n%s\n' % (index, struct.pack("3q", cost, users, cost < 10))
        if mode == "cut" and index:
            os.write(questions, record[:-9])
            return
        if mode == "crash" and index:
            os.abort()
        if mode == "hang" and index:
            spin()
        os.write(questions, record)
        answer = os.read(answers, 8)
        if not answer:
            spin()  # As clang does when its host is gone.
        yield struct.unpack("q", answer)[0]


def main(arguments: list[str]) -> None:
    if "--version" in arguments:
        print(f"fake clang version {os.environ.get('FAKE_CLANG_VERSION', '22.0.0')}")
        return
    options = dict(word.partition("=")[::2] for word in arguments)
    base, *others = (
        options.get(f"-{name}-interactive-channel-base")
        for name in ("inliner", "regalloc-priority", "regalloc-evict")
    )
    mode = "ok"
    calls: list[Any] = [(0, 1), (50, 2)]  # What a probe gets.
    if "-cc1" in arguments:
        path = arguments[arguments.index("ir") + 1]
        if log := os.environ.get("FAKE_CLANG_LOG"):
            with open(log, "a") as file:
                file.write(f"{os.path.basename(path)}\n")
        with open(path, errors="replace") as file:
            mode, *lines = file.read().splitlines() or [""]
        if mode not in MODES:
            sys.exit("error: Invalid bitcode signature")
        calls = [tuple(map(int, line.split())) for line in lines]
    if mode == "slow":
        time.sleep(0.3)
    while mode == "gate" and not os.path.exists(os.environ["FAKE_CLANG_GATE"]):
        time.sleep(0.02)
    while mode == "flood":
        os.write(2, b"warning: flood\n" * 4096)
    if mode == "hog":
        hoard = b"x" * (300 << 20)  # noqa: F841
    if mode in ("deaf", "hog"):
        spin()
    if mode == "exit":
        return
    if mode == "registers" or any(others):
        import fake_registers

        sizes = list(fake_registers.allocate(calls, *others))
        with open(arguments[arguments.index("-o") + 1], "wb") as output:
            output.write(fake_registers.elf(sizes))
        return
    decisions = list(ask(base, calls, mode)) if base else [cost < 10 for cost, _ in calls]
    size = BASE_SIZE + sum(
        growth(*call) for call, yes in zip(calls, decisions, strict=False) if yes
    )
    size *= mode != "empty"
    length = bytes(size >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7))
    with open(arguments[arguments.index("-o") + 1], "wb") as output:
        output.write(b"\0asm\1\0\0\0\x0a" + length + bytes(size))


if __name__ == "__main__":
    main(sys.argv[1:])
