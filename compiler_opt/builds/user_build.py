"""The user's commands, and running the tests with or without a plan."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import files, identity
from compiler_opt.builds import shell, swapping
from compiler_opt.llvm import objects


class FlakyTestError(errors.Error):
    """The user's tests gave two answers for one build."""

    def __init__(self, failure: str) -> None:
        super().__init__(
            "the same build both failed and passed, so it is flaky and cannot judge a plan. Mend "
            f"that step or test, or leave it out. When it failed, {failure}"
        )


class ControlError(errors.Error):
    """A build or its tests failed without the setting that was suspected, so none is to blame."""

    def __init__(self, failure: str) -> None:
        super().__init__(
            f"with only what had passed before, {failure}\nSo no flag or rule is to blame. Make "
            "that command give the same result each time, and run again."
        )


def confirm_blame(
    failure: str, without_it: Callable[[], str | None], with_it: Callable[[], str | None]
) -> None:
    """Raises unless a step that has failed with a setting passes without it, and then fails again.

    A pass between two failures shows that the cause was neither an outage nor chance.
    """
    if control := without_it():
        raise ControlError(control)
    if not with_it():
        raise FlakyTestError(failure)


@dataclasses.dataclass(frozen=True)
class UserBuild:
    """Shell commands that make binaries and test them. A test returns how it failed, if it did."""

    command: str
    test_command: str | None
    binaries: Sequence[str]
    seconds: float
    test_seconds: float | None = None  # If tests have a deadline of their own.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def claim_tree(self) -> Iterator[None]:
        """Keeps out any run that has the same build, or a binary in the same directory."""
        places = {os.path.dirname(os.path.realpath(path)) for path in self.binaries}
        with contextlib.ExitStack() as stack:
            for place, *more in [*([each] for each in sorted(places)), [os.getcwd(), self.command]]:
                lock = files.cache_dir("trees", identity.fingerprint(place, *more)[:24])
                try:
                    os.makedirs(lock, exist_ok=True)
                except OSError:
                    break  # With no cache, there is nowhere for two runs to meet.
                if (descriptor := files.try_lock(lock)) is None:
                    raise errors.Error(
                        f"another run is building in {place}. Wait for it, or give each run a "
                        "build directory of its own."
                    )
                stack.callback(os.close, descriptor)
            yield

    def test(self, plan_path: str | None) -> str | None:
        if not self.test_command:
            return None
        plan = os.path.abspath(plan_path) if plan_path else ""  # A test command may build too.
        variables = {"COMPILER_OPT_POLICY": "", "COMPILER_OPT_PLAN": plan, **self.environment}
        seconds = self.test_seconds or self.seconds
        failure, printed = shell.run(self.test_command, variables, seconds)
        return f"--test_command {failure}:\n{printed}".rstrip() if failure else None

    def runs(self, binary: str, seconds: float) -> bool:
        """Whether the tests, which pass, fail or hang for so long if a binary cannot be run."""
        with swapping.unrunnable(binary):
            return bool(dataclasses.replace(self, test_seconds=seconds).test(None))

    def size(self) -> int:
        """The binaries' text, as they are now."""
        return sum(objects.symbol_table(path).text_size for path in self.binaries)

    def data_size(self) -> int:
        """Their initialised data, as far as it can be read."""
        return sum(map(objects.data_size, filter(objects.is_elf, self.binaries)))
