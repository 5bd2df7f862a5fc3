"""Asks clang what no object file says of a source: its `used` symbols, and its use of frames."""

from __future__ import annotations

import concurrent.futures
import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt.builds import front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import ir, process

_MAY_MARK = re.compile(rb"used(?:__)?\s*[,)\]]")
_ATTRIBUTE = re.compile(rb"(?:__attribute|\[\[)[^;{}]*\b(?:__)?used(?:__)?\s*[,)\]]\Z")
_LIST = re.compile(rb"^@llvm\.(?:compiler\.)?used = .*", re.M)
_NAME = re.compile(rb'@(?:"(?:\\01)?([^"]+)"|([\w.$-]+))')
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*"')
_ASSEMBLY = re.compile(rb"asm(?:__)?\b[\w\s]*\((?:%b|[^;\"])*" % _STRING.pattern)
_READS_FRAMES = re.compile(rb"__builtin_(?:frame_address|return_address\s*\(\s*[^0\s])")
_LOOK_BACK_BYTES = 400


class Source(NamedTuple):
    """`used` is None if the source could not be read again. `digest` covers its headers too."""

    used: frozenset[str] | None
    digest: str
    may_use_frame_register: bool = True
    reads_frames: bool = True


def read(compiles: Sequence[Compile]) -> dict[str, Source]:
    """By each compile's key."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip((step.key for step in compiles), pool.map(_read, compiles), strict=True))


def _read(step: Compile) -> Source:
    words = step.words
    try:
        text = front_end.run(step, front_end.PREPROCESSED)
        digest = hashlib.sha256(text).hexdigest()
        triple = ["", *(w.partition("=")[2] for w in words if w.startswith("--target="))][-1]
        statements = (b"".join(_STRING.findall(each)) for each in _ASSEMBLY.findall(text))
        uses = any(ir.names_frame_register(triple, strings) for strings in statements)
        frames = uses, uses or bool(_READS_FRAMES.search(text))
        contexts = (
            text[max(m.start() - _LOOK_BACK_BYTES, 0) : m.end()] for m in _MAY_MARK.finditer(text)
        )
        if "-include-pch" not in words and not any(map(_ATTRIBUTE.search, contexts)):
            return Source(frozenset(), digest, *frames)
        module = front_end.run(step, front_end.IR)
    except process.ToolError:
        return Source(None, os.urandom(8).hex())
    names = (a or b for line in _LIST.findall(module) for a, b in _NAME.findall(line)[1:])
    return Source(frozenset(name.decode(errors="replace") for name in names), digest, *frames)
