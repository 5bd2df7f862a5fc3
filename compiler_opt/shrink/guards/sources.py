"""Asks the compiler what no object says of a source, such as its `used` symbols and assembly."""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler_opt.builds import front_end, gcc_front_end
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import cc1, driver, ir, ir_bodies, process

_MAY_MARK = re.compile(rb"used(?:__)?\s*[,)\]]")
_CAST = re.compile(rb"(?:\)|_cast\s*<[^;{}]{0,200}?>)[\s(&]*(?:\w*::)*([A-Za-z_]\w*)\s*[,;:)}]")
_ATTRIBUTE = re.compile(rb"(?:__attribute|\[\[)[^;{}]*\b(?:__)?used(?:__)?\s*[,)\]]\Z")
_LIST = re.compile(rb"^@llvm\.(?:compiler\.)?used = .*", re.M)
_NAME = re.compile(rb'@(?:"(?:\\01)?([^"]+)"|([\w.$-]+))')
_STRING = re.compile(rb'R"(\w*)\((?s:(.*?))\)\1"|"((?:[^"\\\n]|\\.)*)"')
_ASSEMBLY = re.compile(rb'asm(?:__)?\b[\w\s]*\((?:%b|[^;"])*' % _STRING.pattern)
_TEMPLATE = re.compile(rb"[^(]*\((?:\s*(?:%b))*" % _STRING.pattern)
# An instruction's labels, its mnemonic and its operands.
_INSTRUCTION = re.compile(r"((?:\s*[\w.$]+:)*)\s*(\S*)(.*)", re.S)
_ONLY_DECLARES = (".globl", ".global", ".extern")  # libstdc++'s <iostream> has one.
_TARGET_PRAGMA = re.compile(rb"^#pragma (?:clang attribute.*\btarget|GCC target).*", re.M)
_READS_FRAMES = re.compile(rb"__builtin_(?:frame_address|return_address\s*\(\s*[^0\s])")
_WITH_OWN_VALUE, _OWN = frozenset(("-D", "-MF", "-MT", "-MQ")), re.compile(r"-(D|Wp,-M).*", re.S)
_LOOK_BACK_BYTES = 400


class Source(NamedTuple):
    """What the guards know of one compile. The defaults are for one that cannot be read again."""

    digest: str  # Covers its headers too.
    used: frozenset[str] | None = None  # The symbols that are marked so.
    # For clang's compiler proper, or those that would be like gcc's. Files and macros may be off.
    options: Sequence[str] = ()
    processor: frozenset[str] = frozenset()  # Equal for compiles that may use the same features.
    assembly_words: frozenset[str] = frozenset()  # What its inline assembly might mean as symbols.
    may_use_frame_register: bool = True
    reads_frames: bool = True
    paths: Sequence[str] = ()  # The source and its headers.
    bodies: Mapping[str, ir_bodies.Body] | None = None  # gcc gives none.
    cast: frozenset[str] = frozenset()  # The identifiers that may be the operand of a cast.


def read(compiles: Sequence[Compile]) -> dict[str, Source]:
    """By each compile's key."""
    one = functools.partial(_read, {})
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip((step.key for step in compiles), pool.map(one, compiles), strict=True))


def _read(known: dict[tuple[str, ...], list[str]], step: Compile) -> Source:
    """Most compiles differ only in their files and macros, and share their `known` options."""
    flags = cc1.without(step.words[3:], _WITH_OWN_VALUE, _OWN)
    try:
        text, paths = front_end.preprocess(step)
        if (options := known.get(key := (step.directory, *step.words[:2], *flags))) is None:
            options = known[key] = _gcc_options(step) if step.gcc else _clang_options(step)
        module = b"" if step.gcc else front_end.run(step, (*front_end.IR, *ir_bodies.FLAGS))
        used = _gcc_used(step, text) if step.gcc else _clang_used(module)
    except process.ToolError:
        return Source(os.urandom(8).hex())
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
        None if step.gcc else ir_bodies.read(module),
        frozenset(name.decode() for name in _CAST.findall(text)),
    )


def _clang_options(step: Compile) -> list[str]:
    jobs = driver.jobs(step.words[:1], step.words[1:], step.directory)
    return next((job.options for job in reversed(jobs) if job.is_cc1), [])


def _gcc_options(step: Compile) -> list[str]:
    """As far as anything reads them."""
    on = {flag for flag, state in gcc_front_end.states(step).items() if state == "[enabled]"}
    is_cxx = step.words[1].startswith("-xc++")
    on |= {"-fexceptions"} if is_cxx and "-fno-exceptions" not in step.words else set()
    alike = {
        "-fomit-frame-pointer": "-mframe-pointer=none",
        "-fasynchronous-unwind-tables": "-funwind-tables=2",
        "-fexceptions": "-fexceptions",
        "-msave-restore": "+save-restore",
    }
    is_movable = any(word.lower() in ("-fpic", "-fpie") for word in step.words)
    options = ["-triple", gcc_front_end.machine(step)]
    options += ["-mrelocation-model", "pic" if is_movable else "static"]
    options += [each for w in step.words if w.startswith("-m") for each in ("-target-feature", w)]
    return options + [word for flag, word in alike.items() if flag in on]


def _gcc_used(step: Compile, text: bytes) -> frozenset[str]:
    contexts = (
        text[max(m.start() - _LOOK_BACK_BYTES, 0) : m.end()] for m in _MAY_MARK.finditer(text)
    )
    if not any(map(_ATTRIBUTE.search, contexts)):
        return frozenset()  # Most sources are spared a run of the front end.
    return frozenset(name for name, s in gcc_front_end.symbols(step).items() if s.is_used)


def _clang_used(module: bytes) -> frozenset[str]:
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
