"""Where a plan's build flags apply: to which sources and links, in which configuration.

What it does not name gets no flag, so a configure probe never does. The launcher reads this for
every file of a build, so it imports little.
"""

from __future__ import annotations

import collections
import re

from compiler_opt.compiling import marks
from compiler_opt.shrink.plan import build_flags, gcc_options
from compiler_opt.shrink.plan.fields import items, need, take

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

ALL = "all"  # In place of a group of flags.
CLANG, GCC, LD = "clang", "gcc", "ld"  # What runs a GNU linker that stays.
_PIPELINES = {"lto": "lto<O2>", "thin-lto": "thinlto<O2>"}
_NOT_FOR_LINKS = {"Os", "Oz", "sections", "no-plt", "relax", *build_flags.WITH_LEVEL}
_GROUPS = {ALL, *map(build_flags.group_of, build_flags.CATALOGUE)}
_LEVEL = re.compile(r"-O\w*")
_SAFE_NAME = re.compile(r"[\w.$-]+", re.A)
_SOURCE = collections.namedtuple(
    "_SOURCE",
    "object source is_loose built without noinline is_interposable inline hot is_fat held"
    " gcc has_lto options",
    defaults=((), (), False, (), "", False, ()),
)
_BINARY = collections.namedtuple(
    "_BINARY",
    "name without keep_sections keep_symbols noinline walled linker takes_fat gcc options",
    defaults=((), (), (), (), (), "", False, "", ()),
)
_SCOPE = collections.namedtuple(
    "_SCOPE", "sources binaries cmake leave accepted hot", defaults=((),)
)


def level(words: Iterable[str]) -> str:
    """The optimisation level of a command."""
    last = ["-O0", *filter(_LEVEL.fullmatch, words)][-1]
    return "-O1" if last == "-O" else last


def configuration(words: Sequence[str]) -> str:
    """What tells a compile from that of its source in another configuration, such as Debug."""
    text = "\0".join(["", *words, ""])
    defines = re.findall(r"\0-([DU])\0?NDEBUG(?=[=\0])", text)
    machine = dict(re.findall(r"\0--?(target|mcpu|march)[=\0]([^\0]*)", text))
    parts = [level(words), *(["-DNDEBUG"] if defines[-1:] == ["D"] else [])]
    return " ".join([*parts, *(f"-{name}={machine[name]}" for name in sorted(machine))])


def unversioned(name: str) -> str:
    """A binary's name, as in libx.so.1.2.3, libx-1.2.so or app-1.2, less the version."""
    return re.sub(r"(?<=\.so)(\.\d+)+$|-\d+(\.\d+)+(?=(\.so)?$)", "", name)


def is_safe_name(name: str) -> bool:
    """Whether a symbol or a section can be named in a flag, in CMake and in a linker script."""
    return bool(_SAFE_NAME.fullmatch(name))


def _names(row: dict[str, Any], key: str) -> tuple[str, ...]:
    if key not in row:  # Most are absent, and each compile of a build reads every row.
        return ()
    names = tuple(items(row, key))
    if wrong := [n for n in names if not is_safe_name(n) or key == "without" and n not in _GROUPS]:
        raise ValueError(f"{wrong[0]!r} cannot be in {key}")
    return names


def _remaining(flags: Iterable[str], without: Iterable[str]) -> list[str]:
    without = set(without)
    without |= (
        set(map(build_flags.group_of, build_flags.WITH_LEVEL)) if "level" in without else set()
    )
    return [n for n in flags if ALL not in without and build_flags.group_of(n) not in without]


