"""Turns flags and gin macros into the tools and workers that a command compiles with."""

from __future__ import annotations

import gc
import importlib.util
from typing import Any

from compiler_opt import errors, progress, settings
from compiler_opt.data import corpus as corpora
from compiler_opt.execution import executors
from compiler_opt.llvm import toolchain
from compiler_opt.problems import support
from compiler_opt.rl import workspace
from compiler_opt.rl.settings import Collect, Compile
from compiler_opt.tools import config


def open_corpus(data_path: str, module_filter: str | None = None) -> workspace.Workspace:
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
    return workspace.Workspace(
        corpus,
        compiler,
        size,
        launcher,
        compiling=settings.configured(Compile),
        collecting=settings.configured(Collect),
        edits=edits,
    )


def open_for_policy(
    data_path: str, module_filter: str | None, policy_path: str | None
) -> workspace.Workspace:
    """A corpus's LTO links stand for its modules, unless a filter asks for some of those."""
    opened = open_corpus(data_path, module_filter).with_problem(policy_path)
    return opened if module_filter else opened.with_links_as_modules()


def executor(flags: Any) -> executors.Executor:
    if not flags.scheduler_address:
        if settings.configured(Compile).inline:
            return executors.InlineExecutor()
        return executors.LocalExecutor(flags.num_workers)
    if importlib.util.find_spec("distributed") is None:
        raise errors.Error('--scheduler_address needs Dask. Run: pip install ".[dask]"')
    # Dask's import makes objects that last, and collecting among them takes a quarter of its time.
    gc.disable()
    try:
        from compiler_opt.execution import cluster
    finally:
        gc.freeze()
        gc.enable()
    return cluster.DaskExecutor(flags.scheduler_address)
