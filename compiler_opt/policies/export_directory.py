"""The files that LLVM's builds read from a directory, and replacing them as a set."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.policies import interface, loading

_STAGING = ".tmp-export-"
_MODELS = (interface.SAVED_MODEL, interface.TFLITE_MODEL)
_BESIDE_SAVED_MODEL = ("fingerprint.pb", "variables", "assets")
_EXPORTED = {*_MODELS, *_BESIDE_SAVED_MODEL, interface.OUTPUT_SPEC, interface.EMBEDDED}


def check_output(path: str, source: str) -> None:
    """Raises unless `path` is free for an export of the policy in `source`."""
    is_source = os.path.realpath(path) == os.path.realpath(source)
    if is_source or os.path.exists(os.path.join(path, interface.DESCRIPTION)):
        raise errors.Error(f"{path} is a policy, which an export would spoil. Choose a new path.")
    files.claim_directory(path, "model for LLVM", _MODELS.__contains__)


def replace(path: str, write: Callable[[str], None]) -> None:
    """Moves what `write` puts in an empty directory into `path`, in place of any earlier export.

    A policy in `path` can be loaded at every moment, and never has a stale export beside it.
    """
    os.makedirs(path, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=path) as staging:
        write(staging)
        for name in os.listdir(path):
            stale = os.path.join(path, name)
            is_abandoned = name.startswith(_STAGING) and name != os.path.basename(staging)
            if name in _EXPORTED or is_abandoned:
                (shutil.rmtree if os.path.isdir(stale) else os.unlink)(stale)
        for name in sorted(os.listdir(staging), key=interface.DESCRIPTION.__eq__):
            os.replace(os.path.join(staging, name), os.path.join(path, name))


def copy(source: str, path: str) -> None:
    """Copies the models of a policy that MLGO trained. A bare SavedModel gets its TFLite model."""
    for directory in (source, loading.resolve(source)):
        for name in set(os.listdir(directory)) & {*_EXPORTED, interface.VOCABULARY}:
            original, target = os.path.join(directory, name), os.path.join(path, name)
            if os.path.isdir(original):
                shutil.copytree(original, target, dirs_exist_ok=True)
            else:
                shutil.copyfile(original, target)
