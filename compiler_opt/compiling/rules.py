"""A module's rules: the file that holds them, and the flags that give it to clang.

The file is the CSV that LLVM's `forceattrs` pass reads, which skips a line that has no comma.
"""

from __future__ import annotations

import zlib

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.compiling import attributes
from compiler_opt.llvm import llvm_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

# A rule is a number: calls to its function are inlined if LLVM's cost for them is lower.
ALWAYS, NEVER = 100_000, -100_000
# What clang prints for each rule whose function is gone. A link's threads mix up its parts.
NOISE = rb"(Function in CSV file at line |[0-9])* does not exist\.\n"

_COST, _THRESHOLD = "function-inline-cost", "function-inline-threshold"
_SAVES = "; saves "


def _llvm_options(path: str, content: bytes, options: Sequence[str], has_rules: bool) -> list[str]:
    if not has_rules and not options:
        return []
    stamp = f"{llvm_options.MARK}{zlib.crc32(content):08x}{zlib.adler32(content):08x}:noinline"
    reading = [f"-forceattrs-csv-path={path}"] if path else []
    # Without the full cost, LLVM gives up on a large callee before it looks at the rule.
    return [*reading, *(["-inline-cost-full"] if has_rules else []), *options, stamp]


def flags(path: str, content: bytes, options: Sequence[str] = ()) -> list[str]:
    """The flags, for the driver or for -cc1, that apply options and a file of rules, if any."""
    words = _llvm_options(path, content, options, bool(path))
    return [argument for option in words for argument in ("-mllvm", option)]


def link_flags(
    path: str, content: bytes, options: Sequence[str], passes: str, has_rules_before: bool
) -> list[str]:
    """lld's flags for options and a file of rules. Earlier rules are in its bitcode already."""
    path = path if passes else ""
    passes, options = pipeline(passes, bool(path), options)
    words = _llvm_options(path, content, options, bool(path) or has_rules_before)
    spelled_out = [f"--lto-newpm-passes={passes}"] if passes else []
    return spelled_out + [f"--mllvm={flag}" for flag in words]


def pipeline(passes: str, has_rules: bool, options: Sequence[str]) -> tuple[str, list[str]]:
    """The passes that a link must spell out, if any, and those of its options that are LLVM's."""
    own = [option for option in options if option not in llvm_options.ENDINGS]
    if passes and len(own) < len(options):
        endings = (text for name, text in llvm_options.ENDINGS.items() if name in options)
        return ",".join([passes, *endings]).replace("AGAIN", passes.partition(",")[2]), own
    return passes if has_rules else "", own


def can_name(symbol: str) -> bool:
    """Whether a line of the file can hold a function's name."""
    return symbol.isprintable() and "," not in symbol and symbol[:1] not in "# \ufffd"


def describe(rule: int) -> str:
    """A rule in words."""
    return {ALWAYS: "inline", NEVER: "do not inline"}.get(rule, f"inline below a cost of {rule}")


def line(symbol: str, rule: int) -> str:
    """A rule as LLVM reads it. Forcing `alwaysinline` would override its safety checks."""
    attribute = f"{_COST}={-rule}" if rule in (ALWAYS, NEVER) else f"{_THRESHOLD}={rule}"
    return f"{symbol},{attribute}\n"


def render(source: str, rules: Mapping[str, int], saved: Mapping[str, int]) -> bytes:
    """A file for people to review: sorted, with each rule's function and bytes above it."""
    from compiler_opt.llvm import demangle  # The launcher only reads.

    def comment(text: str) -> str:
        return "# " + "".join(c if c.isprintable() else "?" for c in text).replace(",", ";") + "\n"

    parts = [comment(f"Inlining rules for {source}")]
    for symbol, rule in sorted(rules.items(), key=lambda item: ("," in item[0], item)):
        function, _, attribute = symbol.partition(",")
        worth = f"{_SAVES}{saved.get(symbol, 0)} bytes"
        if attribute:
            parts += [comment(f"{attributes.describe(attribute)}{worth}"), f"{symbol}\n"]
            continue
        name = demangle.demangle(function)
        name = name if len(name) <= 240 else f"{name[:160]}...{name[-77:]}"
        parts += [comment(f"{describe(rule)}{worth}: {name}"), line(symbol, rule)]
    return "".join(parts).encode()


def read(path: str) -> tuple[bytes, dict[str, int], dict[str, int]]:
    """A file's content, its rules, and the bytes that its comments credit each with.

    An inlining rule is known by its function, and an attribute by its whole line.

    Clang reads the same file and ignores what it cannot use, so whatever it might misread is an
    error here.
    """
    try:
        content = files.read_bytes(path)
    except OSError as error:
        raise errors.PlanError(f"cannot read {path}: {error.strerror}.") from None
    text = content.decode(errors="replace").replace("\r\n", "\n")
    if "\0" in text or "\r" in text:
        raise errors.PlanError(f"clang cannot read {path}. Save it as UTF-8, with LF or CRLF.")
    rules: dict[str, int] = {}
    saved, worth = {}, ""
    for number, row in enumerate(text.split("\n"), 1):
        if row.lstrip("\ufeff \t")[:1] in ("", "#"):
            worth = row.partition(_SAVES)[2].partition(" ")[0]
            continue
        symbol, _, attribute = row.partition(",")
        if (rule := _rule(attribute)) is None or not can_name(symbol) or symbol.endswith(" "):
            raise errors.PlanError(
                f"{path}, line {number}: {row[:200]!r} is not a rule. Write SYMBOL,{_COST}={NEVER} "
                f"to inline, or ={ALWAYS} not to, with no spaces, quotes or byte-order mark."
            )
        symbol = row if attributes.describe(attribute) else symbol
        if symbol in rules:
            raise errors.PlanError(f"{path}, line {number}: {symbol} has a rule already.")
        rules[symbol], saved[symbol], worth = rule, int(worth) if worth.isdecimal() else 0, ""
    return content, rules, saved


def _rule(attribute: str) -> int | None:
    if attributes.describe(attribute):
        return ALWAYS
    name, _, value = attribute.partition("=")
    digits = value.removeprefix("-")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 6):
        return None
    if name == _COST and int(value) in (ALWAYS, NEVER):
        return -int(value)
    return int(value) if name == _THRESHOLD and len(digits) <= 5 else None
