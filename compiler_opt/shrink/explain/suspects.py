"""The usual causes of a large binary, each with its price and its remedy.

Many references share these, so no one cut shows them. A suspect's price is what would go with its
routines. Two prices may overlap, as floating-point printf needs soft double.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler_opt.base import views
from compiler_opt.shrink.explain import sites, strings
from compiler_opt.shrink.explain.holding import Holding, Node
from compiler_opt.shrink.explain.memories import Memories
from compiler_opt.shrink.explain.parts import Part

_MOST_USERS, _LEAST_BYTES = 5, 64
_SOURCE_PATH = re.compile(r"\S*[/\\][^/\\\s]+\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|ipp|tcc)")


class _Suspect(NamedTuple):
    """`symbols` is a regular expression. Under an operating system, the C library needs most."""

    name: str
    symbols: str
    remedy: str
    sections: tuple[str, ...] = ()
    is_for_hosted: bool = False


_SUSPECTS = (
    _Suspect(
        "floating-point printf",
        r"_printf_float|_l?dtoa_r|_*(l?d|f)toa_engine|__(dtoa|ftoa|ldtoa)|__d2s_buffered_n|_[ef]toa"
        r"|__printf_fp\w*|fmt_fp|print_(floating_point|decimal_number|exponential_number)",
        "Use an integer printf: newlib's --specs=nano.specs without -u _printf_float, picolibc's "
        "-DPICOLIBC_INTEGER_PRINTF_SCANF, or your printf's own switch for floats.",
    ),
    _Suspect(
        "soft double",
        r"__aeabi_(c?d(r?sub|add|mul|div|neg|r?cmp\w+|2\w+)|(f|u?i|u?l)2d)|__[a-z]+df([23]|[sd][if]2?)?",
        "Use float: write 1.0f, call sinf and not sin, and let -Wdouble-promotion find the rest.",
    ),
    _Suspect(
        "64-bit division",
        r"__aeabi_u?ldivmod|__u?(div|mod)di3|__u?divmoddi4|divmod_[su]64[su]64\w*",
        "Divide 32-bit values, or by a power of two, or multiply by a reciprocal.",
    ),
    _Suspect(
        "the heap",
        r"_?(malloc|calloc|realloc|free|memalign|sbrk)(_r)?|aligned_alloc|_Z(n[wa][jm]|d[la]Pv)\w*",
        "Allocate statically. A virtual destructor refers to operator delete, which you can define "
        "as empty. In newlib, stdio and strtod use the heap too.",
    ),
    _Suspect(
        "stdio",
        r"_*(?:[dfilm]_)?(s?v?(f|s|sn|as|d)?i?(printf|scanf)|f?puts|f?putc|putchar|f?getc|fgets|getchar"
        r"|fopen|fclose|fread|fwrite|fflush|fseek|setvbuf|perror|sinit)(_r)?",
        "Write to the device directly, or use a small printf. assert prints too, unless you give "
        "-DNDEBUG or define its handler.",
    ),
    _Suspect(
        "exception support",
        r"__cxa_(throw|rethrow|(allocate|free)_exception|(begin|end)_(catch|cleanup)|call_\w+)"
        r"|__g(xx|cc)_personality_v0|_Unwind_\w+|__gnu_[Uu]nwind\w+|__aeabi_unwind_cpp_pr\d"
        r"|_ZSt\d+__throw_\w+|_ZN9__gnu_cxx27__verbose_terminate_handlerEv",
        "If nothing is caught, compile with -fno-exceptions. A static C++ library must be built so "
        "too, as that of --specs=nano.specs is.",
        (".gcc_except_table", ".ARM.extab"),
        is_for_hosted=True,
    ),
)
_PATHS_REMEDY = (
    "Shorten them with -fmacro-prefix-map=DIRECTORY/=, or use __FILE_NAME__. -DNDEBUG drops "
    "those of assert."
)
# --wrap gives a routine's replacement such a name.
_PATTERNS = {each: re.compile(f"(?:__wrap_|__real_)?(?:{each.symbols})") for each in _SUSPECTS}


def is_one(part: Part) -> bool:
    return any(_belongs(part, suspect) for suspect in _SUSPECTS)


def _belongs(part: Part, suspect: _Suspect) -> bool:
    # gcc names its copies of a function NAME.constprop.0 and the like.
    symbols = (name.partition(".")[0] for name in part.atom.names)
    return part.atom.source.output in suspect.sections or any(
        map(_PATTERNS[suspect].fullmatch, symbols)
    )


def find(
    holding: Holding, memories: Memories, texts: Sequence[strings.Text], places: sites.Sites
) -> list[views.Suspect]:
    """The dearest first."""
    found = [*_routines(holding, memories, places)]
    paths = (text for text in texts if _SOURCE_PATH.fullmatch(text.text))
    taken = [memories.taken(text.atom, text.size) for text in paths]
    found.append(views.Suspect("__FILE__ paths", *_sums(taken), _PATHS_REMEDY))
    return sorted((each for each in found if each.bytes >= _LEAST_BYTES), key=lambda s: -s.bytes)


def _sums(taken: list[tuple[int, int]]) -> tuple[int, int]:
    return sum(flash for flash, _ in taken), sum(ram for _, ram in taken)


def _routines(holding: Holding, memories: Memories, places: sites.Sites) -> Iterator[views.Suspect]:
    parts = holding.parts.all
    for suspect in (s for s in _SUSPECTS if s.is_for_hosted or not holding.image.is_hosted):
        if not (own := {part for part in parts if _belongs(part, suspect)}):
            continue
        staying = holding.reached(without=own)
        taken = [memories.taken(part.atom, part.size) for part in parts if part not in staying]
        firsts = _users(holding, staying, own)
        lines = places.of([(user, site) for user, _, site in firsts[:_MOST_USERS]])
        users = [
            views.Reference(user.name, target.name, line)
            for (user, target, _), line in zip(firsts, lines, strict=False)
        ]
        yield views.Suspect(suspect.name, *_sums(taken), suspect.remedy, users, len(firsts))


def _users(holding: Holding, staying: set[Node], own: set[Part]) -> list[tuple[Part, Part, int]]:
    """One reference from each part that stays to a suspect's routines, with its site.

    The project's come first, and of those the ones whose routine needs the most.
    """
    uses = [
        (user, target, use.site)
        for user in filter(staying.__contains__, holding.parts.all)
        for target, use in holding.edges[user].items()
        if use and isinstance(target, Part) and target in own
    ]
    needs = {
        target: sum(p.size for p in holding.beyond(staying, [target]) if isinstance(p, Part))
        for target in {target for _, target, _ in uses}
    }
    firsts: dict[Part, tuple[Part, Part, int]] = {}
    for each in sorted(uses, key=lambda use: (use[0].piece.is_of_toolchain, -needs[use[1]])):
        firsts.setdefault(each[0], each)
    return list(firsts.values())
