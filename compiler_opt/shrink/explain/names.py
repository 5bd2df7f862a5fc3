"""Symbols' names as people read them."""

from __future__ import annotations

import re

from compiler_opt.llvm import demangle

shown = demangle.demangle
# An operator's own brackets, and the other brackets that are part of a name.
_TOKEN = re.compile(
    r"operator ?(?:<=>|<<=?|>>=?|->\*?|[<>]=?|\(\))|\(anonymous namespace\)"
    r"|[^<>()o]+|.",
    re.S,
)
_QUALIFIERS = re.compile(r"( (const|volatile|&&?|\[clone [^\]]*\]))+(?=::|$)")
_ROLE = re.compile(r"(?:[\w -]+ (?:for|to) )?")


def grouped(symbol: str) -> str:
    """Less arguments, and so the same for every instance of a template, and every overload."""
    if re.fullmatch(r"OUTLINED_FUNCTION_\w+", symbol):
        return "(outlined code)"
    if (name := shown(symbol)) == symbol:
        return symbol
    kept, depth = [], 0
    for token in _TOKEN.findall(name):
        depth += token in ("<", "(")
        if not depth or depth == 1 and token in ("<", ">"):
            kept.append(token)
        depth -= token in (">", ")") and depth > 0
    name = _QUALIFIERS.sub("", "".join(kept))
    role = "".join(_ROLE.findall(name)[:1])
    # A function template's name follows the type that it returns.
    return role + re.sub(
        r"^(?:(?!operator|\(anonymous)[^(])*[\w>*&] (?=[\w(])", "", name[len(role) :]
    )
