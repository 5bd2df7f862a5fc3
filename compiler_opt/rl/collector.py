"""Compiles a corpus under a policy, and streams the traces into a snapshot."""

from __future__ import annotations

import collections
import csv
import dataclasses
import functools
import hashlib
import io
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, results
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import joining, manifest, options, runs, writer
from compiler_opt.policies import loading
from compiler_opt.rl import (
    compilation_runner,
    exploration,
    function_traces,
    link_runner,
    size_check,
)
from compiler_opt.rl import workspace as workspaces

_TRACES_BEFORE_A_WARNING = 100


class Record(NamedTuple):
    """What a run keeps of each compile, in its snapshot's journal. All 0 if it had no decisions."""

    name: str
    default_size: float
    policy_size: float
    moving_average: float
    # Where each function has a trace: its default size, policy size and moving average.
    functions: Mapping[str, Sequence[float]] | None = None

    @property
    def traces(self) -> int:
        return bool(self.default_size) if self.functions is None else len(self.functions)

    @property
    def note(self) -> Sequence[Any]:
        return self[:-1] if self.functions is None else self


@dataclasses.dataclass
class Summary:
    """How a collection ended."""

    outcome: str  # "written", "reused", "passed through" or "lost" to another writer.
    records: list[Record]
    failures: list[results.FailedModule]
    resumed: int = 0
    kept: int = 0  # The traces that were appended to.


def collect(
    workspace: workspaces.LearningWorkspace,
    executor: executors.Executor,
    output_path: str,
    chosen: options.Snapshot,
    *,
    policy_path: str = "",
    sampling_rate: float = 1.0,
    seed: int = 0,
    append: bool = False,
    episodes: int = 1,
) -> Summary:
    """Reuses, resumes, writes or appends to the snapshot at `output_path`, as `chosen` says."""
    how, limits = workspace.collecting, workspace.compiling.limits
    reader_path, writer_path = chosen.reader_path(output_path), chosen.writer_path(output_path)
    if append and chosen.mode != "auto":
        raise errors.Error(f"--append cannot go with Snapshot.mode={chosen.mode!r}. Drop one.")
    if chosen.mode == "read":
        return _reuse(reader_path)
    base = runs.lease(writer_path) if append and manifest.exists(writer_path) else None
    policy_path = workspace.checked_policy(policy_path)
    modules = _sample(workspace.corpus.largest_first(), sampling_rate, seed)
    corpus_hash = hashlib.sha256()
    for module in modules:
        corpus_hash.update(identity.fingerprint(module.name, workspace.key(module)).encode())
    metadata = {
        "made_by": "collect",
        **workspace.describe(),
        "policy": policy_path or ("stand-in" if has_stand_in(workspace) else "heuristic"),
        "policy_sha256": policy_path and loading.digest(policy_path),
        "seed": seed,
        "sample": how.sample,
        "moving_average_decay_rate": how.moving_average_decay_rate,
        **({"call_sites": True} if how.call_sites else {}),
        **({"exploration": how.exploration} if how.exploration else {}),
        **({"episodes": episodes} if episodes > 1 else {}),
    }
    contents = identity.fingerprint(
        corpus_hash.hexdigest(),
        {name: value for name, value in metadata.items() if name not in ("corpus", "policy")},
        limits,
        chosen.codec,
        chosen.shard_size_bytes,
    )
    metadata["features"], part = features(workspace), contents
    digests = {module.name: content_digest(module) for module in modules}
    if base:
        joining.require_alike(base, metadata, "the new traces")
        if part in joining.parts(base):
            progress.say("warning: it has these very decisions. Change --seed or the policy.")
        contents = identity.fingerprint(base.run, part)
    name = chosen.snapshot_name or contents
    mode = runs.decide(reader_path, writer_path, contents if append else name, chosen)
    if append and mode == "passthrough":
        raise errors.SnapshotError(f"another process is writing {output_path}. Append after it.")
    mode = "write" if append else mode
    if mode == "read":
        try:
            return _reuse(reader_path)
        except errors.SnapshotError as error:
            if chosen.snapshot_name:  # A name does not say that this run would give the same.
                raise
            progress.say(f"warning: {error} Collecting again.")

    summary = Summary("passed through", [], [])
    earlier = _latest_records(base, digests) if base else {}
    compiled = _episodes(
        workspace, executor, policy_path, seed, summary, earlier, modules, episodes
    )
    if mode == "passthrough":
        for record, _ in compiled:
            summary.records.append(record)
        return _checked(summary, workspace)
    with writer.Writer(
        writer_path, name, chosen, resume_key=contents, keeps_other_data=True, extends=base
    ) as run:
        notes = run.earlier_notes
        if base:
            joining.copy(base, run, run.earlier_blocks)
            notes, summary.kept = notes[len(records_of(base)) :], base.elements
        summary.records = [Record(*note) for note in notes]
        summary.resumed = len(summary.records)
        try:
            for record, traces in compiled:
                run.add_all(traces, record.note)
                summary.records.append(record)
        except size_check.Disagreement:
            run.discard()  # A resumed run would keep the sizes that are in doubt.
            raise
        if not any(record.traces for record in summary.records):
            run.discard()
        _checked(summary, workspace)
        metadata |= {"failures": summary.failures, manifest.MODULE_DIGESTS: digests}
        metadata = joining.metadata_after(base, metadata, [part]) if base else metadata
        summary.outcome = "written" if run.commit(metadata) else "lost"
    return summary


