"""Reads from IR that no pass has changed what each function and variable calls and names."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

# With these the front end hashes the C type of each function and each call through a pointer.
# A precompiled header was made without them.
FLAGS = ("-Xclang", "-fsanitize=kcfi", "-Xclang", "-fno-validate-pch")

_NAME = r'@"?(?:\\01)?([\w.$]+)"?'
_FUNCTION = re.compile(rf"^define [^@\n]*?(\S+) {_NAME}\((.*)", re.M)
_VARIABLE = re.compile(rf"^{_NAME} = (.*@.*)", re.M)
_USE = re.compile(rf"{_NAME}(\(?)")
_POINTER_CALL = re.compile(
    r' (?:call|invoke) (?:[^@"\n]|"[^"\n]*")*?(\S+) (?:%[\w.]+\(|inttoptr .*?\)\()(.*)'
)
_ASSEMBLY = re.compile(r' asm (?:\w+ )*"([^"]*)"')
# On x86, Arm and RISC-V: a jump or call that may go by a register, or an encoded instruction.
_MAY_CALL = re.compile(
    r"\b(l?call|l?jmp|bl?x|(blr|br|jalr|jr|jal|tail|pc|r15)\b|bl?ra[ab])"
    r"|\.(ins[nt]|\d?byte|h?word|short|half|long)",
    re.I,
)
_HASH_OF_CALL = re.compile(r'"kcfi"\(i32 (-?\d+)')
_HASH_OF_FUNCTION = re.compile(r" !kcfi_type (!\d+)")
_NUMBER = re.compile(r"^(!\d+) = !\{i32 (-?\d+)\}$", re.M)
_NESTED = re.compile(r'"[^"]*"|[(\[{<][^"()\[\]{}<>]*[)\]}>]')
_STATIC_SET_UP = re.compile(r"@__cxa_guard_acquire\(.*?@__cxa_guard_release\(", re.S)


class Signature(NamedTuple):
    """Of a call or a function, in IR's types. A virtual call or function has no `source_type`."""

    result: str
    parameters: tuple[str, ...]
    source_type: str = ""


ANY = Signature("", ())  # For a call that assembly may make.


class Body(NamedTuple):
    """A function, or with no `signature` a variable or an alias."""

    signature: Signature | None
    calls: frozenset[str]
    takes: frozenset[str]  # What it names other than by a call.
    pointer_calls: frozenset[Signature] = frozenset()
    calls_once: frozenset[str] = frozenset()  # Only to set up a local static, as in a singleton.


def read(module: bytes) -> dict[str, Body]:
    """By symbol. An alias calls what it stands for."""
    text, bodies = module.decode(errors="replace"), {}
    numbers = dict(_NUMBER.findall(text))
    for name, value in _VARIABLE.findall(text):
        named = frozenset(used for used, _ in _USE.findall(value))
        is_alias = "alias" in value.partition("@")[0].split()
        bodies[name] = (
            Body(None, named, frozenset()) if is_alias else Body(None, frozenset(), named)
        )
    for head in _FUNCTION.finditer(text):
        code = text[head.end() : text.find("\n}", head.end())]
        uses = {(sys.intern(name), bool(call)) for name, call in _USE.findall(code)}
        calls = frozenset(name for name, is_call in uses if is_call)
        pointer_calls = {
            _signature(result, rest, _HASH_OF_CALL.findall(rest))
            for result, rest in _POINTER_CALL.findall(code)
        }
        assembly = re.sub(r"\\[0-9A-F]{2}", " ", " ".join(_ASSEMBLY.findall(code)))
        repeated, set_ups = _STATIC_SET_UP.subn("", code)
        bodies[sys.intern(head[2])] = Body(
            _signature(
                head[1], head[3], [numbers.get(n, "") for n in _HASH_OF_FUNCTION.findall(head[3])]
            ),
            calls,
            frozenset(name for name, is_call in uses if not is_call),
            frozenset([ANY] if _MAY_CALL.search(assembly) else pointer_calls),
            calls.difference(name for name, _ in _USE.findall(repeated))
            if set_ups
            else frozenset(),
        )
    return bodies


def _signature(result: str, text: str, hashes: list[str]) -> Signature:
    """`text` follows the bracket that opens a list of arguments. Aggregates all look alike."""
    count = 1
    while count:
        text, count = _NESTED.subn("#", text)
    types = (value.split()[0] for value in text.partition(")")[0].split(",") if value.strip())
    result, *parameters = (
        sys.intern(n) if n.isalnum() or n == "..." else "#" for n in (result, *types)
    )
    # In C, `f()` and `f(void)` have two hashes, and either may be called as the other.
    return Signature(result, tuple(parameters), "".join(hashes) if parameters else "")
