"""Chooses an option for each module. Clang has no channel for that, so the runner asks."""

import pathlib
import re
import tempfile

import gin

from compiler_opt.problems.choice import Choice
from compiler_opt.rl.compilation_runner import CompilationRunner

AS_BUILT, FRAME_POINTERS, OUTLINER = range(3)
IR = {}  # By module. A worker gets a new copy of the runner with each task, but keeps this.


@gin.configurable
class OptionRunner(CompilationRunner):
    problem = Choice("option", actions=3)

    def _compile_fn(self, file_paths, tf_policy_path, reward_only):
        command = self.compile_command(file_paths)
        if (ir := IR.get(file_paths[0])) is None:
            ir = self.run_tool([*command, "-emit-llvm", "-disable-llvm-passes", "-o", "-"])
            IR[file_paths[0]] = ir
        decider = self.decider(file_paths, tf_policy_path)
        action = decider.decide(describe(ir), default=AS_BUILT)
        with tempfile.TemporaryDirectory() as name:
            directory = pathlib.Path(name)
            self.run_tool([*command, *flags_for(action, ir, directory), "-o", directory / "m.o"])
            table = self.run_tool([self._llvm_size_path, directory / "m.o"])
        return decider.trace(), int(table.splitlines()[1].split()[0])


def describe(ir):
    """What the policy knows of a module."""
    functions = max(ir.count("\ndefine "), 1)
    return {
        "functions": functions,
        "local_functions": ir.count("\ndefine internal "),
        "calls_per_function": ir.count(" call ") / functions,
        "variables_per_function": ir.count(" = alloca ") / functions,
    }


def flags_for(action, ir, directory):
    if action == FRAME_POINTERS:
        # They cost a few bytes of code, and in some functions save more of the unwind tables.
        names = re.findall(r"^define [^@]*@([\w.$]+)", ir, re.M)
        rules = directory / "attributes.csv"
        rules.write_text("".join(f"{name},frame-pointer=all\n" for name in names))
        return ["-mllvm", f"-forceattrs-csv-path={rules}"]
    return ["-mllvm", "-enable-machine-outliner"] if action == OUTLINER else []