def features(workspace: workspaces.LearningWorkspace) -> list[dict[str, Any]] | None:
    """The features in this compiler's traces, as a manifest stores them. A runner has its own."""
    if workspace.own_runner is not None:
        return None
    return [spec.to_json() for spec in workspace.support.true_features]


def has_stand_in(workspace: workspaces.LearningWorkspace) -> bool:
    """Whether decisions with no policy are a guess at the compiler's."""
    return workspace.problem.has_channel and not workspace.problem.default_feature


def content_digest(module: corpora.Module) -> str:
    """The same for modules with the same code, whatever their names and their commands."""
    bitcode = module.file_paths[0]
    if isinstance(module, link_runner.LinkModule):
        return module.digest()[:16]
    return (files.digest(bitcode) if os.path.isfile(bitcode) else identity.fingerprint(bitcode))[
        :16
    ]


def _sample(modules: list[corpora.Module], rate: float, seed: int) -> list[corpora.Module]:
    if rate >= 1:
        return modules
    kept = random.Random(seed).sample(range(len(modules)), math.ceil(rate * len(modules)))
    return [modules[index] for index in sorted(kept)]


def _reuse(path: str) -> Summary:
    committed = runs.lease(path)
    committed.verify()
    return Summary("reused", records_of(committed), committed.metadata.get("failures", []))


def records_of(committed: manifest.Manifest) -> list[Record]:
    """The modules of a snapshot that `collect` wrote."""
    return [Record(*note) for note in committed.notes()]


def _latest_records(committed: manifest.Manifest, digests: Mapping[str, str]) -> dict[str, Record]:
    """Of the modules whose code is as it was. The first release stored no digests."""
    stored = committed.metadata.get(manifest.MODULE_DIGESTS, {})
    found = (record for record in records_of(committed) if record.name in digests)
    return {r.name: r for r in found if stored.get(r.name, digests[r.name]) == digests[r.name]}


def _going_on(
    runner: compilation_runner.CompilationRunner,
    paths: Sequence[str],
    policy_path: str,
    default: float | None,
    earlier: Record,
) -> compilation_runner.RewardedTrace:
    """An average from another default cost is of another compile, so it starts afresh."""
    if default is None:
        default = compilation_runner.run(runner, paths, "", reward_only=True)[1]
    average = earlier.moving_average if default == earlier.default_size else default
    return runner.collect_data(paths, policy_path, default, average, module_name=earlier.name)


def _checked(summary: Summary, workspace: workspaces.LearningWorkspace) -> Summary:
    if not any(record.traces for record in summary.records):
        advice = (
            "A module needs a trace, and a default cost that is not 0."
            if workspace.own_measure
            else "Is the corpus built with -Oz or -Os?"
        )
        raise errors.Error(
            f"nothing was collected: {len(summary.records)} modules had no "
            f"{workspace.problem.name} decisions and {len(summary.failures)} failed. {advice}"
        )
    return summary


