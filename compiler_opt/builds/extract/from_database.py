"""Loads the modules of a compile_commands.json, by running each front end for its bitcode."""

from __future__ import annotations

import concurrent.futures
import functools
import os
from collections.abc import Sequence

from compiler_opt import errors
from compiler_opt.builds.extract import (
    compilers,
    entry_job,
    foreign,
    named_files,
    plan_flags,
)
from compiler_opt.builds.extract.compile_database import Entry
from compiler_opt.builds.extract.entry_job import SourceJob
from compiler_opt.builds.extract.inventory import Candidate, Command, Inventory, Options, Skipped
from compiler_opt.llvm import cc1, objects, process, toolchain

# To report on any pass, clang keeps locations, and writes no debug information for them.
_LOCATIONS = ("-Rpass=^$",)
_UNOPTIMISED = ("-disable-llvm-passes", "-emit-llvm-uselists")


def load(
    entries: Sequence[Entry | Skipped], root: str | None, options: Options, inventory: Inventory
) -> None:
    """Modules are named from `root`, the database's directory, if the build is inside it."""
    jobs = _jobs(entries, options, inventory)
    directories = [job.directory for job in jobs]
    if root is None or os.path.commonpath([root, *directories]) != root:
        root = os.path.commonpath(directories or ["/"])
    for job in jobs:
        inventory.compilers[job.clang] += 1
        inventory.lto = inventory.lto or job.lto
        named_for = job.output or os.path.join(job.directory, entry_job.default_object(job.source))
        inventory.candidates.append(
            Candidate(
                os.path.relpath(named_for, root),
                functools.partial(_emit_bitcode, job, _LOCATIONS if options.locations else ()),
                job.source,
                job.output,
                built_size=functools.partial(_built_size, job),
                size_from_source=functools.partial(_size_from_source, job),
            )
        )
    inventory.warnings += _warnings(jobs, options.clang_path)


def _jobs(
    entries: Sequence[Entry | Skipped], options: Options, inventory: Inventory
) -> list[SourceJob]:
    clang_path = options.clang_path
    substitute = foreign.Substitute(toolchain.inspect(clang_path).path) if clang_path else None
    recogniser = compilers.Recogniser()
    usable = [entry for entry in entries if isinstance(entry, Entry)]
    inventory.skipped += [entry for entry in entries if isinstance(entry, Skipped)]
    driven = {entry.source for entry in usable if not entry_job.is_compiler_proper(entry)}
    usable = [e for e in usable if not entry_job.is_compiler_proper(e) or e.source not in driven]

    def find(entry: Entry) -> SourceJob | Skipped:
        try:
            return entry_job.find(entry, recogniser, substitute)
        except (process.ToolError, errors.Error, OSError) as error:
            return Skipped.for_error(entry.source, error)

    with concurrent.futures.ThreadPoolExecutor(options.num_workers) as pool:
        distinct = list(dict.fromkeys(reversed(list(pool.map(find, usable)))))[::-1]
    inventory.skipped += [job for job in distinct if isinstance(job, Skipped)]
    return [job for job in distinct if isinstance(job, SourceJob)]


def _warnings(jobs: list[SourceJob], clang_path: str | None) -> list[str]:
    warnings = []
    if replaced := sorted({job.replaced for job in jobs} - {""}):
        warnings.append(
            f"the build uses {', '.join(replaced)}, and its modules were extracted "
            f"with {clang_path}. Results apply only to a build with that clang."
        )
    if dropped := sorted({flag for job in jobs for flag in job.dropped}):
        warnings.append(
            f"{clang_path} does not take these flags, which were dropped: {' '.join(dropped)}"
        )
    if bypassed := sorted({job.bypassed for job in jobs} - {""}):
        warnings.append(
            f"{', '.join(bypassed)} is not installed or failed a dry run (-###), so the compiler "
            "behind it was run directly. Any flags that it adds are missing from the corpus."
        )
    return warnings


def _run(job: SourceJob, options: list[str], output: str) -> None:
    if cc1.value_of(options, "-fmodules-cache-path"):
        options.append(f"-fmodules-cache-path={os.path.dirname(output)}/module-cache")
    process.run([job.clang, "-cc1", *options, "-o", output, *job.input], cwd=job.directory)


def _emit_bitcode(job: SourceJob, more: tuple[str, ...], stem: str) -> Command:
    options = [option for option in (*job.options, *more) if option != "-emit-obj"]
    try:
        _run(job, [*options, "-emit-llvm-bc", *_UNOPTIMISED], stem + ".bc")
    except process.ToolError as error:
        if not named_files.missed_a_file(error):
            raise
        # Writing bitcode parses the module's assembly, and ignores -I in that. Writing text does
        # not, and it becomes bitcode once the files have been gathered.
        _run(job, [*options, "-emit-llvm", *_UNOPTIMISED], stem + ".bc")
    return Command(job.clang, list(job.options), job.directory)


def _size_from_source(job: SourceJob, stem: str) -> int:
    options = plan_flags.remove(cc1.without_coverage_notes(job.options), job.directory)
    _run(job, options, stem + ".o")
    return objects.text_size(stem + ".o")


def _built_size(job: SourceJob) -> int | None:
    if job.replaced or job.lto or not job.output or not os.path.isfile(job.output):
        return None
    try:
        return objects.text_size(job.output)
    except (errors.ObjectError, OSError):
        return None
