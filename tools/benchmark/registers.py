"""Register allocation's policies: their training, and what they save on C that they never saw."""

from __future__ import annotations

import pathlib
import re
import shutil
from collections.abc import Sequence
from typing import Any

from compiler_opt.data import corpus
from compiler_opt.problems import catalogue
from compiler_opt.rl import problem_runner
from tools.benchmark import bench, firmware, learning, packages, projects, shipped, tuning

_PROBLEMS = ("priority", "eviction")
_ON_BOTH_TARGETS, _ON_X86 = "libuv1 libogg json-c libyaml jansson cjson", "libevent openjpeg2"
_MINUTES_OF_TUNING = 2


def _on_thumb(checkouts: Sequence[projects.Checkout]) -> list[projects.Checkout]:
    return [checkout.variant(projects.THUMB).prepare() for checkout in checkouts]


def _trained(on: bench.Bench, problem: str) -> dict[str, Any]:
    both = on.checkouts(packages.named(_ON_BOTH_TARGETS))
    checkouts = [*both, *_on_thumb(both), *on.checkouts(packages.named(_ON_X86))]
    flags = [f"--data_path={checkout.corpus}" for checkout in checkouts]
    log = learning.train(on.work / problem, f"regalloc_{problem}", *flags, learning.length(on, 50))
    shipped.nominate(on, problem, on.work / problem / "policy", checkouts, also_for=projects.THUMB)
    return {"seconds": log["wall_seconds"], "held-out modules": learning.held_out_curve(log)}


def priority(on: bench.Bench) -> dict[str, Any]:
    """50 rounds of evolution strategies from random weights, on eight C libraries for x86-64 and
    six of them for Thumb. It gives [compiles, % of object text saved] on held-out modules."""
    return _trained(on, "priority")


def eviction(on: bench.Bench) -> dict[str, Any]:
    """As `priority`, from a clone of the rebuilt default."""
    return _trained(on, "eviction")


def _unseen(on: bench.Bench) -> dict[str, dict[str, projects.Checkout]]:
    """By target, and then by name."""
    native = on.checkouts(packages.named("lua5.4 cmark lz4"))
    thumb = [*_on_thumb(native), firmware.Firmware(on.work).prepare()]
    return {
        target: {checkout.name: checkout for checkout in on.chosen(checkouts)}
        for target, checkouts in (("x86-64", native), ("Thumb", thumb))
    }


def _sizes(checkout: projects.Checkout, build: pathlib.Path) -> tuple[int, int]:
    checkout.require_same_behaviour(build)
    return checkout.object_size(build), checkout.linked_size(build)


def _savings(
    on: bench.Bench, checkouts: dict[str, projects.Checkout], plan: str = ""
) -> dict[str, Any]:
    """Object and linked text that each policy saves, against the plain build or the plan's."""
    sizes: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, checkout in checkouts.items():
        sizes[name] = {
            problem: _sizes(checkout, tuning.rebuild(checkout, plan, on.work / problem / "policy"))
            for problem in _PROBLEMS
        }
        before = tuning.rebuild(checkout, plan) if plan else checkout.baseline
        sizes[name][""] = _sizes(checkout, before)
    sizes["together"] = {
        key: tuple(sum(row[key][column] for row in sizes.values()) for column in (0, 1))
        for key in ("", *_PROBLEMS)
    }
    return {
        name: {problem: list(map(bench.percent, row[""], row[problem])) for problem in _PROBLEMS}
        for name, row in sizes.items()
    }


def registers_unseen(on: bench.Bench) -> dict[str, Any]:
    """[object, linked] text saved, in %, by the policies of `priority` and `eviction`, in each
    project's own build through the launcher. Each program must then behave as the plain one does,
    under QEMU for Thumb. "Alone" is object text by `evaluate`, which has no guards, and also keeps
    an object that grew."""
    figures = {}
    for target, checkouts in _unseen(on).items():
        figures[target] = rows = _savings(on, checkouts)
        for problem in _PROBLEMS:
            results = [on.evaluate(c.corpus, on.work / problem) for c in checkouts.values()]
            sizes = (sum(r[key] for r in results) for key in ("default_size", "policy_size"))
            rows["together"][f"{problem} alone"] = bench.percent(*sizes)
    return figures


def registers_on_plans(on: bench.Bench) -> dict[str, Any]:
    """As `registers_unseen`, against and on top of a plan that `tune` made in --minutes, 2 unless
    given. Of the programs for Thumb, only the firmware is tuned."""
    found = _unseen(on)
    found["Thumb"] = {name: c for name, c in found["Thumb"].items() if name == "firmware"}
    for checkout in (checkout for checkouts in found.values() for checkout in checkouts.values()):
        shutil.rmtree(plan := checkout.root / "plan-timed", ignore_errors=True)
        paths = (f"--data_path={checkout.corpus}", f"--output_path={plan}")
        budget = f"--time_budget={on.minutes or _MINUTES_OF_TUNING}m"
        projects.run(projects.tool("tune", *paths, budget))
    return {target: _savings(on, each, plan.name) for target, each in found.items() if each}


def _code(path: str) -> dict[str, str]:
    """Each function's bytes, in hexadecimal."""
    dump = projects.run([f"llvm-objdump-{projects.RELEASE}", "--full-contents", path])
    return dict(re.findall(r"^Contents of section \.text\S*\.(\w+):\n((?: .*\n)*)", dump, re.M))


def _same_code(checkout: projects.Checkout) -> tuple[int, int]:
    problem = catalogue.named("eviction")
    data = corpus.load(str(checkout.corpus))
    runner = problem_runner.ProblemRunner(data.origin["compiler"], None, problem=problem)
    same = asked = 0
    for module in data.modules:
        sides = []
        for advisor in (None, problem.default_advisor()):
            with runner.compile(module.file_paths, advisor) as done:
                sides.append(_code(done.object_path))
        for name in sides[0].keys() & set(done.episode.contexts):
            asked, same = asked + 1, same + (sides[0][name] == sides[1].get(name))
    return same, asked


def rebuilt_eviction(on: bench.Bench) -> dict[str, Any]:
    """Of the functions in `registers_unseen`'s projects that have an eviction, [how many get the
    plain compile's code from the rebuilt default, how many there are]."""
    return {
        target: {name: _same_code(checkout) for name, checkout in checkouts.items()}
        for target, checkouts in _unseen(on).items()
    }
