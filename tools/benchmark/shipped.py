"""Trains a policy to ship with the package, and as a separate step installs it."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import shutil
from typing import Any

from compiler_opt.policies import interface, loading, storage
from tools.benchmark import bench, collecting, learning, packages, projects

SEEDS = (0, 1, 2)
_ROUNDS = 4
_CANDIDATE = "builtin/candidate"
# Besides each project's plain build, some are trained on with more flags.
_VARIANTS = {
    "-flto": "leveldb yaml-cpp lua5.4 benchmark box2d google-glog pugixml lerc gflags graphite2 "
    "libpolyclipping fastcdr libuv1 json-c",
    projects.THUMB: "leveldb box2d gflags libpolyclipping libuv1 json-c",
    projects.RISC_V: "yaml-cpp pugixml libogg",
}
_JUDGES = "ninja-build libjsoncpp unittest++ tinyobjloader libebml cmark"
_JUDGES_UNDER_LTO = "ninja-build libjsoncpp libebml cmark"


def _variants(on: bench.Bench, flags: str, names: str) -> list[projects.Checkout]:
    return [checkout.variant(flags).prepare() for checkout in on.checkouts(packages.named(names))]


def trained_path(on: bench.Bench, seed: int) -> pathlib.Path:
    return on.work / f"builtin/seed-{seed}/policy"


def builtin(on: bench.Bench) -> dict[str, Any]:
    """Trains with configs/builtin.gin and each of three seeds. Rounds and seeds are judged by the
    linked text of validation projects: [compiles, % saved in geometric mean, without guards]. The
    middle seed's policy goes to builtin/candidate in the benchmark's directory."""
    training = on.checkouts(packages.BENCHMARK + packages.LIBRARIES)
    versions = {checkout.name: checkout.version for checkout in training}
    training += [c for flags, names in _VARIANTS.items() for c in _variants(on, flags, names)]
    judges = on.checkouts(packages.named(_JUDGES)) + _variants(on, "-flto", _JUDGES_UNDER_LTO)
    flags = [f"--data_path={checkout.corpus}" for checkout in training]
    flags += [f"--validation_path={checkout.corpus}" for checkout in judges]
    figures: dict[str, Any] = {}
    for seed in SEEDS:
        root, length = trained_path(on, seed).parent, learning.length(on, _ROUNDS)
        log = learning.train(root, "builtin", *flags, length, f"--seed={seed}")
        figures[str(seed)] = {"seconds": log["wall_seconds"], "curve": learning.held_out_curve(log)}
    ranked = sorted(SEEDS, key=lambda seed: max(saved for _, saved in figures[str(seed)]["curve"]))
    middle = storage.load(str(trained_path(on, ranked[len(ranked) // 2])))
    provenance = {
        "command": "python -m tools.benchmark builtin"
        + (f" --minutes {on.minutes:g}" if on.minutes else ""),
        "debian_source_packages": versions,
        "flags": projects.COMPILE_FLAGS,
        "variants": _VARIANTS,
        **{k: middle.provenance[k] for k in ("agent", "compilers", "seed", "round", "compiles")},
    }
    shutil.rmtree(candidate := on.work / _CANDIDATE, ignore_errors=True)
    storage.save(dataclasses.replace(middle, provenance=provenance), str(candidate))
    size = sum(map(os.path.getsize, loading.file_paths(str(candidate))))
    return figures | {"middle seed": provenance["seed"], "bytes": size}


def embedded(on: bench.Bench) -> dict[str, Any]:
    """Distils `builtin`'s candidate for `export`, on its own sampled traces of the five projects.
    Object text saved, in %, is on those same projects."""
    on.figures("builtin")
    snapshot, model = on.scratch("builtin-traces"), on.scratch("model")
    candidate = on.work / _CANDIDATE
    teacher = f"--policy_path={candidate}"
    shutil.rmtree(student := candidate / interface.EMBEDDED, ignore_errors=True)
    sampling = "--gin_bindings=Collect.sample=True"  # Such traces have the language.
    projects.run(collecting.collect_command(on.corpus, snapshot, teacher, sampling))
    paths = (f"--snapshot_path={snapshot}", f"--output_path={model}")
    projects.run(projects.tool("export", teacher, *paths))
    provenance = {
        "command": "python -m tools.benchmark embedded",
        "teacher_sha256": loading.digest(str(candidate)),
    }
    distilled = storage.load(str(model / interface.EMBEDDED))
    storage.save(dataclasses.replace(distilled, provenance=provenance), str(student))
    figures: dict[str, Any] = {}
    for name, policy in (("builtin", candidate), ("distilled", student)):
        sizes: dict[str, list[int]] = {}
        for row in on.evaluate(on.corpus, policy)["modules"]:
            total = sizes.setdefault(row["name"].partition("/")[0], [0, 0])
            total[0] += row["default_size"]
            total[1] += row["policy_size"]
        figures[name] = {project: bench.percent(*total) for project, total in sizes.items()}
    return figures


def install(on: bench.Bench) -> dict[str, Any]:
    """Makes the candidate of `builtin` and `embedded` the package's builtin policy."""
    candidate, target = on.work / _CANDIDATE, loading.resolve(loading.BUILTIN)
    if not (candidate / interface.EMBEDDED).exists():
        raise SystemExit("Run the sections builtin and embedded first.")
    shutil.copytree(candidate, target, dirs_exist_ok=True)
    return {"installed in": target}
