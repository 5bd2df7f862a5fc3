"""Reports the modules that fail, and ends a run in which too many do."""

from __future__ import annotations

from compiler_opt import errors, progress
from compiler_opt.rl import executors, settings

_PRINTED_IN_FULL = 20


class Failures:
    def __init__(self, total: int) -> None:
        self._total = total
        self._allowed_share = settings.Compile().max_failure_share
        self.records: list[dict[str, str]] = []

    def add(self, name: str, failure: executors.Failure) -> None:
        self.records.append({"name": name, "message": failure.message})
        first_line = failure.message.partition("\n")[0]
        in_full = len(self.records) <= _PRINTED_IN_FULL
        progress.say(f"failed {name}: {failure.message if in_full else first_line}")

    def check(self) -> None:
        if len(self.records) > self._allowed_share * self._total:
            raise errors.Error(
                f"{len(self.records)} of {self._total} modules failed, which is more than "
                f"{self._allowed_share:.0%}. Fix the failures above, or allow more with "
                "--gin_bindings=Compile.max_failure_share=1."
            )
