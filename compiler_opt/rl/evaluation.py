"""Measures a policy against the heuristic, module by module."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.rl import environment, executors, failures, inlining_runner, size_cache

FORMAT_VERSION = 1


def _measure(
    runner: inlining_runner.InliningRunner,
    file_paths: Sequence[str],
    policy_path: str,
    default_size: int | None,
) -> tuple[int, int]:
    if default_size is None:
        default_size = runner.size(file_paths)
    return default_size, runner.size(file_paths, policy_path)


def evaluate(
    env: environment.Environment,
    executor: executors.Executor,
    policy_path: str,
    modules: Sequence[corpora.Module] | None = None,
    *,
    lenient: bool = False,
) -> dict[str, Any]:
    """Returns the result as it is stored.

    A module that fails is left out of the totals. Unless `lenient`, too many are an error.
    """
    directory, runner = env.checked_policy(policy_path), env.inlining_runner()
    modules = env.corpus.largest_first() if modules is None else modules
    failed, rows = failures.Failures(len(modules)), []
    with (
        contextlib.closing(size_cache.SizeCache()) as sizes,
        progress.Progress("evaluate", len(modules), "modules") as bar,
    ):
        # The collector stores 0 for a module with no decisions, where its true size is wanted.
        tasks = (
            (
                (module.name, key := env.key(module)),
                functools.partial(
                    _measure, runner, module.file_paths, directory, sizes.get(key) or None
                ),
            )
            for module in modules
        )
        for (name, module_key), result in executors.fan_out(executor, tasks):
            bar.advance()
            if isinstance(result, executors.Failure):
                failed.add(name, result)
                continue
            sizes.put(module_key, result[0])
            rows.append({"name": name, "default_size": result[0], "policy_size": result[1]})
    if not lenient:
        failed.check()
        if not rows:
            raise errors.Error("no module could be evaluated.")
    return {
        "format_version": FORMAT_VERSION,
        "kind": "evaluation",
        "counts": "object",
        "measured": True,
        "default_size": sum(row["default_size"] for row in rows),
        "policy_size": sum(row["policy_size"] for row in rows),
        "modules": sorted(rows, key=lambda row: row["name"]),
        "failures": failed.records,
        "settings": {**env.describe(), "policy": policy_path},
    }
