"""Runs a compiler with the inlining decisions of a plan or a policy.

usage: compiler-opt-cc COMPILER ARGUMENTS...

  COMPILER_OPT_PLAN     A plan from `compiler-opt tune`, by its absolute path.
  COMPILER_OPT_POLICY   A policy, or "builtin", for whatever the plan does not cover.
  COMPILER_OPT_STRICT   If 1, fail where the plan or policy cannot be applied, for CI.

$ cmake -B build -DCMAKE_CXX_COMPILER_LAUNCHER=compiler-opt-cc
$ COMPILER_OPT_PLAN=$PWD/plan cmake --build build --clean-first
"""

import os
import signal
import sys


def main() -> None:
    command = sys.argv[1:]
    if not command or command[0] in ("-h", "--help"):
        print(__doc__.strip(), file=sys.stdout if command else sys.stderr)
        sys.exit(0 if command else 2)
    plan, policy, strict = (
        os.environ.get(f"COMPILER_OPT_{name}", "") for name in ("PLAN", "POLICY", "STRICT")
    )
    if plan or policy:
        from compiler_opt.launcher import steering

        try:
            steering.run(command, plan, policy, strict not in ("", "0"))
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGINT)
    # Python ignores these, and the compiler would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"compiler-opt-cc: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
