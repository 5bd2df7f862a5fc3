"""Lays a binary's bytes out by directory, file and name. treemap.js draws them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import squarify

from compiler_opt.base import views

_WIDTH, _HEIGHT = 1.4, 1  # The shape that the layout aims at. A page stretches it to fit.


def trees(name: str, leaves: Sequence[views.Leaf]) -> dict[str, Any]:
    """One for flash, and one for RAM."""
    return {
        "flash": _tree(name, ((leaf, leaf.flash, leaf.change) for leaf in leaves if leaf.flash)),
        "RAM": _tree(name, ((leaf, leaf.ram, leaf.ram_change) for leaf in leaves if leaf.ram)),
    }


def _tree(name: str, leaves: Iterable[tuple[views.Leaf, int, int]]) -> dict[str, Any]:
    """Each leaf has a size and a change. Each node gets its `box` in its parent's, in percent."""
    root = _node(name)
    for leaf, size, change in leaves:
        path = [root]
        for part in (*leaf.file.split("/"), f"/{leaf.name}"):  # A name may be that of a file too.
            path.append(path[-1]["parts"].setdefault(part, _node(part.removeprefix("/"))))
        for node in path:
            node["size"] += size
            node["change"] += change
    pending = [root]
    for node in pending:
        parts = sorted(node["parts"].values(), key=lambda part: -part["size"])
        while node is not root and len(parts) == 1 and parts[0]["parts"]:
            node["name"] += f"/{parts[0]['name']}"
            parts = sorted(parts[0]["parts"].values(), key=lambda part: -part["size"])
        for part, box in zip(parts, _boxes([part["size"] for part in parts]), strict=True):
            part["box"] = box
        node["parts"] = parts
        pending += parts
    return root


def _node(name: str) -> dict[str, Any]:
    return {"name": name, "size": 0, "change": 0, "parts": {}}


def _boxes(
    sizes: list[int], x: float = 0, y: float = 0, dx: float = _WIDTH, dy: float = _HEIGHT
) -> list[list[float]]:
    """squarify recurses for each row and copies the rest, so a long tail is laid out in halves."""
    if len(sizes) > 200:
        halves = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        frames = squarify.squarify(
            squarify.normalize_sizes([*map(sum, halves)], dx, dy), x, y, dx, dy
        )
        return [
            box for half, frame in zip(halves, frames, strict=True) for box in _boxes(half, **frame)
        ]
    boxes = (
        squarify.squarify(squarify.normalize_sizes(sizes, dx, dy), x, y, dx, dy) if sizes else []
    )
    scales = {"x": _WIDTH, "y": _HEIGHT, "dx": _WIDTH, "dy": _HEIGHT}
    return [[round(100 * box[key] / scale, 2) for key, scale in scales.items()] for box in boxes]