class Source(_SOURCE):
    """A compile, known as an `index.Entry` is, and the configuration that it was `built` in.

    It gets the plan's flags, `without` some groups of them. Its `hot` functions stay at the level
    that it was built with, for their speed, and its `held` ones for a guard. Under LTO, an object
    that `is_fat` has code beside its bitcode, so that any `ar` and any link can take it. The
    rest are repairs.

    One that gcc compiles has the release of that `gcc`, whether it `has_lto` as it is shipped, and
    `options` of its own.
    """

    @property
    def effect(self) -> tuple[object, ...]:
        """Equal for those that get the same flags."""
        return tuple(self[self._fields.index("without") :])

    @property
    def repairs(self) -> list[str]:
        words = [f"-mllvm=-force-attribute={name}:noinline" for name in self.noinline]
        words += [f"-mllvm=-force-attribute={name}:alwaysinline" for name in self.inline]
        return [*words, "-fsemantic-interposition"] if self.is_interposable else words

    def gcc_mark(self, names: Sequence[str]) -> str:
        """The symbol that gcc is to leave. Empty under LTO, where files cannot differ in that."""
        own, words = _remaining(names, self.without), for_compile(names, [self])
        if not words or "lto" in own or self.has_lto and "no-lto" not in own:
            return ""
        return marks.as_symbol(marks.of_flags(self.source, words))

    def to_json(self) -> dict[str, Any]:
        record = {"source": self.source, "object": self.object, "loose": self.is_loose}
        record |= {"built": self.built, "without": self.without, "noinline": self.noinline}
        record |= {"interposable": self.is_interposable, "inline": self.inline, "hot": self.hot}
        record |= {"held": self.held, "fat": self.is_fat}
        record |= {"gcc": self.gcc, "lto": self.has_lto, "options": self.options}
        return {key: value for key, value in record.items() if value}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Source:
        place = (
            need(row, "object"),
            need(row, "source"),
            take(row, "loose", bool),
            need(row, "built"),
        )
        repairs = _names(row, "without"), _names(row, "noinline"), take(row, "interposable", bool)
        return cls(
            *place,
            *repairs,
            _names(row, "inline"),
            _names(row, "hot"),
            take(row, "fat", bool),
            _names(row, "held"),
            take(row, "gcc", str),
            take(row, "lto", bool),
            gcc_options.checked(items(row, "options")),
        )


class Binary(_BINARY):
    """A link, known by the base name of what it makes. One that has a `linker` keeps GNU's.

    Its LTO inlines no `noinline` or `walled` function, and nothing into a `walled` one. With
    `takes_fat`, lld reads the bitcode of fat objects, and not their code. One that has `gcc` has
    the release that compiles for it, and the `options` of that gcc's LTO.
    """

    @property
    def script(self) -> str:
        """The file in the plan that keeps its sections, if it needs one."""
        name = re.sub(r"[^\w.+-]", "_", self.name, flags=re.A)
        return f"keep/{name}.ld" if self.keep_sections and "lld" not in self.without else ""

    def script_text(self) -> str:
        """For lld. Each description contradicts its own condition, so it keeps and never places."""
        kept = f"*({' '.join(self.keep_sections)})"
        return (
            "/* compiler-opt writes this. It keeps some sections from garbage collection. */\n"
            "OVERWRITE_SECTIONS {\n"
            f"  .keep.ro : ONLY_IF_RW {{ KEEP(INPUT_SECTION_FLAGS(!SHF_WRITE) {kept}) }}\n"
            f"  .keep.rw : ONLY_IF_RO {{ KEEP(INPUT_SECTION_FLAGS(SHF_WRITE) {kept}) }}\n"
            "}\n"
        )

    def flags(self, names: Iterable[str]) -> list[str]:
        """Those of a plan's flags that it gets."""
        kept = _remaining(names, self.without)
        kept = [n for n in kept if not self.linker or n not in build_flags.ONLY_FOR_LLD]
        return [n for n in kept if "lld" not in self.without or n not in build_flags.NEED_LLD]

    def repairs(self, names: Sequence[str], plan_path: str) -> list[str]:
        """For the linker itself. An attribute needs LTO's passes to be spelled out."""
        words = [f"--undefined={name}" for name in self.keep_symbols]
        kinds = [_PIPELINES[name] for name in self.flags(names) if name in _PIPELINES]
        words += ["--fat-lto-objects"] if self.takes_fat and kinds else []
        # LLVM inlines only between functions that agree on `noprofile`, which does nothing else.
        apart = sorted({*self.noinline, *self.walled})
        attributes = [f"{name}:noinline" for name in apart]
        attributes += [f"{name}:noprofile" for name in self.walled]
        if attributes and kinds:
            words.append(f"--lto-newpm-passes=forceattrs,{kinds[0]}")
            words += [f"--mllvm=-force-attribute={each}" for each in attributes]
            # LLVM stops at a function that has both.
            words += [f"--mllvm=-force-remove-attribute={name}:alwaysinline" for name in apart]
        mark = marks.script(marks.FLAGS, self.name) if self.mark(names) else ""
        return [*words, *(f"{plan_path}/{script}" for script in (self.script, mark) if script)]

    def for_gnu(self, names: Sequence[str], plan_path: str, plugin: str | None) -> list[str]:
        """For the linker itself, which loads LLVM's `plugin` if it gets LTO."""
        own = self.flags(names)
        loading = ["-plugin", plugin] if plugin and _PIPELINES.keys() & own else []
        return [*loading, *build_flags.for_lld(own), *self.repairs(names, plan_path)]

    def for_gcc(self, names: Sequence[str]) -> list[str]:
        """For the driver. Its LTO takes the other flags from the compiles."""
        own = self.flags(names) if self.gcc else []
        words = gcc_options.spelled(name for name in own if name in ("sections", "no-pie"))
        return words + [build_flags.CATALOGUE[name].driver for name in own if name == "no-pie"]

    def mark(self, names: Iterable[str]) -> str:
        """The symbol that shows its link to have had some flags. Empty if it gets none of them."""
        linking = [n for n in self.flags(names) if n not in _NOT_FOR_LINKS]
        return (
            marks.symbol(
                marks.FLAGS,
                *linking,
                *self.keep_sections,
                *self.keep_symbols,
                *self.noinline,
                *self.walled,
                *self.options,
            )
            if (linking or self.options) and self.name
            else ""
        )

    def to_json(self) -> dict[str, Any]:
        keys = ("binary", *self._fields[1:])
        return {key: value for key, value in zip(keys, self, strict=True) if value}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Binary:
        if (linker := take(row, "linker", str)) not in ("", CLANG, GCC, LD):
            raise ValueError(f"{linker!r} cannot be a linker")
        lists = (_names(row, key) for key in cls._fields[1:-4])
        of_gcc = take(row, "gcc", str), gcc_options.checked(items(row, "options"))
        return cls._make(
            [need(row, "binary"), *lists, linker, take(row, "takes_fat", bool), *of_gcc]
        )


