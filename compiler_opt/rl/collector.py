"""Compiles a corpus under a policy, and streams the traces into a snapshot."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import hashlib
import io
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from compiler_opt import errors, files, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.data.snapshot import manifest, options, runs, writer
from compiler_opt.llvm import channel
from compiler_opt.rl import environment, executors, failures, policy, settings, size_cache


class Record(NamedTuple):
    """What a run keeps of each module, in its snapshot's journal. All 0 if it had no decisions."""

    name: str
    default_size: float
    policy_size: float
    moving_average: float


@dataclasses.dataclass
class Summary:
    outcome: str  # "written", "reused", "passed through" or "lost" to another writer.
    records: list[Record]
    failures: list[dict[str, str]]
    resumed: int = 0


def collect(
    env: environment.Environment,
    executor: executors.Executor,
    output_path: str,
    *,
    policy_path: str = "",
    sampling_rate: float = 1.0,
    seed: int = 0,
) -> Summary:
    chosen, how = options.Snapshot(), settings.Collect()
    reader_path, writer_path = chosen.reader_path(output_path), chosen.writer_path(output_path)
    if chosen.mode == "read":
        return _reuse(reader_path)
    if how.runner is None:
        policy_path = env.checked_policy(policy_path)
    elif policy_path:
        policy_path = policy.resolve(policy_path)
    modules = _sample(env.corpus.largest_first(), sampling_rate, seed)
    corpus_hash = hashlib.sha256()
    for module in modules:
        corpus_hash.update(environment.fingerprint(module.name, env.key(module)).encode())
    metadata = {
        "made_by": "collect",
        **env.describe(),
        "policy": policy_path or "heuristic",
        "policy_sha256": policy_path and policy.digest(policy_path),
        "seed": seed,
        "sample": how.sample,
        "moving_average_decay_rate": how.moving_average_decay_rate,
    }
    contents = environment.fingerprint(
        corpus_hash.hexdigest(),
        {name: value for name, value in metadata.items() if name not in ("corpus", "policy")},
        settings.Compile().limits,
        chosen.codec,
        chosen.shard_size_bytes,
    )
    mode = runs.decide(reader_path, writer_path, chosen.snapshot_name or contents, chosen)
    if mode == "read":
        try:
            return _reuse(reader_path)
        except errors.SnapshotError as error:
            progress.say(f"warning: {error} Collecting again.")

    summary = Summary("passed through", [], [])
    results = functools.partial(_compile, env, executor, policy_path, seed, summary)
    if mode == "passthrough":
        summary.records = [record for record, _ in results(modules)]
        return _checked(summary)
    identity = chosen.snapshot_name or contents
    with writer.Writer(writer_path, identity, chosen, resume_key=contents) as run:
        summary.records = [Record(*note) for note in run.earlier_notes]
        summary.resumed = len(summary.records)
        for record, trace in results(modules):
            run.add(trace or None, record)
            summary.records.append(record)
        if not any(record.default_size for record in summary.records):
            run.discard()
        _checked(summary)
        metadata |= {
            "failures": summary.failures,
            "features": None if how.runner else features(env),
        }
        summary.outcome = "written" if run.commit(metadata) else "lost"
    return summary


def features(env: environment.Environment) -> list[dict[str, Any]]:
    """The features in this compiler's traces, as a manifest stores them."""
    return [
        spec
        for spec in env.compiler.features
        if env.compiler.has_heuristic or spec["name"] != channel.HEURISTIC_FEATURE
    ]


def _sample(modules: list[corpora.Module], rate: float, seed: int) -> list[corpora.Module]:
    if rate >= 1:
        return modules
    kept = random.Random(seed).sample(range(len(modules)), math.ceil(rate * len(modules)))
    return [modules[index] for index in sorted(kept)]


def _reuse(path: str) -> Summary:
    found = runs.lease(path)
    found.verify()
    return Summary("reused", records_of(found), found.metadata.get("failures", []))


def records_of(found: manifest.Manifest) -> list[Record]:
    return [Record(*note) for note in found.notes()]


def _checked(summary: Summary) -> Summary:
    if not any(record.default_size for record in summary.records):
        raise errors.Error(
            f"nothing was collected: {len(summary.records)} modules had no inlining decisions and "
            f"{len(summary.failures)} failed. Is the corpus built with -Oz or -Os?"
        )
    return summary


def _compile(
    env: environment.Environment,
    executor: executors.Executor,
    policy_path: str,
    seed: int,
    summary: Summary,
    modules: Sequence[corpora.Module],
) -> Iterator[tuple[Record, bytes]]:
    """Compiles the modules that the summary does not have yet."""
    how, done = settings.Collect(), {record.name for record in summary.records}
    runner, failed = env.runner(seed if how.sample else None), failures.Failures(len(modules))
    summary.failures = failed.records
    with (
        # A user's runner may measure size in a way that changes unseen.
        contextlib.closing(size_cache.SizeCache(enabled=how.runner is None)) as sizes,
        progress.Progress("collect", len(modules), "modules", len(done)) as bar,
    ):

        def task(module: corpora.Module, key: str) -> executors.Task:
            size = sizes.get(key)
            return functools.partial(
                runner.collect_data,
                module.file_paths,
                policy_path,
                size,
                size,
                module_name=module.name,
            )

        tasks = (
            ((module.name, key := env.key(module)), task(module, key))
            for module in modules
            if module.name not in done
        )
        for (name, module_key), result in executors.fan_out(executor, tasks):
            bar.advance()
            if isinstance(result, executors.Failure):
                failed.add(name, result)
                continue
            trace, default_size, average, policy_size = result
            sizes.put(module_key, default_size)
            yield Record(name, default_size, policy_size, average), trace
    failed.check()


def write_performance(path: str, records: Sequence[Record]) -> None:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, default_size, policy_size, _ in sorted(records):
        if default_size:
            # Still the same path, and no spreadsheet takes it for a formula.
            name = "./" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
            rows.writerow([name, "default", default_size, policy_size])
    files.write_atomically(path, text.getvalue().encode(errors="surrogateescape"))
