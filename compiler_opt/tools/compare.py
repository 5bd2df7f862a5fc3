"""Compares any number of policies with clang's heuristic, and with each other, on one corpus.

$ compiler-opt compare --data_path corpus --policy_path builtin --policy_path mine/policy \\
    --baselines --output_path comparison.html
"""

from __future__ import annotations

import os
import tempfile
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, settings
from compiler_opt.compiling.workers import executors
from compiler_opt.rl import baselines, comparing, costs, evaluation
from compiler_opt.rl.settings import Collect
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.tools import cli, setup
from compiler_opt.training import validation

COMMAND = cli.Command("compare", __doc__)
COMMAND.text("data_path", "The corpus.", required=True)
COMMAND.text("policy_path", 'A policy, a FILE.py, or "builtin".', repeat=True)
COMMAND.switch("baselines", "Add simple rules: always, never, random, and two tuned thresholds.")
COMMAND.text("output_path", "Also write a page, or the figures if the name ends in .json.")
COMMAND.text("module_filter", "Keep modules whose names contain this regular expression.")
COMMAND.workers()
COMMAND.gin()

_REGRESSIONS_SHOWN = 3


def main(flags: Any) -> None:
    if os.path.isdir(output := flags.output_path or ""):
        raise errors.Error(f"{output} is a directory. Name a file, such as comparison.html.")
    if not (flags.policy_path or flags.baselines):
        raise errors.Error("there is nothing to compare. Give --policy_path, or --baselines.")
    if settings.configured(Collect).reward == costs.SPILL_COST:
        raise errors.Error(
            "compare cannot rank by Collect.reward='spill_cost'. Leave that setting out to rank by "
            "size, or run `evaluate`, which gives spill costs, for each policy."
        )
    given = list(dict.fromkeys(flags.policy_path))
    opened = [setup.open_for_policy(flags.data_path, flags.module_filter, p) for p in given or [""]]
    opened = [
        opened[0] if w.problem is opened[0].problem else w for w in opened
    ]  # Shares its costs.
    workspace, policies = opened[0], {p: (w, p) for p, w in zip(given, opened, strict=False)}
    for own, path in policies.values():
        own.checked_policy(path)  # Before any is compiled with.
    with (
        tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory,
        setup.executor(flags) as executor,
    ):
        if flags.baselines:
            rules = baselines.write(workspace, executor, directory, flags.seed)
            policies = {label: (workspace, path) for label, path in rules.items()} | policies
        found = {n: evaluation.evaluate(w, executor, path) for n, (w, path) in policies.items()}
        result = comparing.compare(found, flags.seed)
        if not flags.module_filter:
            _add_linked(result, policies, executor)
    result["measure"] = workspace.measure_name
    print(f"{result['measure']} saved on {result['compared']} modules, with 95% intervals:")
    width = max(len(row["policy"]) for row in result["policies"])
    for row in result["policies"]:
        counts = f"{row['wins']} wins, {row['losses']} losses, {row['ties']} ties"
        print(f"  {row['policy']:{width}}  {_interval(row)}  {counts}")
    if "linked_default_size" in result:
        print(f"Linked text saved, of {result['linked_default_size']:,} bytes, as predicted:")
        for row in result["policies"]:
            print(f"  {row['policy']:{width}}  {row['linked_saved']:6.2f}%")
    # How the baselines stand among themselves is only in the page.
    for row in (r for r in result["pairs"] if not given or {r["policy"], r["against"]} & {*given}):
        doubt = ", which may be chance" if row["low"] <= 0 <= row["high"] else ""
        print(f"{row['policy']} leads {row['against']} by {_interval(row).strip()}{doubt}.")
    if result["left_out"]:
        print(f"{result['left_out']} modules failed under some policy, and count for none.")
    for row in (r for r in result["policies"] if r["regressions"] and r["policy"] in given):
        print(f"The worst under {row['policy']}:")
        for module in row["regressions"][:_REGRESSIONS_SHOWN]:
            change = workspace.change(module["default_size"], module["policy_size"])
            print(f"  {module['name']}: {change}")
    if output.lower().endswith(".json"):
        files.write_json(output, result)
    elif output:
        from compiler_opt.tools.report import page

        files.write_atomically(output, page.comparison(result).encode(errors="replace"))
        print(f"The page is in {output}")


def _add_linked(
    result: dict[str, Any],
    policies: dict[str, tuple[LearningWorkspace, str]],
    executor: executors.Executor,
) -> None:
    """Object bytes count each module's copy of a shared function, and the linker keeps one."""
    first, _ = next(iter(policies.values()))
    if program := validation.survey(first, executor):
        for row in result["policies"]:
            workspace, path = policies[row["policy"]]
            default, size = validation.linked_sizes(workspace, executor, program, path)
            result["linked_default_size"] = default
            row |= {"linked_size": size, "linked_saved": 100 * costs.saving(default, size)}


def _interval(row: dict[str, Any]) -> str:
    return f"{row['saved']:6.2f}% ({row['low']:.2f} to {row['high']:.2f})"


if __name__ == "__main__":
    COMMAND.run(main)
