"""What policies save on projects that they were not trained on."""

from __future__ import annotations

from typing import Any

from compiler_opt.policies import loading
from tools.benchmark import bench, packages, projects, rebuilding


def _saved(checkout: projects.Checkout) -> float:
    checkout.build_baseline()
    checkout.require_same_behaviour(build := rebuilding.rebuild(checkout, "", loading.BUILTIN))
    return bench.percent(*map(checkout.linked_size, (checkout.baseline, build)))


def blind(on: bench.Bench) -> dict[str, Any]:
    """Linked text saved, in %, by each project's own build under COMPILER_OPT_POLICY=builtin, with
    the guards. These programs had no part in any choice. Each must print what it did before."""
    plain, figures = on.chosen([projects.Checkout(p, on.work) for p in packages.BLIND]), {}
    for flags, checkouts in (("-Oz", plain), ("-Oz -flto", [c.variant("-flto") for c in plain])):
        rows = {checkout.name: _saved(checkout) for checkout in checkouts}
        cpp = [rows[c.name] for c in plain if c.project.language == "C++"]
        figures[flags] = rows | {"C++ geometric mean": bench.mean_percent(cpp or [0])}
    return figures
