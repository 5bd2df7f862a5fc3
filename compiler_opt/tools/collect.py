"""Compiles a corpus and records every decision into a snapshot.

$ compiler-opt collect --data_path corpus --output_path snapshot
Collected 31 traces from 39 modules into snapshot.

Those can be cloned. For traces that show what pays, add --gin_files=configs/explore.gin, and
--episodes to compile each module several times.

The decisions are inlining's. Give --gin_files=configs/regalloc_eviction.gin or
regalloc_priority.gin for register allocation's.
"""

from __future__ import annotations

from typing import Any

from compiler_opt import errors
from compiler_opt.base import settings
from compiler_opt.data.snapshot import options
from compiler_opt.rl import collector
from compiler_opt.tools import cli, setup

COMMAND = cli.Command("collect", __doc__)
COMMAND.text("data_path", "The corpus.", required=True)
COMMAND.text("output_path", "The snapshot's directory.", required=True)
COMMAND.text("policy_path", 'A policy, a FILE.py, or "builtin". Default: clang\'s heuristic.')
COMMAND.text("output_performance_path", "Also write each module's sizes to this CSV file.")
COMMAND.switch("append", "Add to the snapshot, and go on from its moving averages.")
COMMAND.count("episodes", 1, "Compiles of each module. Default: 1.")
COMMAND.share("sampling_rate", "The share of modules to compile. Default: 1.")
COMMAND.text("module_filter", "Keep modules whose names contain this regular expression.")
COMMAND.workers()
COMMAND.gin()

_OUTCOMES = {
    "written": "Collected {traces} into {path}.",
    "reused": "Nothing changed, so nothing was compiled. Reusing {traces} in {path}.",
    "passed through": "Passed {traces} through without storing them: the mode is passthrough, "
    "or another process is writing {path}.",
}


def main(flags: Any) -> None:
    workspace = setup.open_for_policy(flags.data_path, flags.module_filter, flags.policy_path)
    with setup.executor(flags) as executor:
        summary = collector.collect(
            workspace,
            executor,
            flags.output_path,
            settings.configured(options.Snapshot),
            policy_path=flags.policy_path or "",
            sampling_rate=flags.sampling_rate,
            seed=flags.seed,
            append=flags.append,
            episodes=flags.episodes,
        )
    if summary.outcome == "lost":
        raise errors.SnapshotError(
            f"another process finished {flags.output_path} first. Its snapshot stands, and this "
            "run's files were removed. Use another --output_path to keep both."
        )
    if flags.output_performance_path:
        collector.write_performance(flags.output_performance_path, summary.records)
    count = sum(record.traces for record in summary.records)
    modules = {r.name for r in summary.records} | {f["name"] for f in summary.failures}
    traces = f"{count} traces from {len(modules)} modules"
    print(_OUTCOMES[summary.outcome].format(traces=traces, path=flags.output_path))
    if summary.kept:
        print(f"They follow the {summary.kept} that it had.")
    if summary.resumed:
        print(f"Resumed an earlier run, which had finished {summary.resumed} modules.")
    if summary.failures:
        print(f"{len(summary.failures)} modules failed; `snapshot info` lists them.")
    is_default = not (flags.policy_path or workspace.collecting.exploration)
    if is_default and workspace.is_by_function and collector.has_stand_in(workspace):
        sizes = [row for record in summary.records for row in (record.functions or {}).values()]
        print(
            f"Clang does not report its own {workspace.problem.name} decisions, so a stand-in took "
            f"them. It gave {sum(row[0] == row[1] for row in sizes)} of {len(sizes)} functions "
            "their plain size."
        )
    elif is_default:
        print(
            "Nothing was explored, so every reward is 0. To learn more than a clone, add "
            "--gin_files=configs/explore.gin."
        )
    elif flags.policy_path:
        how = "the policy, exploring" if workspace.collecting.exploration else "the policy"
        before = sum(record.default_size for record in summary.records)
        after = sum(record.policy_size for record in summary.records)
        print(f"{workspace.measure_name} under {how}: {workspace.change(before, after)}")


if __name__ == "__main__":
    COMMAND.run(main)
