"""The search's state on disk, a file for each module, so that a later run goes on from it."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from compiler_opt import errors, files
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.rl import environment
from compiler_opt.tuning import flips, module_search, plan, search

DIRECTORY = ".search"
FORMAT_VERSION = 1


def _build(record: dict[str, Any]) -> flips.Build:
    return flips.Build(
        {
            caller: [flips.Call(*call) for call in calls]
            for caller, calls in record["calls"].items()
        },
        {
            name: Piece(size, linkage, tuple(references), *rest)
            for name, (size, linkage, references, *rest) in record["pieces"].items()
        },
        record["answers"] and plan.Answers(*record["answers"]),
    )


class Checkpoint:
    """A module's state is used only if it, its tools and the `purpose` are what they were."""

    def __init__(self, plan_path: str, env: environment.Environment, purpose: object) -> None:
        self._path = os.path.join(plan_path, DIRECTORY)
        files.write_atomically(os.path.join(self._path, ".gitignore"), b"*\n")
        self._names = {
            module.name: environment.fingerprint(module.name, env.key(module), purpose)[:24]
            + ".json"
            for module in env.corpus.modules
        }
        self._whole = environment.fingerprint(sorted(self._names.values()))[:24] + ".json"
        self._saved: dict[str, module_search.State] = {}

    def load(self) -> tuple[dict[str, tuple[flips.Build, module_search.State]], dict[str, Any]]:
        """Returns each known module's plain build and state, and what is known of the whole."""
        known = {}
        for module, name in self._names.items():
            with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
                record = self._read(name)
                state = module_search.State(**record["state"] | {"build": _build(record["build"])})
                state.trials = {k: module_search.Trial(*v) for k, v in state.trials.items()}
                known[module] = _build(record["plain"]), state
                self._saved[module] = state
        return known, self._read(self._whole)

    def save(self, found: search.Search) -> None:
        for module, target in found.targets.items():
            if self._saved.get(module) is not target.state:
                state = self._saved[module] = target.state
                record = {"plain": vars(target.plain), "build": vars(state.build)}
                self._write(self._names[module], {**record, "state": vars(state) | {"build": None}})
        self._write(self._whole, {"default_size": found.default_size, "curve": found.curve})
        for name in set(os.listdir(self._path)) - {
            ".gitignore",
            self._whole,
            *self._names.values(),
        }:
            os.unlink(os.path.join(self._path, name))

    def _read(self, name: str) -> dict[str, Any]:
        path = os.path.join(self._path, name)
        try:
            record = files.read_json(path, errors.PlanError)
            files.check_version(record, FORMAT_VERSION, path, errors.PlanError)
        except errors.PlanError:
            return {}  # Searching again costs only time.
        return dict(record)

    def _write(self, name: str, record: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **record}, separators=(",", ":"))
        files.write_atomically(os.path.join(self._path, name), text.encode())
