"""The stack that each root really has, as --max_stack gives it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from compiler_opt import errors
from compiler_opt.shrink.screen import kept_names


def _parse(text: str) -> tuple[str, int]:
    root, _, count = text.rpartition("=")
    if not re.fullmatch(r"\s*(0[xX][0-9a-fA-F]+|[0-9]+)\s*", count):
        raise errors.Error(
            f"--max_stack {text} must be BYTES or ROOT=BYTES, as in 8192 or '^idle_task$=512'."
        )
    kept_names.check_patterns([root], "In --max_stack, the root")
    return root, int(count, 16 if "x" in count.lower() else 10)


class StackBudget:
    """The last entry that names a root counts for it, or else the last that names none."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._by_root = dict(map(_parse, entries))
        self.default = self._by_root.pop("", None)

    def of(self, symbol: str) -> int | None:
        named = (
            n for root, n in reversed(self._by_root.items()) if kept_names.matches(symbol, [root])
        )
        return next(named, self.default)

    def require_matches(self, roots: Iterable[str]) -> None:
        """Raises for a pattern that names none of a binary's roots, and so may be mistyped."""
        symbols = list(roots)
        for pattern in self._by_root:
            if not any(kept_names.matches(symbol, [pattern]) for symbol in symbols):
                raise errors.Error(
                    f"--max_stack {pattern}=... names no root. `compiler-opt explain` lists them. "
                    "Correct it, or take it out of `guards` in the plan's plan.json."
                )
