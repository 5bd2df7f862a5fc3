"""Makes C and C++ programs smaller by learning LLVM's inlining decisions.

    compiler-opt shrink --build_command "make -B" --binary app --output_path plan

  shrink     Find a build's best flags, options and inlining rules, and write a plan.
  check      Fail when a binary is too large, or its plan is unused or unsafe. For CI.
  explain    Show where a binary's flash, RAM and stack go.
  demo       Shrink a sample program, from start to finish.
  doctor     Show which compilers were found and what they can do.
  extract    Make a corpus from a build.
  tune       Search for a corpus's best decisions, and write a plan.
  collect    Record a corpus's compiles into a snapshot.
  snapshot   Inspect, verify, merge, export or import a snapshot.
  train      Learn a policy.
  evaluate   Compare a policy with clang's heuristic.
  compare    Compare several, with intervals.
  export     Write a policy for LLVM's embedded and TFLite builds.
  report     Turn a plan, an evaluation or a training run into an HTML page.

Each has a --help.
"""

from __future__ import annotations

import importlib
import sys

import compiler_opt

COMMANDS = """
shrink check explain demo doctor extract tune collect snapshot train evaluate compare export
report
""".split()


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in COMMANDS:
        module = importlib.import_module(f"compiler_opt.tools.{name}")
        module.COMMAND.run(module.main, sys.argv[2:])
    elif name == "--version":
        print(compiler_opt.__version__)
    elif name in ("-h", "--help", "help"):
        print(__doc__.strip())
    else:
        problem = f"there is no command {name!r}" if name else "name a command"
        sys.exit(f"error: {problem}. Choose from: {', '.join(COMMANDS)}")


if __name__ == "__main__":
    main()
