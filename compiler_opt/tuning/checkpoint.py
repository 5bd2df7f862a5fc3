"""The search's state on disk, a file for each module, so that a later run goes on from it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler_opt import errors, files
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.rl import environment, policy
from compiler_opt.tuning import flips, plan, search, trials

DIRECTORY = ".search"
FORMAT_VERSION = 1
# Stands for the builtin policy of any release in the files' names. It is the first one's digest.
_ANY_BUILTIN = "935ef28a26da8d1d56ae24d85d29dd0ce48e23ce1d8cc5c986b699ca8abd3ac6"


class Earlier(NamedTuple):
    """What an earlier run left: each module's plain build and state, and the whole's record."""

    plain: dict[str, flips.Build]
    states: dict[str, trials.State]
    whole: dict[str, Any]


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
    """A module's state is used only if it, its tools, the binaries and the policy are the same.

    An upgrade that brings another builtin policy keeps it.
    """

    def __init__(
        self,
        plan_path: str,
        env: environment.Environment,
        binaries: Sequence[str],
        policy_path: str,
    ) -> None:
        self._path = os.path.join(plan_path, DIRECTORY)
        files.write_atomically(os.path.join(self._path, ".gitignore"), b"*\n")
        self._digest = policy_path and policy.digest(policy_path)
        self._policy_name = _ANY_BUILTIN if policy_path == policy.BUILTIN else self._digest
        purpose = (list(binaries), self._policy_name)
        self._names = {
            module.name: _file_name(module.name, env.key(module), purpose)
            for module in env.corpus.modules
        }
        self._whole = _file_name(sorted(self._names.values()))
        self._saved: dict[str, trials.State] = {}

    def load(self) -> Earlier:
        earlier = Earlier({}, {}, self._read(self._whole))
        for module, name in self._names.items():
            with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
                record = self._read(name)
                state = trials.State(**record["state"] | {"build": _build(record["build"])})
                state.trials = {k: trials.Trial(*v) for k, v in state.trials.items()}
                earlier.plain[module], self._saved[module] = _build(record["plain"]), state
                is_current = record.get("policy_sha256", self._policy_name) == self._digest
                earlier.states[module] = state if is_current else state.without_policy()
        return earlier

    def save(self, found: search.Search) -> None:
        for module, target in found.survey.targets.items():
            if self._saved.get(module) is not target.state:
                state = self._saved[module] = target.state
                record = {
                    "plain": vars(target.plain),
                    "build": vars(state.build),
                    "state": vars(state) | {"build": None},
                    "policy_sha256": self._digest,
                }
                self._write(self._names[module], record)
        self._write(self._whole, {"default_size": found.default_size, "curve": found.curve})
        current = {".gitignore", self._whole, *self._names.values()}
        for name in set(os.listdir(self._path)) - current:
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


def _file_name(*parts: object) -> str:
    return environment.fingerprint(*parts)[:24] + ".json"
