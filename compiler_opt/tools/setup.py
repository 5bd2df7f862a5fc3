"""Turns flags and gin macros into the tools and workers that a command compiles with."""

from __future__ import annotations

import dataclasses
import gc
import importlib.util
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress, settings, user_code
from compiler_opt.compiling.settings import Compile
from compiler_opt.compiling.workers import carrying, executors
from compiler_opt.data import corpus as corpora
from compiler_opt.llvm import toolchain
from compiler_opt.problems import support
from compiler_opt.rl import own_runner, workspace
from compiler_opt.rl.settings import Collect
from compiler_opt.tools import config


def own_code() -> user_code.UserCode:
    """The user's own runner, cost and problem."""
    return user_code.of(Collect, "runner", "cost", "problem")


def refuse_own_measure() -> None:
    """For a search or a check of size, which no runner or cost of the user's takes part in."""
    how = settings.configured(Collect)
    chosen = {"runner": how.runner, "cost": how.cost, "reward": how.reward != "size"}
    for setting in filter(chosen.get, chosen):
        raise errors.Error(
            f"this command goes by size alone, so it cannot use Collect.{setting}. Leave that "
            "setting out here; collect, train and evaluate take it."
        )


def open_corpus(data_path: str, module_filter: str | None = None) -> workspace.LearningWorkspace:
    refuse_own_measure()
    return _open(data_path, module_filter, settings.configured(Collect))


def _open(data_path: str, module_filter: str | None, how: Collect) -> workspace.LearningWorkspace:
    corpus = corpora.load(data_path, module_filter)
    chosen, original = config.macro("clang_path"), corpus.origin.get("compiler")
    compiler = support.find_compiler(chosen, original)
    if original and not chosen and original != compiler.path:
        progress.say(f"warning: {original}, which made the corpus, is gone. Using {compiler.path}.")
    size, launcher = (
        (name := config.macro(macro)) and toolchain.locate(name, macro)
        for macro in ("llvm_size_path", "launcher_path")
    )
    edits = settings.configured(corpora.FlagEdits)
    for warning in corpus.unmatched_edits(edits):
        progress.say(f"warning: {warning}")
    return workspace.LearningWorkspace(
        corpus,
        compiler,
        size,
        launcher,
        compiling=settings.configured(Compile),
        collecting=how,
        edits=edits,
    )


def open_for_policy(
    data_path: str, module_filter: str | None, policy_path: str | None
) -> workspace.LearningWorkspace:
    """A corpus's LTO links stand for its modules, unless a filter asks for some of those."""
    code, how = own_code(), settings.configured(Collect)
    how = dataclasses.replace(how, cost=user_code.portable(Collect, "cost", how.cost))
    opened = _open(data_path, module_filter, how)
    opened = dataclasses.replace(opened, code_fingerprint=code.fingerprint).with_problem(
        policy_path
    )
    if not opened.compiling.inline:
        chosen = {"runner": opened.own_runner, "cost": opened.own_cost, "problem": opened.problem}
        for setting, value in chosen.items():
            own_runner.check_portable(f"Collect.{setting}", value)
    return opened if module_filter else opened.with_links_as_modules()


def executor(flags: Any) -> executors.Executor:
    code, workers = own_code(), _workers(flags)
    return carrying.CarryingExecutor(workers, code) if code.choices else workers


def _workers(flags: Any) -> executors.Executor:
    if not flags.scheduler_address:
        if settings.configured(Compile).inline:
            return executors.InlineExecutor()
        return executors.LocalExecutor(flags.num_workers)
    if importlib.util.find_spec("distributed") is None:
        raise errors.Error('--scheduler_address needs Dask. Run: pip install ".[dask]"')
    # Dask's import makes objects that last, and collecting among them takes a quarter of its time.
    gc.disable()
    try:
        from compiler_opt.compiling.workers import cluster
    finally:
        gc.freeze()
        gc.enable()
    return cluster.DaskExecutor(flags.scheduler_address)
