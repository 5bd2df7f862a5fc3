"""Trains the builtin policy, and as a separate step installs the policies that are shipped."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import shutil
from collections.abc import Sequence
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


def training_builds(on: bench.Bench) -> list[projects.Checkout]:
    variants = [c for flags, names in _VARIANTS.items() for c in _variants(on, flags, names)]
    return on.checkouts(packages.BENCHMARK + packages.LIBRARIES) + variants


def trained_path(on: bench.Bench, seed: int) -> pathlib.Path:
    return on.work / f"builtin/seed-{seed}/policy"


def nominate(
    on: bench.Bench,
    section: str,
    path: pathlib.Path,
    training: Sequence[projects.Checkout],
    **more: object,
) -> None:
    """Copies a trained policy to SECTION/candidate, with how to make it again and no local path."""
    policy = storage.load(str(path))
    provenance = {
        "command": f"python -m tools.benchmark {section}"
        + (f" --minutes {on.minutes:g}" if on.minutes else ""),
        "debian_source_packages": {checkout.name: checkout.version for checkout in training},
        "flags": projects.COMPILE_FLAGS,
        **more,
        **{k: policy.provenance[k] for k in ("agent", "compilers", "seed", "round", "compiles")},
    }
    shutil.rmtree(candidate := on.work / section / "candidate", ignore_errors=True)
    storage.save(dataclasses.replace(policy, provenance=provenance), str(candidate))


def builtin(on: bench.Bench) -> dict[str, Any]:
    """Trains with configs/builtin.gin and each of three seeds. Rounds and seeds are judged by the
    linked text of validation projects: [compiles, % saved in geometric mean, without guards]. The
    middle seed's policy goes to builtin/candidate in the benchmark's directory."""
    training = training_builds(on)
    judges = on.checkouts(packages.named(_JUDGES)) + _variants(on, "-flto", _JUDGES_UNDER_LTO)
    flags = [f"--data_path={checkout.corpus}" for checkout in training]
    flags += [f"--validation_path={checkout.corpus}" for checkout in judges]
    figures: dict[str, Any] = {}
    for seed in SEEDS:
        root, length = trained_path(on, seed).parent, learning.length(on, _ROUNDS)
        log = learning.train(root, "builtin", *flags, length, f"--seed={seed}")
        figures[str(seed)] = {"seconds": log["wall_seconds"], "curve": learning.held_out_curve(log)}
    ranked = sorted(SEEDS, key=lambda seed: max(saved for _, saved in figures[str(seed)]["curve"]))
    middle = ranked[len(ranked) // 2]
    nominate(on, "builtin", trained_path(on, middle), training, variants=_VARIANTS)
    size = sum(map(os.path.getsize, loading.file_paths(str(on.work / _CANDIDATE))))
    return figures | {"middle seed": middle, "bytes": size}


def embedded(on: bench.Bench) -> dict[str, Any]:
    """Distils `builtin`'s candidate for `export`, on its own sampled traces of the five projects.
    Its figures are as for `exported`."""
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
    return learning.against_embedded(on, candidate)


def install(on: bench.Bench) -> dict[str, Any]:
    """Makes the candidates of `builtin` with `embedded`, and of `priority`, the package's own."""
    installed = {}
    for name, section, needed in (
        (loading.BUILTIN, "builtin", interface.EMBEDDED),
        (loading.BUILTIN_PRIORITY, "priority", interface.WEIGHTS),
    ):
        if ((candidate := on.work / section / "candidate") / needed).exists():
            installed[name] = shutil.copytree(candidate, loading.find(name), dirs_exist_ok=True)
    if not installed:
        raise SystemExit("Run the sections builtin and embedded, or priority, first.")
    return installed
