"""A cost as a user would write one."""

import re
import subprocess

import gin

from tools.benchmark import projects


@gin.configurable
def instruction_count(object_path: str) -> int:
    """Of an object's code."""
    command = [f"llvm-objdump-{projects.RELEASE}", "-d", "--no-show-raw-insn", object_path]
    return len(re.findall(rb"^ *[0-9a-f]+: +\t", subprocess.check_output(command), re.M))
