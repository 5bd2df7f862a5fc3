"""Turns a plan, an evaluation or a training run into one HTML page that works offline.

$ compiler-opt report --input plan --output_path report.html
The report is in report.html
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.tools import cli

COMMAND = cli.Command("report", __doc__)
COMMAND.text("input", "A plan, the file from `evaluate`, or a training root_dir.", required=True)
COMMAND.text("output_path", "The page to write.", required=True)
COMMAND.gin()


def main(flags: Any) -> None:
    from compiler_opt.tools.report import page

    if os.path.realpath(flags.input) == os.path.realpath(flags.output_path):
        raise errors.Error("--output_path is the input. Name a new file, such as report.html.")
    files.write_atomically(flags.output_path, page.render(flags.input).encode(errors="replace"))
    print(f"The report is in {flags.output_path}")
