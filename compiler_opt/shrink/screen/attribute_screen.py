"""Says which functions each attribute is safe for, from the source of a module or of a link."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from compiler_opt.compiling import attributes, compiled, rules
from compiler_opt.llvm import ir

# Library functions that call nothing of the program's, or only with a frame of their own.
_CALLS_NO_ONE = re.compile(
    r"llvm\..*|(mem(cpy|move|set|cmp|chr)|str(n?(len|cmp|cpy|cat)|r?chr|str)|[mc]alloc|realloc|free"
    r"|v?(f|sn?)?printf|f?puts|f(read|write|close|flush)|_Z(nw|na)[mj]|_Zd[la]Pv[mj]?)"
)
# With no tail calls, a function holds its frame while its last callee runs.
_LARGEST_HELD_FRAME = 32


def describe(code: compiled.CompiledModule, sources: Sequence[ir.Module]) -> None:
    """Completes a plain compile."""
    code.never_return = [name for source in sources for name in source.never_return]
    code.triple = "".join(source.triple for source in sources[:1]) or "unknown"
    defined = {name for source in sources for name in source.calls}
    names = sorted(filter(rules.can_name, defined & code.frames.keys() & code.pieces.keys()))
    names = [name for name in names if not code.pieces[name].section]
    if not any(source.may_use_frame_register for source in sources):
        framed = set[str]().union(*(source.framed for source in sources))
        code.open_to[attributes.FRAME_POINTER] = [name for name in names if name not in framed]
        code.open_to[attributes.NO_FRAME_POINTER] = [name for name in names if name in framed]
    ending = _always_ending(sources, set(code.never_return))
    code.open_to[attributes.NO_TAIL_CALLS] = [
        name for name in names if name in ending and code.frames[name] <= _LARGEST_HELD_FRAME
    ]
    code.open_to[attributes.NO_JUMP_TABLES] = names
    if not any(source.is_tuned for source in sources):
        tunings = attributes.TUNINGS.items()
        code.open_to |= {
            tuning: names for start, tuning in tunings if code.triple.startswith(start)
        }
    features = {source.features for source in sources if source.calls}
    if code.triple.startswith(("arm", "thumb")) and "arm64" not in code.triple:
        if len(features) == 1 and (own := features.pop()) and "r9" not in own:
            code.features = own
            has_assembly = {
                n for s in sources for n, calls in s.calls.items() if ir.UNKNOWN in calls
            }
            free = [
                name
                for name in names
                if has_assembly.isdisjoint(compiled.inlined_into(code, [name]))
            ]
            code.open_to |= dict.fromkeys(attributes.ARM_FEATURES, free)


def _always_ending(sources: Sequence[ir.Module], never_return: set[str]) -> set[str]:
    """The functions from which no way leads to a cycle, a pointer or code that is out of sight.

    Any other may be part of a loop of tail calls, which would become a recursion with no bound. A
    call that never returns is no tail call, so no such loop goes through it.
    """
    waiting: dict[str, set[str]] = collections.defaultdict(set)
    for source in sources:
        for name, callees in source.calls.items():
            waiting[name] |= callees - never_return
    callers = collections.defaultdict(set)
    for name, callees in waiting.items():
        callees -= {c for c in callees if c not in waiting and _CALLS_NO_ONE.fullmatch(c)}
        for callee in callees:
            callers[callee].add(name)
    ending = [name for name, callees in waiting.items() if not callees]
    for name in ending:
        for caller in callers[name]:
            waiting[caller].remove(name)
            if not waiting[caller]:
                ending.append(caller)
    return set(ending)
