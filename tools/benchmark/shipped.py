"""Makes the policy that ships with the package."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from compiler_opt.policies import interface, loading, storage
from tools.benchmark import bench, collecting, learning, packages, projects

# These count the whole module, so through them a flip would change decisions far from it.
_NO_GLOBAL_FEATURES = "--gin_bindings=Train.excluded_features=('node_count', 'edge_count')"


def builtin(on: bench.Bench) -> dict[str, Any]:
    """Trains the builtin policy by imitation, and installs it in compiler_opt/policies/builtin."""
    root = on.work / "builtin"
    checkouts = on.checkouts(packages.BENCHMARK + packages.LIBRARIES)
    corpora = (f"--data_path={checkout.corpus}" for checkout in checkouts)
    log = learning.train(root, "imitation", *corpora, _NO_GLOBAL_FEATURES, learning.length(on, 6))
    trained = storage.load(str(root / "policy"))
    provenance = {
        "command": "python -m tools.benchmark builtin"
        + (f" --minutes {on.minutes:g}" if on.minutes else ""),
        "debian_source_packages": {checkout.name: checkout.version for checkout in checkouts},
        "flags": projects.COMPILE_FLAGS,
        **{
            key: trained.provenance[key]
            for key in ("agent", "compilers", "seed", "round", "compiles")
        },
    }
    storage.save(
        dataclasses.replace(trained, provenance=provenance), loading.resolve(loading.BUILTIN)
    )
    return {
        "seconds": log["wall_seconds"],
        "held-out modules": learning.held_out_curve(log),
        "bytes": sum(map(os.path.getsize, loading.file_paths(loading.resolve(loading.BUILTIN)))),
    }


def embedded(on: bench.Bench) -> dict[str, Any]:
    """Distils the builtin policy for `export`, on its own sampled traces of the five projects, and
    installs the result beside it. Object text saved, in %, is on those same projects."""
    snapshot, model = on.scratch("builtin-traces"), on.scratch("model")
    builtin = loading.resolve(loading.BUILTIN)
    sampling = ("--policy_path=builtin", "--gin_bindings=Collect.sample=True")  # Has the language.
    projects.run(collecting.collect_command(on.corpus, snapshot, *sampling))
    paths = (f"--snapshot_path={snapshot}", f"--output_path={model}")
    projects.run(projects.tool("export", "--policy_path=builtin", *paths))
    provenance = {
        "command": "python -m tools.benchmark embedded",
        "teacher_sha256": loading.digest(builtin),
    }
    distilled = storage.load(str(model / interface.EMBEDDED))
    installed = os.path.join(builtin, interface.EMBEDDED)
    storage.save(dataclasses.replace(distilled, provenance=provenance), installed)
    figures: dict[str, Any] = {}
    for name, policy in (("builtin", builtin), ("distilled", installed)):
        sizes: dict[str, list[int]] = {}
        for row in on.evaluate(on.corpus, policy)["modules"]:
            total = sizes.setdefault(row["name"].partition("/")[0], [0, 0])
            total[0] += row["default_size"]
            total[1] += row["policy_size"]
        figures[name] = {project: bench.percent(*total) for project, total in sizes.items()}
    return figures
