"""A linker script's regions of memory, and how much of each a binary takes."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterable, Iterator

from compiler_opt.base import views
from compiler_opt.binary.image import Image
from compiler_opt.llvm.objects import elf_file

_IN_MAP = re.compile(r"^([^\s*]+)\s+0x([0-9a-f]+) +0x([0-9a-f]+)", re.M)
_COMMENT = re.compile(r"/\*.*?\*/|^[ \t]*#[^\n]*", re.S | re.M)
_HEAD = r"([\w.$-]+)\s*(?:\([^()]*\))?\s*:\s*(?:ORIGIN|org|o)\s*="
_REGION = re.compile(rf"{_HEAD}(.*?),?\s*\b(?:LENGTH|len|l)\s*=(.*?),?(?=\s+{_HEAD}|\s*\Z)", re.S)
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.$]*)\s*=\s*([^;={}]+?)\)?\s*;")
_NUMBER = re.compile(r"\b(0x[0-9a-f]+|\d+)([km]?)\b", re.I)
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
}


def of_map(text: str) -> list[views.Region]:
    """GNU ld lists them, and lld does not."""
    before, last_row, _ = text.partition("\n*default* ")  # Its heading may be in any language.
    table = before.rpartition("\n\n")[2] if last_row else ""
    return [views.Region(name, int(a, 16), int(b, 16)) for name, a, b in _IN_MAP.findall(table)]


def without_comments(script: str) -> str:
    return _COMMENT.sub(" ", script)


def of_script(text: str, image: Image) -> list[views.Region]:
    """Raises ValueError for an expression that cannot be worked out."""
    text, regions = without_comments(text), list[views.Region]()
    notes = (image.file.content(h) for h in image.file.headers if image.file.name(h) == ".comment")
    if any(b"LLD " in note for note in notes):  # GNU ld reads 020K as octal, and lld as decimal.
        text = re.sub(r"(?<![\w.$])0+(?=\d)", "", text)
    # The binary has each symbol's last word, which may have come from --defsym.
    known = {s.name: s.value for s in image.file.symbols(elf_file.SYMTAB) if s.section < 0}
    for name, expression in _ASSIGNMENT.findall(text):
        try:
            known.setdefault(name, _evaluate(expression, known))
        except ValueError:
            continue  # Most depend on the link, and no region on them.
    for block in re.findall(r"\bMEMORY\s*\{([^}]*)\}", text):
        for name, origin, length, _ in _REGION.findall(block):
            regions.append(views.Region(name, _evaluate(origin, known), _evaluate(length, known)))
            known |= {f"ORIGIN_{name}": regions[-1].origin, f"LENGTH_{name}": regions[-1].size}
    return regions


def _evaluate(expression: str, known: dict[str, int]) -> int:
    def number(match: re.Match[str]) -> str:
        base = 16 if match[1][:2].lower() == "0x" else 8 if match[1][0] == "0" else 10
        return str(int(match[1], base) << {"": 0, "k": 10, "m": 20}[match[2].lower()])

    def chosen(match: re.Match[str]) -> str:
        return f"({match[2] if match[1] in known else match[3]})"

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.Invert):
            return -value(node.operand) - isinstance(node.op, ast.Invert)
        return known[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))

    text = re.sub(r"\b(ORIGIN|LENGTH)\s*\(\s*(\w+)\s*\)", r"\1_\2", " ".join(expression.split()))
    text = re.sub(r"DEFINED ?\( ?(\w+) ?\) ?\?([^:]+):([^()]+)", chosen, text)
    try:
        return value(ast.parse(_NUMBER.sub(number, text), mode="eval").body)
    except (SyntaxError, KeyError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise ValueError(f"{text[:80]!r} cannot be worked out") from None


def extents(image: Image) -> Iterator[tuple[int, int]]:
    """Where each section is when the program runs, and where it is stored."""
    for header in image.outputs.values():
        if header.takes_addresses:
            yield header.address, header.size
            if header.type != elf_file.NOBITS:
                yield image.file.load_address(header), header.size


def fit(regions: list[views.Region], image: Image) -> bool:
    """Whether the binary may have been linked for them."""
    return all(
        any(r.origin <= start and start + size <= r.origin + r.size for r in regions)
        for start, size in extents(image)
    )


def holding(regions: Iterable[views.Region], address: int) -> views.Region | None:
    """The smallest that has an address."""
    holders = (each for each in regions if each.origin <= address < each.origin + each.size)
    return min(holders, key=lambda region: region.size, default=None)


def fill(regions: list[views.Region], image: Image) -> None:
    """As the linker's --print-memory-usage counts."""
    for start, size in extents(image):
        if region := holding(regions, start):
            region.used = max(region.used, start + size - region.origin)
