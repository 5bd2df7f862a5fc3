"""Stages the modules that a loader found, and puts them in place of an earlier corpus."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, progress
from compiler_opt.builds import build_run, interposer, link_recorder
from compiler_opt.builds.extract import findings, from_build, loaders, lto_links, staging
from compiler_opt.builds.extract.inventory import Candidate, Inventory, Options, Skipped
from compiler_opt.builds.extract.staging import StagedModule
from compiler_opt.data import carried, corpus, links
from compiler_opt.llvm import toolchain

_STAGING_PREFIX = ".tmp-extract-"
_LONGEST_PART = 230  # File systems allow 255 bytes, and a suffix must fit.
_WHAT_IS_NEEDED = (
    "Use --build_command, or give a compile_commands.json (-DCMAKE_EXPORT_COMPILE_COMMANDS=ON), "
    "objects built with -Xclang -fembed-bitcode=all, or a directory of .bc files."
)


class ExtractSummary(NamedTuple):
    """The modules that `extract` wrote, and what its user should be told."""

    names: list[str]
    skipped: list[Skipped]
    warnings: list[str]
    checked: int  # How many modules have the size of the build's own object.
    links: Sequence[links.StoredLink] = ()


def extract(input_path: str, options: Options) -> ExtractSummary:
    """Writes a corpus of a finished build. An earlier corpus stays unless there is a new one."""
    options, inventory = _checked(options)
    for path in (input_path := os.path.abspath(input_path), *options.binaries):
        if not os.path.exists(path):
            raise errors.CorpusError(f"{path} does not exist. Build first, or correct the path.")
    loaders.load(input_path, options, inventory)
    return _write(inventory, input_path, options, None)


def extract_build(command: str, options: Options) -> ExtractSummary:
    """Runs a shell command, and goes on as `extract_run`."""
    options, _ = _checked(options)
    progress.say(f"Building: {command}")
    with build_run.scratch_directory() as scratch:
        variables = interposer.environment(scratch) if options.binaries else {}
        variables[link_recorder.EXACT] = "1"
        run = build_run.run(
            command, options.binaries, scratch, variables, records_links=bool(options.binaries)
        )
        return extract_run(run, options)


def extract_run(run: build_run.BuildRun, options: Options) -> ExtractSummary:
    """Writes a corpus of the compiles of a build that has just run, and its binaries' LTO links."""
    options, inventory = _checked(options)
    from_build.load(run := run.of_clang(), options, inventory)
    # Another clang's objects are not what the links were given.
    return _write(inventory, "the build", options, None if options.clang_path else run)


def _checked(options: Options) -> tuple[Options, Inventory]:
    """Refuses bad options before any long work. Returns absolute ones, and a new inventory."""
    corpus.name_filter(options.module_filter)
    if os.path.exists(output_dir := os.path.abspath(options.output_dir)):
        _claim(output_dir)
    inventory = Inventory()
    if options.clang_path:
        if not (chosen := toolchain.inspect(options.clang_path)).release:
            raise errors.ToolchainError(f"{options.clang_path} is not clang. Correct clang_path.")
        inventory.compilers[chosen.path] += 1
    binaries = list(map(os.path.abspath, options.binaries))
    return options._replace(output_dir=output_dir, binaries=binaries), inventory


def _claim(output_dir: str) -> None:
    files.claim_directory(output_dir, "corpus", {corpus.DESCRIPTION, corpus.ORIGIN}.__contains__)


