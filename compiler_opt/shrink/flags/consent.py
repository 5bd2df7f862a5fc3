"""Which build flags the user has agreed to, and what to tell them of the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt.shrink.plan import build_flags

_ANOTHER_LINKER = (
    "Or give a --test_command that runs the binary, since another linker can bring out undefined "
    "behaviour."
)


class Consent(NamedTuple):
    """The names given to --allow, and the two facts about a build that count as consent."""

    allowed: frozenset[str] = frozenset()
    is_tested: bool = False  # Whether the tests run every named binary.
    has_lto: bool = False  # Whether the build has LTO in each file that a plan could give it.

    def objection(self, names: Sequence[str]) -> str:
        """The risks of those of some flags that lack consent. Empty if all have it."""
        lacking = [name for name in names if not self._covers(name)]
        risks = [str(build_flags.CATALOGUE[name].risk) for name in lacking if name != "lld"]
        return " ".join(risks) or (_ANOTHER_LINKER if lacking else "")

    def _covers(self, name: str) -> bool:
        if name in self.allowed:
            return True
        if name == "lld":
            return self.is_tested or not build_flags.LTO.isdisjoint(self.allowed)
        if name in build_flags.LTO:
            return self.has_lto or "lto" in self.allowed
        return not build_flags.CATALOGUE[name].risk

    def overrules_guards(self, names: Sequence[str]) -> bool:
        """For a flag that needs no --allow, giving one accepts what cannot be repaired."""
        is_plain = not Consent().objection(names)
        asked = {*names} - {"sections"} if "gc-sections" in names else {*names}
        return is_plain and asked <= self.allowed
