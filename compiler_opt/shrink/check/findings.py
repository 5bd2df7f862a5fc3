"""What `check` finds out about a binary. The keys of a finding are its JSON."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, records, results, views
from compiler_opt.binary import linked
from compiler_opt.llvm import demangle, objects
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.check import audit
from compiler_opt.shrink.guards import comparison, guarded_build
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.guards.stack_budget import StackBudget
from compiler_opt.shrink.plan import applied, index
from compiler_opt.shrink.screen import screen

FORMAT_VERSION = 1
# By exit status. Where several apply, the lowest but 0 is the verdict.
VERDICTS = ("ok", "too large", "could not check", "plan broken")
OK, TOO_LARGE, COULD_NOT_CHECK, PLAN_BROKEN = range(4)


class Findings:
    """All that is known of one binary. `record` is the JSON, and `status` the verdict so far.

    The sizes are missing if the binary could not be read. `max_stack` is the limit of the deepest
    root, and `stack` has the roots. `baseline` has that binary's sizes, and `grew` each function's
    `name`, `symbol`, `before` and `after`, or is null if either is stripped.

    `plan` has whether it was `used`, the number of parts `applied`, those `not_applied` in words,
    and the `stale_hot` functions. With a build it also has the number of functions with `rules`,
    the `stale_rules`, the `broken_guards` as `guard`, `function` and `reason`, and the settings of
    the `guards` that are not the defaults. What was not checked is null.
    """

    def __init__(self, binary: str) -> None:
        self._binary, self._statuses = binary, set[int]()
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "binary": binary}
        self.record |= {"verdict": VERDICTS[OK], "problems": []}
        self.explained: views.Explanation | None = None

    @property
    def status(self) -> int:
        return min(self._statuses, default=OK)

    def fail(self, status: int, problem: str) -> None:
        """Notes a reason to fail."""
        self._statuses.add(status)
        self.record["problems"].append(problem)
        self.record["verdict"] = VERDICTS[self.status]

    def weigh(self, max_size: int | None) -> None:
        """Comes first."""
        self.record |= _size(self._binary) | {"max_size": max_size}
        if max_size is not None and (excess := self.record["size"] - max_size) > 0:
            self.fail(TOO_LARGE, f"{self._binary} is {excess:,} bytes over --max_size.")

    def compare(self, baseline: str) -> None:
        """Functions are listed only if neither binary is stripped."""
        self.record["baseline"] = {"binary": baseline, **_size(baseline)}
        if (growth := self.record["size"] - self.record["baseline"]["size"]) > 0:
            self.fail(TOO_LARGE, f"{self._binary} is {growth:,} bytes larger than {baseline}.")
        old, new = (linked.contents([path]).symbols for path in (baseline, self._binary))
        grown = [name for name in new if new[name] > old.get(name, 0)]
        rows = [
            {"name": demangle.demangle(n), "symbol": n, "before": old.get(n, 0), "after": new[n]}
            for n in sorted(grown, key=lambda name: (old.get(name, 0) - new[name], name))
        ]
        self.record["grew"] = rows if old and new else None

    def measure_stack(self, found: views.Explanation, budget: StackBudget) -> None:
        """A root that cannot be shown to stay within its budget does not pass."""
        deepest = budget.of(found.stack[0].symbol) if found.stack else budget.default
        self.record |= {"max_stack": deepest, "stack": records.plain(found.stack)}
        if not found.stack:
            why = " ".join(note for note in found.notes if "stack" in note)
            self.fail(COULD_NOT_CHECK, f"the stack of {self._binary} cannot be read. {why}")
            return
        budget.require_matches(root.symbol for root in found.stack)
        limited = [(r, most) for r in found.stack if (most := budget.of(r.symbol)) is not None]
        if over := [(root, root.bytes - most) for root, most in limited if root.bytes > most]:
            root, excess = over[0]
            way = " > ".join(name for name, _ in root.path)
            self.fail(TOO_LARGE, f"{root.name} needs {excess:,} bytes over --max_stack, by {way}.")
        elif doubtful := [r for r, most in limited if r.most is None or r.most > most]:
            root = min(doubtful, key=lambda root: (root.most is not None, -len(root.reasons)))
            bound = "has no bound" if root.most is None else f"may be up to {root.most:,} bytes"
            why = ", and ".join(root.reasons)
            self.fail(COULD_NOT_CHECK, f"the stack from {root.name} {bound}, since {why}.")

    def look_for_plan(self, plan: index.Index, path: str) -> set[str]:
        """Tells from the binary's marks which parts of a plan it was built with.

        Returns the hot functions that it should have a symbol for, and has not.
        """
        name, present, missing, lost_hot = applied.compare(plan, path, self._binary)
        is_empty = not (plan.changes_build or plan.has_rules)
        used = not missing if present or missing or is_empty else self._by_size(path)
        self.record["plan"] = {"path": path, "used": used, "applied": len(present)}
        self.record["plan"] |= {"not_applied": list(map(str, missing))}
        self.record["plan"] |= {"rules": None, "stale_rules": None, "broken_guards": None}
        if used is None:
            self.fail(
                COULD_NOT_CHECK,
                f"the plan in {path} leaves no mark in {self._binary}, whose size is not the one "
                "that it measured. Did every compile go through compiler-opt-cc or plan.cmake? If "
                "so, shrink or tune again.",
            )
        elif missing and not present:
            self.fail(PLAN_BROKEN, f"{self._binary} was not built with the plan in {path}.")
        elif missing and name != index.binary_name(self._binary):
            self.fail(
                PLAN_BROKEN,
                f"{self._binary} was built without {missing[0]}, and the plan is for {name}. If "
                "that was renamed, shrink or tune again.",
            )
        elif missing:
            more = f", and {len(missing) - 1} more of its parts" if missing[1:] else ""
            self.fail(
                PLAN_BROKEN,
                f"{self._binary} was built without {missing[0]}{more}. Rebuild from clean, with "
                "the plan in every compile and in the link.",
            )
        return lost_hot if used else set()

    def add_lost_hot(self, symbols: Iterable[str]) -> None:
        """Follows `look_for_plan`. Such a function may now be many times slower."""
        names = self.record["plan"]["stale_hot"] = sorted(map(demangle.demangle, symbols))
        if names:
            more = f", and {len(names) - 1} more" if names[1:] else ""
            self.fail(
                PLAN_BROKEN,
                f"the plan's hot list no longer fits the code, at {names[0]}{more}. So code that "
                "must be fast may be built for size. Shrink again.",
            )

    def _by_size(self, path: str) -> bool | None:
        """With no marks, only the very build that was measured can be known."""
        if not os.path.isfile(os.path.join(path, results.PLAN_RESULT)):
            return None
        result = results.PlanResult.read(path)
        return True if result.measured and result.policy_size == self.record["text"] else None

    def add_audit(self, audited: audit.Audit) -> None:
        """Follows `look_for_plan`."""
        stale = sorted(map(demangle.demangle, audited.stale))
        self.record["plan"] |= {"rules": len(audited.applying) + len(stale), "stale_rules": stale}
        self._add_violations(audited.violations)

    def add_guards(self, how: Guards, violations: Iterable[comparison.Violation]) -> None:
        """Follows `look_for_plan`. With the guards off, what they would find is unknown."""
        self.record["plan"] |= {
            "guards": how.changes(),
            "broken_guards": [] if how.enabled else None,
        }
        self._add_violations(violations)

    def _add_violations(
        self, violations: Iterable[screen.Violation | comparison.Violation]
    ) -> None:
        for each in violations:
            name, plan = demangle.demangle(each.name), self.record["plan"]
            plan["broken_guards"] = broken = plan["broken_guards"] or []
            broken.append({"guard": each.guard, "function": name, "reason": each.detail})
            if each.guard == guarded_build.CANNOT_SEE:
                self.fail(COULD_NOT_CHECK, f"{name} {each.detail}.")
            else:
                problem = f"the plan now breaks the {each.guard} guard: {name} {each.detail}."
                self.fail(PLAN_BROKEN, f"{problem} Shrink or tune again.")


def _size(path: str) -> dict[str, int]:
    if not os.path.isfile(path):
        raise errors.Error(f"{path} is not a file. Build first, or correct the path.")
    size = linked.footprint([path])
    with objects.parsing(path):
        headers = elf_file.ElfFile(files.read_bytes(path)).headers
    if not any(each.flags & elf_file.ALLOC and each.type == elf_file.PROGBITS for each in headers):
        raise errors.Error(
            f"{path} has no section of code or data, so it cannot be weighed. Name the linker's "
            "own output, and not a copy without its section table or with only debug information."
        )
    return {"size": size.flashed, "text": size.text, "data": size.data}