class Scope(_SCOPE):
    """`cmake` has the build's `type` and `level` in CMake's terms, as far as they are known.

    `leave` and `hot` have the patterns of those flags, and `accepted` the violations that --allow
    overruled.
    """

    @property
    def hot_functions(self) -> set[str]:
        return {name for source in self.sources for name in source.hot}

    @property
    def gcc_options(self) -> set[str]:
        return {word for each in (*self.sources, *self.binaries) for word in each.options}

    def binary(self, name: str) -> Binary | None:
        same = (each for each in self.binaries if unversioned(each.name) == unversioned(name))
        return max(same, key=lambda each: each.name == name, default=None)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Scope:
        cmake = need(record, "cmake", dict)
        return cls(
            list(map(Source.from_json, items(record, "sources", dict))),
            list(map(Binary.from_json, items(record, "binaries", dict))),
            {key: need(cmake, key) for key in cmake},
            *(items(record, key) for key in ("leave", "accepted", "hot")),
        )


def _around_held(names: list[str], sources: Sequence[Source]) -> tuple[list[str], list[str]]:
    """A level for size would also change the passes that hot and held functions go through.

    So their file gets its attribute instead, on every other function.
    """
    hot = dict.fromkeys(name for source in sources for name in (*source.hot, *source.held))
    if not hot or not (levels := build_flags.SIZE_ATTRIBUTES.keys() & names):
        return names, []
    attribute = build_flags.SIZE_ATTRIBUTES[min(levels)]
    words = [f"-mllvm=-force-remove-attribute={name}:{attribute}" for name in hot]
    return [n for n in names if n not in levels], [f"-mllvm=-force-attribute={attribute}", *words]


def _of_sources(names: list[str], sources: Sequence[Source]) -> tuple[list[str], list[str]]:
    """The flags that stay, and the words that follow them."""
    names, words = _around_held(names, sources)
    if _PIPELINES.keys() & names and any(source.is_fat for source in sources):
        words.append("-ffat-lto-objects")
    return names, words + [word for source in sources for word in source.repairs]


def for_tool(kind: str, words: Sequence[str]) -> list[str]:
    """Some words for a linker, as it takes them or as a driver does."""
    return list(words) if kind == LD else [each for word in words for each in ("-Xlinker", word)]


def for_compile(names: Iterable[str], sources: Sequence[Source]) -> list[str]:
    """What a command gets that compiles some sources."""
    names = _remaining(names, {group for source in sources for group in source.without})
    if not any(source.gcc for source in sources):
        return build_flags.for_compile(*_of_sources(names, sources))
    is_fat = "lto" in names and any(source.is_fat for source in sources)
    options = dict.fromkeys(word for source in sources for word in source.options)
    return [*gcc_options.spelled(names), *(["-ffat-lto-objects"] if is_fat else []), *options]


def for_link(
    names: Iterable[str], binary: Binary, plan_path: str, sources: Sequence[Source] = ()
) -> list[str]:
    """What a link by clang gets, with the sources that the same command compiles."""
    names, own = binary.flags(names), binary.repairs(list(names), plan_path)
    without = {group for source in sources for group in source.without}
    compiling = _remaining(names, without)
    names = [n for n in names if n in compiling or not build_flags.CATALOGUE[n].compile]
    names, repairs = _of_sources(names, sources)
    if {"lto", "thin-lto"}.isdisjoint(names):
        own = [word for word in own if not word.startswith(("--lto-newpm", "--mllvm"))]
    return build_flags.for_link(names, repairs + for_tool(CLANG, own))
