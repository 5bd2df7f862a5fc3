"""Reads from a module's textual IR what no object file or optimisation record shows."""

from __future__ import annotations

import re
from typing import NamedTuple

UNKNOWN = ""  # As a callee: a pointer, or inline assembly.
# By the start of a triple. \0A and \09 are how IR spells a new line and a tab.
_FRAME_REGISTERS = {
    ("x86", "i386", "i486", "i586", "i686"): rb"[er]?bpl?",
    ("aarch64", "arm64"): rb"[xw]29|fp",
    ("arm", "thumb"): rb"r7|r11|fp|v4|v8",
    ("riscv",): rb"s0|x8|fp",
}
_TRIPLE = re.compile(rb'^target triple = "([^"]*)"', re.M)
_NEVER_RETURNS = re.compile(rb"\n; Function Attrs:.* noreturn\b.*\nde.*? @([\w.$]+)\(")
_ASSEMBLY = re.compile(rb' asm (?:\w+ )*("[^"]*", "[^"]*")')
_DEFINITION = re.compile(rb"define [^@\n]*@([\w.$]+)\((.*)")
_CALL = re.compile(rb"(?<= )(?:call|invoke|callbr) (?:[^@\n]*@([\w.$]+)\()?")
_ALIAS = re.compile(rb"^@([\w.$]+) = .* alias .*@([\w.$]+)$", re.M)
_FRAMED = re.compile(rb'^attributes (#\d+) = .*"frame-pointer"="(?!none)', re.M)
_FEATURES = re.compile(rb'^attributes (#\d+) = .*"target-features"="([^"]*)"', re.M)
_NAME = rb'@"?([\w.$]+)"?'
_FUNCTION = re.compile(rb"^(?:; Function Attrs:(.*)\n)?define ([^@\n]*)%b\(" % _NAME, re.M)


class Definition(NamedTuple):
    """A function, and the lines of its body."""

    lines: int
    is_inline: bool
    attributes: tuple[str, ...]
    callees: frozenset[str]


class Module(NamedTuple):
    """Facts about a module. `features` are the processor's, if all its functions agree on them."""

    triple: str = ""
    features: str = ""
    calls: dict[str, set[str]] = {}  # By each function that it defines.
    never_return: list[str] = []
    may_use_frame_register: bool = True
    framed: set[str] = set()  # The functions that keep a frame pointer.
    is_tuned: bool = True  # As with -mtune.


def names_frame_register(triple: str, assembly: bytes) -> bool:
    """Whether some assembly may use the register that a frame pointer takes."""
    names = next((n for starts, n in _FRAME_REGISTERS.items() if triple.startswith(starts)), b"")
    return not names or bool(re.search(rb"(?i)(?:\b|\\0[9A]|\\[nt])(?:%b)\b" % names, assembly))


def definitions(text: bytes) -> dict[str, Definition]:
    """The functions that a module defines, by symbol."""
    found = {}
    for head in _FUNCTION.finditer(text):
        body = text[head.end() : text.find(b"\n}", head.end())]
        found[head[3].decode()] = Definition(
            body.count(b"\n") - body.count(b"@llvm.lifetime."),
            b"linkonce" in head[2] or b"available_externally" in head[2],
            tuple((head[1] or b"").decode().split()),
            frozenset(name.decode() for name in re.findall(_NAME + rb"\(", body)),
        )
    return found


def read(text: bytes) -> Module:
    """From IR that no pass has changed."""
    triple = "".join(name.decode() for name in _TRIPLE.findall(text)[:1])
    calls = {alias.decode(): {target.decode()} for alias, target in _ALIAS.findall(text)}
    by_group, features = dict(_FEATURES.findall(text)), set()
    with_frames, framed = set(_FRAMED.findall(text)), set()
    for start in re.finditer(rb"^define .*", text, re.M):
        groups = re.findall(rb"#\d+", start[0])
        features.add(by_group.get(groups[-1], b"") if groups else b"")
        if head := _DEFINITION.match(start[0]):
            callees = _CALL.findall(text, start.end(), text.find(b"\n}", start.end()))
            calls[head[1].decode()] = {name.decode() for name in callees}
            if with_frames.intersection(groups[-1:]):
                framed.add(head[1].decode())
    return Module(
        triple,
        features.pop().decode() if len(features) == 1 else "",
        calls,
        [name.decode() for name in _NEVER_RETURNS.findall(text)],
        any(names_frame_register(triple, each) for each in _ASSEMBLY.findall(text)),
        framed,
        bool(re.search(rb'"tune-cpu"="(?!generic)', text)),
    )
