"""The JSON that `evaluate`, `tune` and `train` write, for `report`. The names are the format."""

from __future__ import annotations

import enum
import json
import os
import re
from typing import Any, Literal, TypedDict

from msgspec import Struct, field

from compiler_opt import errors
from compiler_opt.base import files, records, views

FORMAT_VERSION = 1
PLAN_RESULT = "result.json"
TRAINING_LOG = "training.json"
_DIRECTORIES = re.compile(r"^/.*/|(?<=[ =(])/(?:[^\s/]+/)+")

Curve = list[dict[str, float]]


class FailedModule(TypedDict):
    """A module that could not be compiled, and why."""

    name: str
    message: str


class ModuleSizes(TypedDict):
    """One module's object bytes under clang's heuristic, and under the policy."""

    name: str
    default_size: int
    policy_size: int


class Change(Struct):
    """Something's bytes without the plan and with it."""

    name: str
    default_size: int
    policy_size: int


class TunedModule(Change):
    """A module's object, the compiles that it got, and whether it reaches a binary."""

    compiles: int
    linked: bool


class FunctionSizes(Change):
    """A function's code, or its frame."""

    module: str


class SectionSizes(Change):
    """A section of the binaries. Those that are text add up to the totals."""

    is_text: bool


class Decision(Struct):
    """A choice of the search, and the bytes that it saved when it was found."""

    callee: str
    caller: str
    inline: bool
    rule: str  # In words.
    saved: int
    module: str


class ChosenOption(Struct):
    """One of LLVM's options, set for a module or a link, and the bytes that it saved."""

    option: str
    saved: int
    module: str


class RefusedRule(Struct):
    """A rule for `callee` that a guard refused, since `function` would have suffered by it."""

    callee: str
    guard: str
    function: str
    reason: str
    cost: int
    module: str


class Exports(Struct):
    """How the binaries' weak exported symbols changed. Only a real build shows new ones."""

    gone: list[str] = []
    new: list[str] = []


class Footprint(Struct):
    """Binaries' bytes. `stripped` is their files' size, if there is a tool to strip them."""

    text: int
    data: int
    stripped: int | None
    padding: int = 0  # Of the text, what only fills a page.

    @property
    def flashed(self) -> int:
        """What `shrink` minimises and `check` limits."""
        return self.text + self.data

    def cost(self, shipped: Footprint) -> int:
        """Its content, so that padding hides no saving, and any page that it adds."""
        pages = max(self.flashed - shipped.flashed, 0) if self.padding or shipped.padding else 0
        return self.flashed - self.padding + pages


class Step(Footprint):
    """A build: "as shipped", then with "free flags", "options", "attributes" and "rules"."""

    name: str = ""
    estimated: bool = False  # From the search's credit, where a build would have taken too long.


class RepairMade(Struct):
    """A change to where flags apply, in words, and the violation that it mends."""

    repair: str
    guard: str
    reason: str


class RepairRound(Struct):
    """Repairs that were made together, and the text and data that they added."""

    changes: list[RepairMade]
    cost: int = 0


class Outcome(str, enum.Enum):
    """What came of a trial of build flags."""

    USED = "used"
    NO_GAIN = "no gain"
    BROKE = "broke"  # The build or its tests failed.
    REFUSED = "refused"  # By a guard, or by the limit on speed.
    NOT_ALLOWED = "not allowed"
    NOT_TRIED = "not tried"


class FlagTrial(Struct):
    """What came of adding some build flags to the best so far. `saved` is in text and data."""

    names: list[str]
    flags: str
    outcome: Outcome
    reason: str = ""
    saved: int | None = None
    repairs: list[RepairRound] = []


class StackDepth(Struct):
    """From a binary's entry, as shipped and with the plan: by `direct` calls, and at `most`.

    The second takes each pointer to lead to every function whose address is taken, and is None
    where there is no bound. Neither counts a shared library's code.
    """

    binary: str
    root: str
    direct: list[int]
    most: list[int | None]


class Ratio(Struct):
    """A cost over the shipped build's, with its interval."""

    middle: float
    low: float
    high: float

    def __str__(self) -> str:
        is_exact = f"{self.low:.3f}" == f"{self.high:.3f}"
        return f"{self.middle:.3f}x" + ("" if is_exact else f" ({self.low:.3f} to {self.high:.3f})")


