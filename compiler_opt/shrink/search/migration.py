"""Carries forward what earlier releases stored: version 1 plans, and version 2 search states.

A version 1 plan holds the exact answers to replay for each module, in modules/BASENAME.json.
"""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from compiler_opt import errors
from compiler_opt.base import files, progress, records, results
from compiler_opt.compiling import overruling
from compiler_opt.llvm import session
from compiler_opt.problems import inlining
from compiler_opt.shrink.plan import index, placement
from compiler_opt.shrink.search import starts
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import UnitState

VERSION_1 = "version-1"  # Where such a plan's files go when its successor is written.


class Answers(msgspec.Struct):
    """A module's decisions as 0s and 1s, and a checksum of those and their questions."""

    name: str
    source: str
    decisions: str | list[str] = ""
    checksum: str = ""  # Empty if the heuristic is best.


class _Index(msgspec.Struct):
    files: list[str]


class Version1Plan:
    """A plan of answers to replay. `answers` has those for a corpus, by module."""

    def __init__(self, path: str, modules: Mapping[str, placement.Paths]) -> None:
        names = filter(files.is_inside, _read(os.path.join(path, index.FILE_NAME), _Index).files)
        self._path, self._files = path, [os.path.join("modules", name) for name in names]
        by_name: dict[str, list[Answers]] = {}
        for entry in (e for n in self._files for e in _read(f"{path}/{n}", list[Answers])):
            by_name.setdefault(os.path.basename(entry.source), []).append(entry)
        self.answers = {}
        for name, (source, output) in modules.items():
            # A source whose directory is not the entry's is another file of the same name.
            same = [
                entry
                for entry in by_name.get(os.path.basename(source), ())
                if index.shared_ending(entry.source, source)
                > min(entry.source.count("/"), source.count("/"))
            ]
            best = max(same, key=lambda e: index.shared_ending(e.name, output), default=None)
            if best and best.checksum:
                self.answers[name] = best

    def copy_aside(self) -> list[str]:
        """Returns the files to remove once the new plan is written."""
        aside = os.path.join(self._path, VERSION_1)
        progress.say(f"Turning the version 1 plan into rules. Its files go to {aside}.")
        states = glob.glob(f"{index.SEARCH_STATE}/{'[0-9a-f]' * 24}.json", root_dir=self._path)
        names = [*self._files, *states]
        for name in [
            *names,
            results.PLAN_RESULT,
            index.FILE_NAME,
            f"{index.SEARCH_STATE}/.gitignore",
        ]:
            if os.path.isfile(source := os.path.join(self._path, name)):
                target = os.path.join(aside, name)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copy2(source, target)
        return names


def _read(path: str, kind: Any) -> Any:
    return records.convert(files.read_json(path, errors.PlanError), kind, path, errors.PlanError)


def from_answers(job: Job, answers: Answers) -> UnitState:
    """The module under the rules that come closest to its answers, if its code is the same."""
    bits = [int(bit == "1") for bit in "".join(answers.decisions)]
    unit = overruling.ChannelUnit(job.policy_module.compile, lambda: session.Replay(bits))
    climb = UnitClimb(dataclasses.replace(job, unit=unit))
    try:
        code, episode, checksum = climb.compile({}), unit.last.episode, 0
    except errors.PlanError:
        return climb.result()
    # Asking for remarks, as tuning does, can change the heuristic's opinion.
    skipped = episode.header.spans.get(inlining.INLINING.default_feature, slice(0, 0))
    for question, answer in zip(episode.observations, episode.decisions, strict=True):
        kept = question[: skipped.start] + question[skipped.stop :]
        checksum = zlib.crc32(kept + (b"1" if answer else b"0"), checksum)
    if f"{checksum:08x}" != answers.checksum:
        return climb.result()
    return starts.imitating(dataclasses.replace(job, state=climb.result()), code)


def search_state(old: dict[str, Any], path: str) -> dict[str, Any]:
    """A unit's record. Version 2 told the kinds of setting apart by their first letters."""

    def setting(key: str) -> str:
        if key.startswith("<"):
            return f"rule:before:{key[1:]}"
        return f"option:unit:{key}" if re.match(r"-(?!\[)", key) else f"rule:unit:{key}"

    def code(record: dict[str, Any]) -> dict[str, Any]:
        def call(key: str, inlined: int, cost: int) -> list[object]:
            _, scope, callee = setting(key).split(":", 2)
            return [callee, inlined, inlined, cost, scope]

        return record | {
            "calls": {f: [call(*c) for c in made] for f, made in record["calls"].items()}
        }

    try:
        kept = ("compiles", "seconds_per_compile", "drop_costs", "preferences")
        state = {key: old[key] for key in kept} | {"code": code(old["code"] or old["plain"])}
        for name, was in (("settings", "rules"), ("saved", "saved"), ("refusals", "refusals")):
            state[name] = {setting(key): value for key, value in old[was].items()}
        state["trials"] = {
            re.sub(r"(?<=\d )(.*)", lambda key: setting(key[1]), name, count=1): attempt
            for name, attempt in old["trials"].items()
        }
        if old["expected_gain"] is not None:
            state["expected_gain"] = old["expected_gain"]
        return old | {"plain": code(old["plain"]), "state": state}
    except (LookupError, TypeError, AttributeError):
        raise errors.PlanError(f"{path} is damaged.") from None
