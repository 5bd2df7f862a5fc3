"""The search's state on disk, a file for each unit, so that a later run goes on from it.

The settings themselves are in the plan, so losing this costs only time.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec

from compiler_opt import errors
from compiler_opt.base import files, identity, records, results
from compiler_opt.compiling import compiled
from compiler_opt.llvm.objects.parts import SymbolTable
from compiler_opt.shrink.plan import index
from compiler_opt.shrink.search import migration
from compiler_opt.shrink.search.unit_state import UnitState

FORMAT_VERSION = 3
_WHOLE = "search.json"
_Record = TypeVar("_Record")


class Stored(msgspec.Struct):
    """A unit's plain compile and state."""

    key: str
    objective: str
    plain: compiled.CompiledModule
    state: UnitState


class _Point(NamedTuple):
    compiles: int | float
    seconds: float
    saved: int | float


class _Curve(msgspec.Struct):
    key: str
    objective: str
    curve: list[_Point]


class Checkpoint:
    """`objective` stands for what is minimised, and `keys` for each unit's code and tools.

    `stored` has the units that have not changed.
    """

    def __init__(self, plan_path: str, objective: str, keys: Mapping[str, str]) -> None:
        self._path, self.objective = os.path.join(plan_path, index.SEARCH_STATE), objective
        self._keys, self._key = keys, identity.fingerprint(sorted(keys.items()))
        read = ((name, self._read(_file_name("module", name), Stored)) for name in keys)
        self.stored = {name: each for name, each in read if each and each.key == keys[name]}
        self._saved = {name: each.state for name, each in self.stored.items()}
        whole = self._read(_WHOLE, _Curve)
        is_ours = whole and (whole.key, whole.objective) == (self._key, objective)
        self.curve = [point._asdict() for point in whole.curve] if whole and is_ours else []

    def save(self, name: str, plain: compiled.CompiledModule, state: UnitState) -> None:
        if self._saved.get(name) is not state:
            self._saved[name], key = state, self._keys[name]
            self._write(_file_name("module", name), Stored(key, self.objective, plain, state))

    def save_curve(self, curve: results.Curve) -> None:
        self._write(_WHOLE, _Curve(self._key, self.objective, [_Point(**p) for p in curve]))

    def load_image(self, binary: str) -> SymbolTable | None:
        """A binary of this name as it was when it last matched the corpus."""
        return self._read(_file_name("binary", os.path.basename(binary)), SymbolTable)

    def save_image(self, binary: str, image: SymbolTable) -> None:
        self._write(_file_name("binary", os.path.basename(binary)), image)

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        if not os.path.lexists(path := os.path.join(self._path, name)):
            return None
        try:
            record = files.read_json(path, errors.PlanError)
            files.check_version(record, FORMAT_VERSION, path, errors.PlanError)
            if record["format_version"] == 2 and kind is Stored:
                record = migration.search_state(record, path)
            return records.convert(record, kind, path, errors.PlanError)
        except errors.PlanError as error:
            raise errors.PlanError(
                f"{error}\nDelete {self._path} to search afresh from the plan's rules."
            ) from None

    def _write(self, name: str, record: object) -> None:
        versioned = {"format_version": FORMAT_VERSION, **records.plain(record)}
        records.write(os.path.join(self._path, name), versioned)


def _file_name(kind: str, name: str) -> str:
    return f"{kind}-{identity.fingerprint(name)[:24]}.json"
