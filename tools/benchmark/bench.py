"""What the benchmark's sections share: its directory, its projects and timing."""

from __future__ import annotations

import functools
import json
import pathlib
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compiler_opt.data import corpus
from tools.benchmark import packages, projects


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def percent(before: float, after: float) -> float:
    return round(100 * (1 - after / before), 2)


def mean_percent(savings: Iterable[float]) -> float:
    """The saving of the sizes' geometric mean."""
    return percent(1, statistics.geometric_mean(1 - saving / 100 for saving in savings))


def merge_corpora(parts: Mapping[str, pathlib.Path], path: pathlib.Path) -> pathlib.Path:
    """Each part's modules go under its name."""
    names, origin = [], {}
    for name, source in parts.items():
        shutil.copytree(source, path / name, dirs_exist_ok=True)
        part = corpus.load(str(source))
        names += [f"{name}/{module.name}" for module in part.modules]
        origin = {"compiler": part.origin["compiler"]}
    corpus.write_description(str(path), names, False, origin)
    return path


class Bench:
    def __init__(
        self, work: pathlib.Path, minutes: float | None = None, only: Sequence[str] = ()
    ) -> None:
        self.work, self.minutes, self.only = work, minutes, only

    def chosen(self, found: Sequence[projects.Checkout]) -> list[projects.Checkout]:
        """Those that --only names, or all."""
        return [checkout for checkout in found if not self.only or checkout.name in self.only]

    def named(self, names: Sequence[str], on_request: Sequence[str] = ()) -> list[str]:
        """As `chosen`. Those `on_request` are measured only where --only names them."""
        return [n for n in (*names, *on_request) if n in (self.only or names)]

    def checkouts(self, chosen: Sequence[packages.Project]) -> list[projects.Checkout]:
        return [projects.Checkout(project, self.work).prepare() for project in chosen]

    def scratch(self, name: str) -> pathlib.Path:
        path = self.work / "scratch" / name
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(exist_ok=True)
        return path

    @functools.cached_property
    def corpus(self) -> pathlib.Path:
        """The five benchmark projects as one corpus."""
        found = {each.name: each.corpus for each in self.checkouts(packages.BENCHMARK)}
        return merge_corpora(found, self.work / "corpus")

    def figures(self, section: str) -> dict[str, Any]:
        """What another section found when it last ran."""
        path = self.work / f"{section}.json"
        if not path.exists():
            raise SystemExit(f"Run the section {section} first.")
        return dict(json.loads(path.read_text()))