def _episodes(
    workspace: workspaces.LearningWorkspace,
    executor: executors.Executor,
    policy_path: str,
    seed: int,
    summary: Summary,
    earlier: Mapping[str, Record],
    modules: Sequence[corpora.Module],
    count: int,
) -> Iterator[tuple[Record, list[bytes]]]:
    """Compiles each module until the summary, which the caller keeps, has `count` records of it."""
    how, watch = workspace.collecting, exploration.Watch(workspace.problem)
    for episode in range(count):
        compiles = collections.Counter(record.name for record in summary.records)
        latest = {record.name: record for record in summary.records}
        # A module that failed, or had no decisions, is not compiled again.
        due = [
            module
            for module in modules
            if compiles[module.name] == episode and (not episode or latest[module.name].traces)
        ]
        own_seed = seed + (episode << 32)
        exploring = exploration.Exploration(how.exploration, own_seed) if how.exploration else None
        runner = workspace.runner(own_seed if how.sample else None, exploring)
        done = sum(number > episode for number in compiles.values())
        with fan_out.FanOut(executor, "collect", len(due) + done, done=done) as stage:
            for record, traces in _compile(
                workspace, runner, policy_path, stage, {**earlier, **latest}, due
            ):
                if how.exploration or how.sample or count > 1:
                    watch.see(traces)
                if watch.count >= _TRACES_BEFORE_A_WARNING:
                    watch.finish()
                yield record, traces
        summary.failures += stage.failures
        stage.check(workspace.compiling.max_failure_share)
    watch.finish()


def _compile(
    workspace: workspaces.LearningWorkspace,
    runner: Any,
    policy_path: str,
    stage: fan_out.FanOut,
    earlier: Mapping[str, Record],
    modules: Sequence[corpora.Module],
) -> Iterator[tuple[Record, list[bytes]]]:
    """Compiles each module once, going on from its `earlier` moving average."""
    how, by_function, kind = workspace.collecting, workspace.is_by_function, workspace.cost_kind
    with workspace.default_costs() as sizes, size_check.batch(workspace.compiler.path) as unchecked:

        def task(module: corpora.Module, key: str) -> executors.Task:
            paths, work = module.file_paths, functools.partial[Any]
            record = earlier.get(module.name)
            job: executors.Task
            if by_function:
                plain, rows = sizes.get_costs(key, kind), record and record.functions or {}
                averages = {name: row[2] for name, row in rows.items()}
                given = runner, how, paths, module.name, policy_path, plain, averages
                job = work(function_traces.collect, *given)
            elif record:
                job = work(_going_on, runner, paths, policy_path, sizes.get(key), record)
            else:
                size = sizes.get(key)
                job = work(
                    runner.collect_data, paths, policy_path, size, size, module_name=module.name
                )
            return functools.partial(size_check.postponing, job)

        tasks = (
            ((module.name, key := workspace.key(module)), task(module, key)) for module in modules
        )
        for (name, module_key), (result, objects) in stage.run(tasks, name=lambda pair: pair[0]):
            if by_function:
                store = functools.partial(sizes.put_costs, module_key, kind, result.plain)
                record, traces = _by_function(name, result), result.serialized
            else:
                trace, default_size, average, policy_size = result
                store = functools.partial(sizes.put, module_key, default_size)
                record, traces = (
                    Record(name, default_size, policy_size, average),
                    [trace] if trace else [],
                )
            unchecked.add(name, objects, store)
            yield record, traces


def _by_function(name: str, measured: function_traces.FunctionTraces) -> Record:
    plain, steered = measured.plain, measured.steered
    functions = {
        f: (plain.sizes[f], steered.sizes[f], mean)
        for f, mean in measured.averages.items()
        if f in plain.sizes and f in steered.sizes
    }
    return Record(name, plain.size, steered.size, 0, functions)


def _as_text(name: str) -> str:
    """Still the same path, and no spreadsheet takes it for a formula."""
    return "./" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def write_performance(path: str, records: Sequence[Record]) -> None:
    """Writes each module's or function's sizes as MLGO's CSV file."""
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for record in sorted(records, key=lambda record: record.name):
        parts = {"default": record[1:3]} if record.functions is None else record.functions
        for key, sizes in parts.items() if record.traces else ():
            rows.writerow([_as_text(record.name), _as_text(key), *sizes[:2]])
    files.write_atomically(path, text.getvalue().encode(errors="surrogateescape"))
