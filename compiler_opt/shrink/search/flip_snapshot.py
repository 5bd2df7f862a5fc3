"""Stores flips measured over the channel, for `tune --snapshot_path`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Set

from compiler_opt import errors
from compiler_opt.compiling.workers import executors, fan_out
from compiler_opt.data.snapshot import manifest, options, runs, writer
from compiler_opt.shrink.search import exploration, unit_state
from compiler_opt.shrink.search import program as programs

COMPILES_PER_MODULE = 5


def require_replaceable(path: str, storing: options.Snapshot) -> None:
    """A search replaces the flips of an earlier one, and nothing else."""
    target = storing.writer_path(path)
    if storing.mode != "write" and manifest.exists(target):
        if runs.lease(target).metadata.get("made_by") != "tune":
            raise errors.SnapshotError(
                f"{path} holds other traces, which the measured flips would replace. Give another "
                "--snapshot_path, or --gin_bindings=\"Snapshot.mode='write'\" to replace them."
            )


def write(
    executor: executors.Executor,
    program: programs.Program,
    path: str,
    storing: options.Snapshot,
    deadline: float,
    names: Set[str],
    policy_path: str,
    seed: int,
) -> None:
    """A rule's trial shows no features, so the flips to learn from are measured apart."""

    def task(name: str) -> executors.Task:
        state = unit_state.UnitState(program.targets[name].plain)
        job = dataclasses.replace(program.job(name, policy_path), state=state)
        return functools.partial(exploration.explore, job, COMPILES_PER_MODULE, seed)

    chosen = sorted(filter(program.counts, names))
    with (
        writer.Writer(storing.writer_path(path), os.urandom(16).hex(), storing) as run,
        fan_out.FanOut(executor, "measure", len(chosen)) as stage,
    ):
        tasks = ((name, task(name)) for name in chosen)
        for _, (_, traces) in stage.run(tasks, name=str, deadline=lambda: deadline):
            for trace in traces:
                run.add(trace)
        if run.elements:
            features = [spec.to_json() for spec in program.workspace.support.true_features]
            run.commit({"made_by": "tune", **program.workspace.describe(), "features": features})
