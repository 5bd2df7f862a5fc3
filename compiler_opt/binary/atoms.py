"""The functions and variables of a linked binary."""

from __future__ import annotations

import dataclasses
import functools
import re

from compiler_opt import errors
from compiler_opt.builds import link_inputs
from compiler_opt.llvm import link_map

# LTO tells local symbols of one name apart by a number, and names the parts and copies of one.
_SUFFIX = re.compile(r"(\.((llvm|__uniq|specialized|lto_priv|constprop|isra)\.)?\d+|\.cfi)+$")
# Where the compiler itself puts things.
USUAL_SECTION = re.compile(
    r"\.(l?text|data\.rel\.ro|[ls]?(?:ro)?data|[lst]?bss|tdata|gcc_except_table|tm_clone_table"
    r"|(?:pre)?init_array|fini_array|init|fini|[cd]tors|got|toc|gnu\.\w+|rel|rela|llvm\w*|ARM)"
    r"(?:\.(.*))?",
    re.S,
)


class CannotSeeError(errors.Error):
    """A guard lacks what it needs to judge a binary, and so must refuse it."""


def base_name(symbol: str) -> str:
    """A symbol's name as it is with and without LTO."""
    return _SUFFIX.sub("", symbol) or symbol


@dataclasses.dataclass(eq=False)
class Atom:
    """A function, a variable, or unnamed bytes. `image.py` says which."""

    symbol: str
    origin: link_inputs.Input
    source: link_map.InputSection
    address: int
    size: int
    is_code: bool
    is_global: bool = False
    is_weak: bool = False
    is_shared: bool = False  # One of several equal copies, as of an inline function.
    is_zeroed: bool = False  # Not stored in the file.
    is_writable: bool = False
    has_own_section: bool = False
    has_jump_table: bool = False
    # A script that names `.text` alone leaves each `.text.f` to the linker, which makes an output
    # section of it. No one placed it there, so all such of one kind count as one zone.
    is_orphan: bool = False
    before_link: bytes = b""  # Of code, as its object has it.
    names: set[str] = dataclasses.field(default_factory=set)  # With aliases, and what was folded.
    takes: set[Atom] = dataclasses.field(default_factory=set)  # Functions whose addresses it has.
    # By the address of each relocation: an atom, a symbol from outside, or a kind of constant.
    sites: dict[int, Atom | str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def name(self) -> str:
        return base_name(self.symbol) if self.symbol else f"the section {self.source.name}"

    @property
    def is_outlined(self) -> bool:
        """Whether it is a run of instructions that functions share, whose name means nothing."""
        return self.symbol.startswith("OUTLINED_FUNCTION_")

    @property
    def unit(self) -> str:
        return self.origin.unit

    @property
    def zone(self) -> tuple[str, str]:
        """Its output section, and the last symbol that a script set there before it."""
        return (
            (f".{self.kind}.*", "") if self.is_orphan else (self.source.output, self.source.after)
        )

    @functools.cached_property
    def kind(self) -> str:
        """Such as "text" or "rodata"."""
        return (
            usual[1] if (usual := USUAL_SECTION.fullmatch(self.source.name)) else self.source.name
        )
