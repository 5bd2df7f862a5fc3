"""The builtin priority policy: its training, and what it saves on C that it never saw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_opt.policies import loading
from tools.benchmark import bench, firmware, learning, packages, projects, rebuilding, shipped

_ON_BOTH_TARGETS, _ON_X86 = "libuv1 libogg json-c libyaml jansson cjson", "libevent openjpeg2"


def _on_thumb(checkouts: Sequence[projects.Checkout]) -> list[projects.Checkout]:
    return [checkout.variant(projects.THUMB).prepare() for checkout in checkouts]


def priority(on: bench.Bench) -> dict[str, Any]:
    """50 rounds of evolution strategies from random weights, on eight C libraries for x86-64 and
    six of them for Thumb. It gives [compiles, % of object text saved] on held-out modules."""
    both, root = on.checkouts(packages.named(_ON_BOTH_TARGETS)), on.work / "priority"
    checkouts = [*both, *_on_thumb(both), *on.checkouts(packages.named(_ON_X86))]
    flags = [f"--data_path={checkout.corpus}" for checkout in checkouts]
    log = learning.train(root, "regalloc_priority", *flags, learning.length(on, 50))
    shipped.nominate(on, "priority", root / "policy", checkouts, also_for=projects.THUMB)
    return {"seconds": log["wall_seconds"], "held-out modules": learning.held_out_curve(log)}


def _sizes(checkout: projects.Checkout) -> list[int]:
    """Linked text without the policy and with it."""
    build = rebuilding.rebuild(checkout, "", loading.BUILTIN_PRIORITY)
    checkout.require_same_behaviour(build)
    return [checkout.linked_size(checkout.baseline), checkout.linked_size(build)]


def registers(on: bench.Bench) -> dict[str, Any]:
    """Linked text saved, in %, by each project's own build under
    COMPILER_OPT_POLICY=builtin-priority. Each must then behave as before, under QEMU for Thumb."""
    native, figures = on.checkouts(packages.named("lua5.4 cmark lz4")), {}
    thumb = [*_on_thumb(native), firmware.Firmware(on.work).prepare()]
    for target, checkouts in (("x86-64", native), ("Thumb", thumb)):
        sizes = {checkout.name: _sizes(checkout) for checkout in on.chosen(checkouts)}
        sizes["together"] = list(map(sum, zip(*sizes.values(), strict=True))) or [1, 1]
        figures[target] = {name: bench.percent(*pair) for name, pair in sizes.items()}
    return figures