class SpeedTrial(Struct):
    """A build that was benchmarked, and its text and data. `cpu_time` confirms instructions."""

    name: str
    size: int
    verdict: Literal["met", "exceeded", "unknown"]
    cost: Ratio
    cpu_time: Ratio | None = None


class Speed(Struct):
    """`limit` is in percent, and `measure` says in words what a cost is."""

    limit: float
    measure: str
    plan: SpeedTrial
    tried: list[SpeedTrial]


class PlanResult(Struct, tag_field="kind", tag="plan"):
    """What a plan saves, and where."""

    default_size: int
    policy_size: int
    predicted_size: int = 0
    format_version: int = FORMAT_VERSION
    counts: Literal["linked", "object"] = "linked"
    measured: bool = True
    compiles: int = 0
    interrupted: bool = False
    settings: dict[str, Any] = {}
    failures: list[FailedModule] = []
    curve: Curve = []
    modules: list[TunedModule] = []
    rules: int = 0
    attributes: int = 0
    credit: dict[str, int] = {}  # By kind of setting, the bytes that each saved when it was found.
    options: list[ChosenOption] = []
    decisions: list[Decision] = []
    refusals: list[RefusedRule] = []
    dropped_by_tests: list[str] = []
    exports: Exports = field(default_factory=Exports)
    functions: list[FunctionSizes] = []
    frames: list[FunctionSizes] = []  # Bytes of stack, and 0 for a function that has no code.
    # These come from real builds.
    sections: list[SectionSizes] = []
    steps: list[Step] = []
    flags: list[FlagTrial] = []
    stack: list[StackDepth] = []
    binaries: list[views.Explanation] = []  # Each against the one that is shipped.
    speed: Speed | None = None
    hot: list[str] = []
    shipped_level: str = ""
    choices: list[str] = []  # What the build asks for on purpose, and so keeps.
    notes: list[str] = []  # Sentences on what is flashed, and on whether it fits.
    # The sources that plan.cmake cannot reach, if CMake builds.
    beyond_cmake: list[str] | None = None

    def to_json(self) -> bytes:
        """Less what a command printed, and less the paths of this machine."""
        record = records.plain(self)
        for row in record["flags"]:
            if row["outcome"] == "broke":
                row["reason"] = row["reason"].partition(": ")[0]
        for row in record["failures"]:
            row["message"] = row["message"].partition("\n")[0]
        return f"{json.dumps(without_paths(record), indent=1)}\n".encode()

    @classmethod
    def read(cls, plan_path: str) -> PlanResult:
        path = os.path.join(plan_path, PLAN_RESULT)
        return records.convert(load(path), cls, path, errors.PlanError)


class _Common(TypedDict):
    format_version: int
    kind: Literal["evaluation", "training"]
    settings: dict[str, Any]
    failures: list[FailedModule]


class _Spills(TypedDict, total=False):
    default_spill_cost: float
    policy_spill_cost: float


class Evaluation(_Common, _Spills):
    """A policy against the heuristic."""

    default_size: int
    policy_size: int
    counts: Literal["linked", "object"]
    measured: bool
    modules: list[ModuleSizes]


def without_paths(value: Any) -> Any:
    """A record or a text, with each absolute path cut to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_paths, value))
    return _DIRECTORIES.sub("", value) if isinstance(value, str) else value


class TrainingLog(_Common):
    """A training run so far. `importance` is empty until it ends."""

    rounds: int
    best_round: int | None
    headline: str
    curve: Curve
    importance: dict[str, float]


def load(path: str) -> dict[str, Any]:
    """Reads any of the three, from its file or from the directory of a plan or a training run."""
    if os.path.isdir(path):
        paths = [os.path.join(path, name) for name in (PLAN_RESULT, TRAINING_LOG)]
        if not (present := list(filter(os.path.exists, paths))):
            raise errors.Error(
                f"{path} has no {PLAN_RESULT} or {TRAINING_LOG}. Give a plan, a training run's "
                "root_dir, or the file that `evaluate` wrote."
            )
        path = present[0]
    result = files.read_json(path, errors.Error)
    if isinstance(result, dict) and "modules" in result:
        # Totals and modules are enough, so that users' own scripts can write one.
        implied = {"format_version": 1, "kind": "evaluation", "counts": "object", "measured": True}
        result = implied | result
    files.check_version(result, FORMAT_VERSION, path, errors.Error)
    return dict(result)
