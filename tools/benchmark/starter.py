"""A corpus to begin with, split by project."""

from __future__ import annotations

import json
import pathlib
import re
import shutil
from typing import Any

from compiler_opt.data import corpus
from tools.benchmark import bench, packages, projects

_SPLIT = {
    "training": "leveldb yaml-cpp benchmark box2d gflags fastcdr libpolyclipping json-c",
    "validation": "unittest++ libebml tinyobjloader libsquish cjson",
    "test": "taglib soundtouch zopfli",
}


def _extracted(checkout: projects.Checkout) -> pathlib.Path:
    """The project is configured, and never built."""
    build, path = checkout.root / "configured", checkout.root / "modules"
    if not (path / "corpus_description.json").exists():
        checkout.fetch()
        checkout.configure(build)
        commands = projects.run(
            ["ninja", "-t", "commands", *checkout.project.targets.split()], build
        )
        wanted = set(re.findall(r" -o (\S+)", commands))
        entries = json.loads((database := build / "compile_commands.json").read_text())
        sources = {e["file"]: e for e in entries if wanted & {*e["command"].split()}}
        database.write_text(json.dumps([*sources.values()]))  # A static and a shared copy are one.
        projects.run(projects.tool("extract", f"--input={build}", f"--output_dir={path}"))
    return path


def parts(on: bench.Bench) -> dict[str, pathlib.Path]:
    """Each part's corpus, which is made once."""
    known = {project.package: project for project in packages.ALL}
    paths = {part: on.work / "starter" / part for part in _SPLIT}
    for part, path in paths.items():
        if not (path / "corpus_description.json").exists():
            shutil.rmtree(path, ignore_errors=True)
            found = (projects.Checkout(known[name], on.work) for name in _SPLIT[part].split())
            bench.merge_corpora({each.name: _extracted(each) for each in found}, path)
    return paths


def starter(on: bench.Bench) -> dict[str, Any]:
    """Downloads some of Debian's source packages, and extracts them at -Oz into the corpora
    starter/training, starter/validation and starter/test. No project is in two."""
    return {str(path): len(corpus.load(str(path)).modules) for path in parts(on).values()}
