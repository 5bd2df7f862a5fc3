"""Compares a policy with clang's heuristic on a corpus: on its objects, or its LTO links.

$ compiler-opt evaluate --data_path corpus --policy_path builtin --output_path result.json
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.rl import evaluation
from compiler_opt.tools import cli, setup

COMMAND = cli.Command("evaluate", __doc__)
COMMAND.text("data_path", "The corpus.", required=True)
COMMAND.text("policy_path", 'A policy, a FILE.py, or "builtin".', required=True)
COMMAND.text("output_path", "The JSON file to write.", required=True)
COMMAND.text("module_filter", "Keep modules whose names contain this regular expression.")
COMMAND.workers()
COMMAND.gin()

_REGRESSIONS_SHOWN = 5


def main(flags: Any) -> None:
    if os.path.isdir(flags.output_path):
        raise errors.Error(f"{flags.output_path} is a directory. Name a file, such as result.json.")
    workspace = setup.open_for_policy(flags.data_path, flags.module_filter, flags.policy_path)
    with setup.executor(flags) as executor:
        result = evaluation.evaluate(workspace, executor, flags.policy_path)
    files.write_json(flags.output_path, result)
    rows = sorted(result["modules"], key=lambda row: row["default_size"] - row["policy_size"])
    grown = [row for row in rows if row["policy_size"] > row["default_size"]]
    change = workspace.change(result["default_size"], result["policy_size"])
    print(f"{workspace.measure_name} of {len(rows)} modules: {change}")
    if "default_spill_cost" in result:
        print(
            f"Spill cost: {result['default_spill_cost']:,.0f} to {result['policy_spill_cost']:,.0f}"
        )
    if grown:
        print(f"{len(grown)} modules grew. The worst:")
    for row in grown[:_REGRESSIONS_SHOWN]:
        print(f"  {row['name']}: {workspace.change(row['default_size'], row['policy_size'])}")


if __name__ == "__main__":
    COMMAND.run(main)
