"""Tuning and its rivals, by the linked size of programs that are really rebuilt."""

from __future__ import annotations

import concurrent.futures
import json
import pathlib
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from compiler_opt.data import corpus
from compiler_opt.llvm import objects, toolchain
from compiler_opt.rl import inlining_runner
from compiler_opt.size import link_model
from compiler_opt.tuning import units
from tools.benchmark import bench, packages, projects

COMPILES = 60
_RIVAL_COMPILES = 21
_RANKING_COMPILES = {"": 15, "-flto": 30}
_RANKING_PROJECTS = ("soundtouch", "zopfli", "qhull", "tidy-html5")
_THRESHOLDS = (0, 15, 30, 50)
_NO_POLICY = "--gin_bindings=Tune.default_policy=''"


def for_each(
    on: bench.Bench,
    measure: Callable[[projects.Checkout], dict[str, float]],
    chosen: Sequence[packages.Project] = packages.BENCHMARK,
) -> dict[str, Any]:
    """Two projects at a time, since googletest is one long module that leaves a core idle."""
    checkouts = on.checkouts(chosen)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        rows = dict(zip(checkouts, pool.map(measure, checkouts), strict=True))
    cpp = [row for checkout, row in rows.items() if checkout.project.language == "C++"]
    means = {
        key: bench.mean_percent(row[key] for row in cpp) for key in cpp[0] if key.endswith("%")
    }
    return {**{checkout.name: row for checkout, row in rows.items()}, "C++ geometric mean": means}


def run_tune(checkout: projects.Checkout, name: str, compiles: int, *flags: str) -> dict[str, Any]:
    plan = checkout.root / name
    shutil.rmtree(plan, ignore_errors=True)
    paths = (f"--data_path={checkout.corpus}", f"--output_path={plan}")
    projects.run(projects.tool("tune", *paths, f"--max_compiles_per_module={compiles}", *flags))
    return dict(json.loads((plan / "result.json").read_text()))


def under(checkout: projects.Checkout, plan: str) -> dict[str, str]:
    """The launcher's variables for one of a project's plans."""
    return {"COMPILER_OPT_PLAN": plan and str(checkout.root / plan), "COMPILER_OPT_STRICT": "1"}


def rebuild(checkout: projects.Checkout, plan: str, policy: object = "") -> pathlib.Path:
    """Builds a project afresh through the launcher, under one of its plans, a policy or both."""
    build = checkout.root / "rebuilt"
    checkout.configure(build, launcher=True)
    checkout.build(build, under(checkout, plan) | {"COMPILER_OPT_POLICY": str(policy)})
    return build


def _saving(checkout: projects.Checkout, build: pathlib.Path) -> float:
    return bench.percent(checkout.linked_size(checkout.baseline), checkout.linked_size(build))


