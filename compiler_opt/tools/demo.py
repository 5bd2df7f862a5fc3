"""Learns a policy from some of libc++'s sources, scores it on others, and shrinks a program.

$ compiler-opt demo --output_dir demo
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import sys
from typing import Any

from compiler_opt.base import files, progress
from compiler_opt.llvm import objects, process, toolchain
from compiler_opt.problems import support
from compiler_opt.tools import cli, config, demo_project

COMMAND = cli.Command("demo", __doc__)
COMMAND.text("output_dir", "Where to work. Default: demo.")
COMMAND.duration("tune_time", "About how long to search. Default: 45s.")
COMMAND.workers(cluster=False)
COMMAND.gin()

_MARKER = ".compiler-opt-demo"
_OUTPUTS = ("build", "lessons", "corpus", "unseen", "snapshot", "run", "plan")
_EPISODES = 12
_BUILDS = 9  # What shrink needs besides its search.


def _step(name: str, **values: object) -> None:
    arguments = [f"--{flag}={value}" for flag, value in values.items()]
    shown = [word for word in arguments if not word.startswith("--num_workers")]
    print(f"\n$ {shlex.join(['compiler-opt', name, *shown])}", flush=True)
    module = importlib.import_module(f"compiler_opt.tools.{name}")
    module.COMMAND.invoke(module.main, arguments)
    sys.stdout.flush()


def _output_of(program: str) -> bytes | None:
    return bytes(process.run([program]).stdout) if sys.platform == "linux" else None


def _learn(root: str, compiler: toolchain.Compiler, workers: dict[str, int]) -> None:
    build, lessons, corpus, unseen, snapshot, run, _ = _paths(root)
    print("\n1. Learn which calls to inline, and score that on modules that it has not seen.")
    demo_project.configure_lessons(os.path.abspath(lessons), compiler)
    _step("extract", input=lessons, output_dir=corpus, **workers)
    exploring = {"gin_files": "configs/explore.gin", "episodes": _EPISODES}
    _step("collect", **exploring, data_path=corpus, output_path=snapshot, **workers)
    if not importlib.util.find_spec("tf_agents"):
        print("\nSkipping the policy, since the extra `train` is not installed.")
        return
    _step("train", gin_files="configs/credit.gin", snapshot_path=snapshot, root_dir=run)
    _step("extract", input=build, output_dir=unseen, module_filter=demo_project.UNSEEN, **workers)
    policy, result = os.path.join(run, "policy"), os.path.join(root, "evaluation.json")
    _step("evaluate", data_path=unseen, policy_path=policy, output_path=result, **workers)


def _paths(root: str) -> list[str]:
    return [os.path.join(root, name) for name in _OUTPUTS]


def main(flags: Any) -> None:
    root = flags.output_dir or "demo"
    compiler = support.find_compiler(config.macro("clang_path"))
    support.of(compiler).require_default()
    files.claim_directory(root, "demo", _MARKER.__eq__)
    files.write_atomically(os.path.join(root, _MARKER), b"")
    build, *_, plan = paths = _paths(root)
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    for name in ("COMPILER_OPT_PLAN", "COMPILER_OPT_POLICY"):
        os.environ.pop(name, None)
    print(f"Building a program from libc++ and libc++abi with {compiler.version}.", flush=True)
    demo_project.configure(os.path.abspath(build), compiler)
    build_seconds = demo_project.build(os.path.abspath(build))
    program = os.path.abspath(os.path.join(build, demo_project.PROGRAM))
    before, expected = objects.text_size(program), _output_of(program)

    workers = {"num_workers": flags.num_workers}
    _learn(root, compiler, workers)
    log_path = os.path.join(root, "shrink.log")
    print(f"\n2. Shrink the program, which takes a minute or two. Its progress is in {log_path}")
    rebuild = shlex.join([sys.executable, "-m", demo_project.__name__, os.path.abspath(build)])
    shrinking = {"build_command": rebuild, "binary": program}
    if expected is not None:
        files.write_atomically(output := os.path.join(build, "expected.txt"), expected)
        shrinking["test_command"] = f"{shlex.quote(program)} | cmp - {shlex.quote(output)}"
    budget = (flags.tune_time or 45) + _BUILDS * build_seconds
    for seconds in (budget, 2 * budget, 4 * budget):  # A busy machine may leave no time to search.
        with open(log_path, "w", buffering=1, errors="backslashreplace") as log:
            with contextlib.redirect_stderr(log):  # The summary says the same, and once.
                time = f"{seconds:.0f}s"
                _step("shrink", output_path=plan, **shrinking, time_budget=time, **workers)
        if objects.text_size(program) < before:
            break

    print(f"\nThe linked program: {progress.size_change(before, objects.text_size(program))}")
    print("That is against -Oz and --gc-sections without LTO. Expect less on top of -flto.")
    _step("report", input=plan, output_path=os.path.join(root, "report.html"))


if __name__ == "__main__":
    COMMAND.run(main)
