"""Runs a compiler or a link with the flags of a plan, or the decisions of a policy.

usage: compiler-opt-cc COMPILER ARGUMENTS...

  COMPILER_OPT_PLAN     A plan from `compiler-opt shrink` or `tune`, by its absolute path.
  COMPILER_OPT_POLICY   A policy, a FILE.py or "builtin", for whatever the plan does not cover.
                        "builtin-priority" allocates registers, on top of the plan.
  COMPILER_OPT_KEEP     A regular expression for functions that the policy must leave alone.
  COMPILER_OPT_GUARDS   If 0, the policy runs without its guards.
  COMPILER_OPT_STRICT   If 1, fail where the plan or policy cannot be applied, for CI.

$ make CC="compiler-opt-cc clang" COMPILER_OPT_PLAN=$PWD/plan
"""

import _signal as signal  # `signal` itself takes as long to import as the rest of this.
import os
import sys


def main() -> None:
    command = sys.argv[1:]
    if not command or command[0] in ("-h", "--help"):
        print(__doc__.strip(), file=sys.stdout if command else sys.stderr)
        sys.exit(0 if command else 2)
    os.environ.pop("_COMPILER_OPT_TOOLS", None)  # Or shrink would put us in front once more.
    plan, policy, strict = (
        os.environ.get(f"COMPILER_OPT_{name}", "") for name in ("PLAN", "POLICY", "STRICT")
    )
    if os.environ.get("_COMPILER_OPT_WITHOUT_PLAN"):  # For `check`, which needs both builds.
        from compiler_opt.shrink.launcher import without_plan

        command = without_plan.strip(command)
    elif plan or policy:
        try:
            from compiler_opt.shrink.launcher import steering

            command = steering.steer(command, plan, policy, strict not in ("", "0"))
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGINT)
    # Python ignores these, and the compiler would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        if cache := os.environ.pop("_COMPILER_OPT_OBJECTS", ""):
            from compiler_opt.builds import object_cache

            if (status := object_cache.run(command, cache)) is not None:
                sys.exit(status)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"compiler-opt-cc: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