def _write(
    inventory: Inventory, input_path: str, options: Options, run: build_run.BuildRun | None
) -> ExtractSummary:
    output_dir, edits, module_filter = options.output_dir, options.edits, options.module_filter
    pattern = corpus.name_filter(module_filter)
    candidates = [each for each in _named(inventory.candidates) if pattern.search(each.name)]
    _claim(output_dir)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=output_dir) as directory:
        stage = staging.Stage(directory, edits, inventory.has_thinlto)
        staged, failed = _stage_all(stage, candidates, options.num_workers)
        modules, superseded = findings.one_for_each_object(staged)
        skipped = [*inventory.skipped, *failed, *superseded]
        if not modules:
            reasons = "".join(f"\n  {what}: {why}" for what, why in skipped[:20])
            raise errors.CorpusError(
                f"no module could be extracted from {input_path}.{reasons}"
                + (f"\nCheck --module_filter={module_filter}." if module_filter else "")
                + ("" if reasons or module_filter else f"\n{_WHAT_IS_NEEDED}")
            )
        written = [module.candidate for module in modules]
        recorded, link_warnings = (
            lto_links.store(run, options.binaries, written, directory) if run else ([], [])
        )
        _install(directory, output_dir, modules, {link.directory for link in recorded})
    matched = frozenset().union(*(module.matched_edits for module in modules))
    origin: dict[str, object] = {
        "compiler": inventory.compilers.most_common(1)[0][0] if inventory.compilers else None,
        "binaries": options.binaries,
        "lto": inventory.lto,
        "sources": {candidate.name: candidate.source for candidate in written if candidate.source},
        "outputs": {candidate.name: candidate.output for candidate in written if candidate.output},
        "edited_flags": sorted(matched),
    }
    if recorded:
        origin["links"] = list(map(links.encode, recorded))
    names = [candidate.name for candidate in written]
    corpus.write_description(output_dir, names, inventory.has_thinlto, origin)
    warnings = [*inventory.warnings, *findings.warnings(modules), *edits.warnings(matched)]
    checked = sum(m.built_size is not None and m.size == m.built_size for m in modules)
    stored = corpus.load(output_dir).links if recorded else ()
    return ExtractSummary(names, skipped, warnings + link_warnings, checked, stored)


def _named(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Gives each a name of its own that stays inside the corpus."""
    taken: set[str] = set()  # Folded, for file systems that ignore case.
    last_number: dict[str, int] = {}
    for candidate in candidates:
        name = base = "/".join(_file_name(part) for part in candidate.name.split("/") if part)
        while name.casefold() in taken:
            number = last_number[base.casefold()] = last_number.get(base.casefold(), 1) + 1
            name = f"{base}~{number}"
        taken.add(name.casefold())
        yield candidate._replace(name=name)


def _file_name(part: str) -> str:
    if len(encoded := os.fsencode(part)) > _LONGEST_PART:
        return f"{hashlib.sha256(encoded).hexdigest()[:8]}-{part[-50:]}"
    return "__" if part == ".." else part


def _stage_all(
    stage: staging.Stage, candidates: list[Candidate], num_workers: int
) -> tuple[list[StagedModule], list[Skipped]]:
    staged, skipped = [], []
    pool = concurrent.futures.ThreadPoolExecutor(num_workers)
    try:
        with progress.Progress("extract", len(candidates), "modules") as bar:
            for outcome in pool.map(stage.write, range(len(candidates)), candidates):
                if isinstance(outcome, Skipped):
                    skipped.append(outcome)
                else:
                    staged.append(outcome)
                bar.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return staged, skipped


def _install(
    directory: str, output_dir: str, modules: list[StagedModule], link_directories: set[str]
) -> None:
    """Replaces the earlier corpus's files, and only those, with the staged ones."""
    with contextlib.suppress(errors.CorpusError):
        for earlier in corpus.load(output_dir).modules:
            for path in filter(os.path.isfile, earlier.file_paths):
                os.unlink(path)
    for name in os.listdir(output_dir):
        if carried.DIRECTORY.fullmatch(name) or links.DIRECTORY.fullmatch(name):
            shutil.rmtree(os.path.join(output_dir, name))
    # Marks the directory as ours, should the run be killed before the description is written.
    files.write_json(os.path.join(output_dir, corpus.ORIGIN), {"format_version": 1})
    for name in {module.carried_directory for module in modules if module.carried_directory}:
        os.replace(os.path.join(directory, name), os.path.join(output_dir, name))
    for path in link_directories:
        os.replace(path, os.path.join(output_dir, os.path.basename(path)))
    for module in modules:
        stem = os.path.join(output_dir, module.candidate.name)
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        for suffix in corpus.SUFFIXES:
            if os.path.exists(module.stem + suffix):
                os.replace(module.stem + suffix, stem + suffix)
