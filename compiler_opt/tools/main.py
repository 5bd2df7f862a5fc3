"""Makes C and C++ programs smaller, by searching and learning a compiler's decisions.

Shrink a build by clang or gcc:

    compiler-opt shrink --build_command "make -B" --binary app --output_path plan

  shrink     Find its best flags, options and rules, test them, and write a plan.
  check      Fail when a binary is too large, or its plan is unused or unsafe. For CI.
  explain    Show where a binary's flash, RAM and stack go, and what to cut.
  tune       Search a corpus for its best options and rules, and write a plan.

Learn a policy for clang:

    compiler-opt collect --gin_files configs/explore.gin --data_path corpus --output_path snapshot

  extract    Make a corpus from a build.
  collect    Record a corpus's compiles into a snapshot.
  snapshot   Inspect, verify, merge, export or import a snapshot.
  train      Learn a policy from a snapshot or a corpus.
  evaluate   Compare a policy with clang's heuristic.
  compare    Compare several policies and simple rules, with intervals.
  export     Write a policy for LLVM's embedded and TFLite builds.

For both:

  demo       Learn a policy and shrink a sample program, from start to finish.
  doctor     Show which compilers were found and what they can do.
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
