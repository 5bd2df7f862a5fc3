"""The build flags that a plan may hold. It stores their names, whose meanings never change."""

from __future__ import annotations

import collections

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


_FLAG = collections.namedtuple(
    "_FLAG", "compile driver linker group risk", defaults=("", "", "", "", "")
)


class Flag(_FLAG):
    """Words for a compile, for the driver in a link, and for the linker itself.

    Flags of one `group` exclude each other. One with a `risk` can change behaviour, the ABI or the
    platforms that a binary runs on, and is used only if the user allows it.
    """

    @property
    def words(self) -> str:
        return " ".join(
            filter(None, [self.compile, self.driver, self.linker and f"-Wl,{self.linker}"])
        )


_LTO_RISK = (
    "Check that no code relies on a call into another file staying a call, as a critical section, "
    "a wait for an interrupt or a switch of threads may. Check too that secrets are wiped in a "
    "way that the compiler may not remove."
)
CATALOGUE = {
    "Oz": Flag("-Oz", group="level"),
    "Os": Flag("-Os", group="level"),
    "sections": Flag("-ffunction-sections -fdata-sections"),
    "lld": Flag(driver="-fuse-ld=lld"),
    "gc-sections": Flag(linker="--gc-sections"),
    "icf": Flag(linker="--icf=safe", group="icf"),
    "merge-strings": Flag(linker="-O2"),
    "lto": Flag("-flto=full", group="lto", risk=_LTO_RISK),
    "thin-lto": Flag("-flto=thin", group="lto", risk=_LTO_RISK),
    "no-lto": Flag(
        "-fno-lto", group="lto", risk="The build has LTO of its own, and may rely on it."
    ),
    "frame-pointer": Flag("-fno-omit-frame-pointer -momit-leaf-frame-pointer", group="frames"),
    "omit-frame-pointer": Flag("-fomit-frame-pointer", group="frames"),
    "save-restore": Flag("-msave-restore"),
    "relax": Flag("-mrelax", risk="The build has -mno-relax, as a loader or a patcher may need."),
    "tail-calls": Flag(
        "-foptimize-sibling-calls", risk="Backtraces lose each function that ends in a call."
    ),
    "no-frame-pointer": Flag(
        "-fomit-frame-pointer", group="frames", risk="Backtraces that follow frames break."
    ),
    "icf-all": Flag(
        linker="--icf=all", group="icf", risk="Pointers to different functions may compare equal."
    ),
    "packed-relocations": Flag(
        linker="-zpack-relative-relocs",
        risk="Its loader must read packed relocations, as glibc 2.36 and musl 1.2.4 do.",
    ),
    "no-unwind-tables": Flag(
        "-fno-asynchronous-unwind-tables -fno-unwind-tables",
        risk="Backtraces and profiles break, and so do exceptions that pass through C.",
    ),
    "hidden-visibility": Flag(
        "-fvisibility=hidden -fvisibility-inlines-hidden",
        risk="Only the symbols that the source marks as visible are exported.",
    ),
    "no-plt": Flag(
        "-fno-plt", risk="Every call to a shared library is bound when the program loads."
    ),
    "no-pie": Flag(
        "-fno-pie", "-no-pie", risk="The program's own code is at one address in every run."
    ),
    "virtual-function-elimination": Flag(
        "-fvisibility=hidden -fwhole-program-vtables -fvirtual-function-elimination",
        risk="Every class must be whole inside the link, and LLVM has had miscompiles from it.",
    ),
}
LTO = frozenset(("lto", "thin-lto"))
UNDO_CHOICES = ("relax", "tail-calls", "no-frame-pointer")  # That the build has made.
NEED_LLD = frozenset(("icf", "merge-strings", "lto", "thin-lto", "icf-all", "packed-relocations"))
ONLY_FOR_LLD = NEED_LLD - LTO | {"lld"}  # GNU's linkers do LTO by a plugin.
# These change every function's code, so a source that keeps its own level goes without them too.
WITH_LEVEL = frozenset(
    ("frame-pointer", "omit-frame-pointer", "no-frame-pointer", "save-restore", "tail-calls")
)
# What stands for a level in a file that has hot functions, and so keeps its own.
SIZE_ATTRIBUTES = {"Oz": "minsize", "Os": "optsize"}
HIDE_SYMBOLS = frozenset(("hidden-visibility", "virtual-function-elimination"))
HEADERS = (".pch", ".gch", ".pcm")  # Compiled, they must have the flags of those that use them.
# A build with -Werror must not fail for a flag that one of its commands has no use for.
QUIETLY = "--start-no-unused-arguments", "--end-no-unused-arguments"


def group_of(name: str) -> str:
    """What a source or a link goes without, if it is to go without a flag."""
    return CATALOGUE[name].group or name


def _words(names: Iterable[str], field: str) -> list[str]:
    return [word for name in names for word in getattr(CATALOGUE[name], field).split()]


def _quietly(words: list[str]) -> list[str]:
    return [QUIETLY[0], *words, QUIETLY[1]] if words else []


def for_compile(names: Iterable[str], more: Iterable[str] = ()) -> list[str]:
    """What a compile by clang gets."""
    return _quietly([*_words(names, "compile"), *more])


def for_link(names: Iterable[str], more: Iterable[str] = ()) -> list[str]:
    """What a link by clang gets. LTO takes its level and its sections from the compile flags."""
    linker = [f"-Wl,{word}" for word in for_lld(names)]
    return _quietly([*_words(names, "compile"), *_words(names, "driver"), *linker, *more])


def for_lld(names: Iterable[str]) -> list[str]:
    """What a link gets that calls lld itself."""
    return _words(names, "linker")


def describe(names: Iterable[str]) -> str:
    """As a user would type them, for either compiler."""
    return " ".join(CATALOGUE[name].words for name in names).replace("-flto=full", "-flto")


def combined(names: Iterable[str], more: Iterable[str]) -> tuple[str, ...]:
    """Some flags with more, each of which replaces any other of its group."""
    chosen = {group_of(name): name for name in (*names, *more)}
    return tuple(name for name in CATALOGUE if name in chosen.values())