def _curve(result: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Compiles spent and bytes saved, after each round."""
    return [p["compiles"] for p in result["curve"]], [p["saved"] for p in result["curve"]]


def _tuned_after(checkout: projects.Checkout, compiles: float) -> float:
    """The saving that the section `tune` had predicted after so many compiles."""
    result = json.loads((checkout.root / "plan/result.json").read_text())
    return round(100 * float(numpy.interp(compiles, *_curve(result))) / result["default_size"], 2)


def tune(on: bench.Bench) -> dict[str, Any]:
    """`tune --binary` from the heuristic, 60 compiles a module, then the project's own build
    through the launcher. Savings are of llvm-size's text against -Oz, summed over programs."""

    def measure(checkout: projects.Checkout) -> dict[str, Any]:
        result = run_tune(checkout, "plan", COMPILES, _NO_POLICY)
        build = rebuild(checkout, "plan")
        return {
            "-Oz bytes": result["default_size"],
            "linked %": _saving(checkout, build),
            "predicted %": bench.percent(result["default_size"], result["policy_size"]),
            "compiles": result["compiles"],
            "rules": result["rules"],
            "refused %": round(
                100 * sum(r["cost"] for r in result["refusals"]) / result["default_size"], 2
            ),
            "behaves the same": checkout.behaviour(build) == checkout.behaviour(checkout.baseline),
        }

    return for_each(on, measure)


def head_start(on: bench.Bench) -> dict[str, Any]:
    """On `validation`'s projects: `tune` with no policy and 60 compiles a module,
    against `tune` with the builtin policy and 30. Savings are predicted linked text. "To match" is
    the compiles after which the second run had saved all that the first did, between two rounds."""

    def measure(checkout: projects.Checkout) -> dict[str, Any]:
        former = run_tune(checkout, "plan", COMPILES, _NO_POLICY)
        result = run_tune(checkout, "plan-builtin", COMPILES // 2, "--policy_path=builtin")
        spent, saved = _curve(result)
        goal = former["default_size"] - former["policy_size"]
        return {
            "without %": bench.percent(former["default_size"], former["policy_size"]),
            "compiles without": former["compiles"],
            "with builtin %": bench.percent(result["default_size"], result["policy_size"]),
            "compiles with": result["compiles"],
            "to match": round(numpy.interp(goal, saved, spent)) if saved[-1] >= goal else None,
        }

    return for_each(on, measure, packages.VALIDATION)


def ranking(on: bench.Bench) -> dict[str, Any]:
    """`tune` with its defaults and 15 compiles a module, or 30 a link, on four programs that its
    ranking never saw. Each is rebuilt through the launcher, and must behave as before."""
    chosen = [project for project in packages.BLIND if project.package in _RANKING_PROJECTS]
    figures = {}
    for flags, compiles in _RANKING_COMPILES.items():
        for plain in on.chosen([projects.Checkout(project, on.work) for project in chosen]):
            checkout = (plain.variant(flags) if flags else plain).prepare()
            result = run_tune(checkout, "plan-ranked", compiles)
            checkout.require_same_behaviour(build := rebuild(checkout, "plan-ranked"))
            figures[f"{checkout.name} {flags}".strip()] = {
                "linked %": _saving(checkout, build),
                "predicted %": bench.percent(result["default_size"], result["policy_size"]),
                "trials": result["compiles"],
            }
    return figures


def _best_threshold(checkout: projects.Checkout) -> int:
    """Picks by the link model, which spares a whole build for each threshold."""
    data = corpus.load(str(checkout.corpus))

    def pieces(modules: list[corpus.Module], *flags: str) -> dict[str, Any]:
        edits = corpus.FlagEdits(additional_flags=flags)
        runner = inlining_runner.InliningRunner(toolchain.which(projects.CC), None, edits=edits)
        return {
            m.name: units.ModuleUnit(runner.compiler, m.file_paths).compile({}).pieces
            for m in modules
        }

    model = link_model.ProgramModel(
        {path: objects.image(path) for path in data.origin["binaries"]}, pieces(list(data.modules))
    )
    linked, sizes = [module for module in data.modules if model.counts(module.name)], {}
    for threshold in _THRESHOLDS:
        for name, found in pieces(linked, "-mllvm", f"-inline-threshold={threshold}").items():
            model.replace(name, found)
        sizes[threshold] = model.size
    return min(sizes, key=sizes.__getitem__)


def rivals(on: bench.Bench) -> dict[str, Any]:
    """The best single -inline-threshold of four, and a search that tries one random flip a
    compile, with `tune`'s link model and 21 compiles a module. Both are rebuilt and measured as in
    `tune`, whose own prediction after as many compiles is beside them."""

    def measure(checkout: projects.Checkout) -> dict[str, float]:
        one_flip = ("--gin_bindings=Tune.flips_per_compile=1", "--gin_bindings=Tune.ranked=False")
        result = run_tune(checkout, "plan-one-flip", _RIVAL_COMPILES, _NO_POLICY, *one_flip)
        figures = {"one flip %": _saving(checkout, rebuild(checkout, "plan-one-flip"))}
        figures["tune, as many compiles %"] = _tuned_after(checkout, result["compiles"])
        threshold, build = _best_threshold(checkout), checkout.root / "rebuilt"
        checkout.configure(build, flags=f"-Qunused-arguments -mllvm -inline-threshold={threshold}")
        checkout.build(build)
        return {**figures, "threshold": threshold, "threshold %": _saving(checkout, build)}

    return for_each(on, measure)
