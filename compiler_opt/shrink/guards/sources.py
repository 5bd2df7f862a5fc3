"""Asks clang what no object file says of a source, such as its `used` symbols and its assembly."""

from __future__ import annotations

import concurrent.futures
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compiler_opt.builds import front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import cc1, driver, ir, process

_MAY_MARK = re.compile(rb"used(?:__)?\s*[,)\]]")
_ATTRIBUTE = re.compile(rb"(?:__attribute|\[\[)[^;{}]*\b(?:__)?used(?:__)?\s*[,)\]]\Z")
_LIST = re.compile(rb"^@llvm\.(?:compiler\.)?used = .*", re.M)
_NAME = re.compile(rb'@(?:"(?:\\01)?([^"]+)"|([\w.$-]+))')
_STRING = re.compile(rb'R"(\w*)\((?s:(.*?))\)\1"|"((?:[^"\\\n]|\\.)*)"')
_ASSEMBLY = re.compile(rb'asm(?:__)?\b[\w\s]*\((?:%b|[^;"])*' % _STRING.pattern)
_TEMPLATE = re.compile(rb"[^(]*\((?:\s*(?:%b))*" % _STRING.pattern)
# An instruction's labels, its mnemonic and its operands.
_INSTRUCTION = re.compile(r"((?:\s*[\w.$]+:)*)\s*(\S*)(.*)", re.S)
_ONLY_DECLARES = (".globl", ".global", ".extern")  # libstdc++'s <iostream> has one.
_TARGET_PRAGMA = re.compile(rb"^#pragma clang attribute.*\btarget.*", re.M)
_READS_FRAMES = re.compile(rb"__builtin_(?:frame_address|return_address\s*\(\s*[^0\s])")
_LOOK_BACK_BYTES = 400


class Source(NamedTuple):
    """What the guards know of one compile. The defaults are for one that cannot be read again."""

    digest: str  # Covers its headers too.
    used: frozenset[str] | None = None  # The symbols that are marked so.
    options: Sequence[str] = ()  # Those that the driver gives to the compiler proper.
    processor: frozenset[str] = frozenset()  # Equal for compiles that may use the same features.
    assembly_words: frozenset[str] = frozenset()  # What its inline assembly might mean as symbols.
    may_use_frame_register: bool = True
    reads_frames: bool = True
    paths: Sequence[str] = ()  # The source and its headers.


def read(compiles: Sequence[Compile]) -> dict[str, Source]:
    """By each compile's key."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip((step.key for step in compiles), pool.map(_read, compiles), strict=True))


def _read(step: Compile) -> Source:
    try:
        text, paths = front_end.preprocess(step)
        jobs = driver.jobs(step.words[:1], step.words[1:], step.directory)
        used = _used(step, text)
    except process.ToolError:
        return Source(os.urandom(8).hex())
    options = next((job.options for job in reversed(jobs) if job.is_cc1), [])
    statements = [match[0] for match in _ASSEMBLY.finditer(text)]
    triple = cc1.value_of(options, "-triple") or ""
    takes_frame = any(ir.names_frame_register(triple, b" ".join(_strings(s))) for s in statements)
    return Source(
        hashlib.sha256(text).hexdigest(),
        used,
        options,
        _processor(options, text),
        frozenset(word for statement in statements for word in _words(statement)),
        takes_frame,
        takes_frame or bool(_READS_FRAMES.search(text)),
        paths,
    )


def _used(step: Compile, text: bytes) -> frozenset[str]:
    contexts = (
        text[max(m.start() - _LOOK_BACK_BYTES, 0) : m.end()] for m in _MAY_MARK.finditer(text)
    )
    if "-include-pch" not in step.words and not any(map(_ATTRIBUTE.search, contexts)):
        return frozenset()  # Most sources are spared a run of the front end.
    module = front_end.run(step, front_end.IR)
    names = (a or b for line in _LIST.findall(module) for a, b in _NAME.findall(line)[1:])
    return frozenset(name.decode(errors="replace") for name in names)


def _processor(options: Sequence[str], text: bytes) -> frozenset[str]:
    flags = ("-target-cpu", "-target-feature")
    chosen = (value for flag, value in itertools.pairwise(options) if flag in flags)
    return frozenset((*chosen, *map(os.fsdecode, _TARGET_PRAGMA.findall(text))))


def _strings(code: bytes) -> list[bytes]:
    return [raw or plain for _, raw, plain in _STRING.findall(code)]


def _words(statement: bytes) -> Iterable[str]:
    """Labels and operands. A mnemonic is left out, since a function `wfi` may well hold a `wfi`."""
    template = _TEMPLATE.match(statement)
    text = os.fsdecode(b"".join(_strings(template[0] if template else b""))).replace("\\t", " ")
    for line in re.split(r"\\[nr]|[\n;]", text):
        labels, mnemonic, operands = _INSTRUCTION.findall(line)[0]
        if mnemonic not in _ONLY_DECLARES:
            yield from re.findall(
                r"(?<![\w%\[])[A-Za-z_]\w*|(?<=[^%]\[)\w+", f"{labels} {operands}"
            )
