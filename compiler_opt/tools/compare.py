"""Compares any number of policies with clang's heuristic, and with each other, on one corpus.

$ compiler-opt compare --data_path corpus --policy_path builtin --policy_path mine/policy \\
    --output_path comparison.html
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.rl import comparing, evaluation
from compiler_opt.tools import cli, setup

COMMAND = cli.Command("compare", __doc__)
COMMAND.text("data_path", "The corpus.", required=True)
COMMAND.text("policy_path", 'A policy, or "builtin".', required=True, repeat=True)
COMMAND.text("output_path", "Also write a page, or the figures if the name ends in .json.")
COMMAND.text("module_filter", "Keep modules whose names contain this regular expression.")
COMMAND.workers()
COMMAND.gin()

_REGRESSIONS_SHOWN = 3


def main(flags: Any) -> None:
    if os.path.isdir(output := flags.output_path or ""):
        raise errors.Error(f"{output} is a directory. Name a file, such as comparison.html.")
    paths = list(dict.fromkeys(flags.policy_path))
    workspaces = {p: setup.open_for_policy(flags.data_path, flags.module_filter, p) for p in paths}
    for path, workspace in workspaces.items():
        workspace.checked_policy(path)  # Before any is compiled with.
    with setup.executor(flags) as executor:
        found = {path: evaluation.evaluate(w, executor, path) for path, w in workspaces.items()}
    result, workspace = comparing.compare(found, flags.seed), workspaces[paths[0]]
    result["measure"] = workspace.measure_name
    print(f"{result['measure']} saved on {result['compared']} modules, with 95% intervals:")
    width = max(map(len, paths))
    for row in result["policies"]:
        counts = f"{row['wins']} wins, {row['losses']} losses, {row['ties']} ties"
        print(f"  {row['policy']:{width}}  {_interval(row)}  {counts}")
    for row in result["pairs"]:
        doubt = ", which may be chance" if row["low"] <= 0 <= row["high"] else ""
        print(f"{row['policy']} leads {row['against']} by {_interval(row).strip()}{doubt}.")
    if result["left_out"]:
        print(f"{result['left_out']} modules failed under some policy, and count for none.")
    for row in filter(lambda row: row["regressions"], result["policies"]):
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


def _interval(row: dict[str, Any]) -> str:
    return f"{row['saved']:6.2f}% ({row['low']:.2f} to {row['high']:.2f})"


if __name__ == "__main__":
    COMMAND.run(main)
