"""What a training run keeps under ROOT_DIR.

policy/                the best so far
earlier/round-N/       the arrays of each policy that was once the best
checkpoint.npz         all that a killed run needs to go on
rounds/round-N/        snapshots of online rounds
training.json          the learning curve, for `report`
operative_config.gin, tensorboard/
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from compiler_opt import errors
from compiler_opt.base import files, records, results
from compiler_opt.data.snapshot import manifest
from compiler_opt.data.snapshot.storage import is_url
from compiler_opt.data.tf_import import tf
from compiler_opt.policies import export_directory, interface, network, storage
from compiler_opt.training import host, mirror
from compiler_opt.training.position import Position

FORMAT_VERSION = 1
_ALWAYS_STORED = {*"purpose round step compiles seconds best_round best_score sizes curve".split()}
_CONFIG, _CHECKPOINT = "operative_config.gin", "checkpoint.npz"


class RunDirectory:
    """Every process reads it. Only the chief writes.

    `root` is what the user gave, and `path` is local: for a URL, a working copy.
    """

    def __init__(self, root: str, is_chief: bool) -> None:
        self.root, self.path, self._is_chief = root, os.path.abspath(root), is_chief
        self._resources = contextlib.ExitStack()
        self._mirror = None
        if is_url(root):
            working_copy = tempfile.TemporaryDirectory(prefix="compiler-opt-")
            self.root, self.path = root.rstrip("/"), self._resources.enter_context(working_copy)
            commits = (interface.DESCRIPTION, manifest.NAME, _CHECKPOINT)
            self._mirror = mirror.Mirror(self.root, self.path, commits)
        self.policy_path = os.path.join(self.path, "policy")
        self.start_path = os.path.join(self.path, "start")
        self._checkpoint = os.path.join(self.path, _CHECKPOINT)
        self._events: Any = None

    @host.on_host()
    def open(self, config: str) -> None:
        """The chief takes the directory for this run, and stores the run's settings."""
        if self._mirror:
            if (entries := self._mirror.entries()) and _CONFIG not in entries:
                raise errors.TrainingError(
                    f"{self.root} holds other files (such as {min(entries)}) and is not a training "
                    "run. Choose a new or empty directory."
                )
            self._mirror.pull()
        files.claim_directory(self.path, "training run", _CONFIG.__eq__)
        if (lock := files.try_lock(self.path)) is None:
            raise errors.TrainingError(f"another run is training in {self.path}.")
        self._resources.callback(os.close, lock)
        files.write_atomically(os.path.join(self.path, _CONFIG), config.encode())
        self.upload()  # First, since it marks the directory as ours.
        self._events = tf.summary.create_file_writer(os.path.join(self.path, "tensorboard"))
        self._resources.callback(self._events.close)

    @host.on_host()
    def close(self) -> None:
        self._resources.close()

    def upload(self) -> None:
        """Copies the chief's changes to the URL, if the root is one."""
        if self._mirror and self._is_chief:
            self._mirror.push()

    def download(self) -> None:
        """Gives another process what the chief has uploaded."""
        if self._mirror and not self._is_chief:
            self._mirror.pull()

    def round_path(self, number: int) -> str:
        return os.path.join(self.path, "rounds", f"round-{number:05d}")

    def earlier_path(self, number: int) -> str:
        return os.path.join(self.path, "earlier", f"round-{number:05d}")

    def keep_rounds(self, count: int) -> list[str]:
        """Returns the newest finished rounds' snapshots, and removes the older ones."""
        pattern = os.path.join(glob.escape(self.path), "rounds", "round-*")
        paths = sorted(filter(manifest.exists, glob.glob(pattern)))
        for path in paths[:-count] if self._is_chief else ():
            shutil.rmtree(path)
        return paths[-count:]

    def save(self, position: Position, arrays: Sequence[np.ndarray]) -> None:
        if self._is_chief:
            record = json.dumps({"format_version": FORMAT_VERSION, **records.plain(position)})
            with files.replacing(self._checkpoint, durable=True) as file:
                np.savez(file, *arrays, position=np.frombuffer(record.encode(), np.uint8))

    def load(self) -> tuple[Position, list[np.ndarray]] | None:
        if not os.path.exists(self._checkpoint):
            return None
        try:
            with np.load(self._checkpoint, allow_pickle=False) as stored:
                record = json.loads(stored["position"].tobytes())
                files.check_version(record, FORMAT_VERSION, self._checkpoint, errors.TrainingError)
                arrays = [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
                if missing := _ALWAYS_STORED - record.keys():
                    raise ValueError(f"it has no {min(missing)}")
                return msgspec.convert(record, Position), arrays
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            path = os.path.join(self.root, _CHECKPOINT)
            raise errors.TrainingError(
                f"{path} is damaged: {error}. {self.advice_to_move_on}"
            ) from None

    @property
    def advice_to_move_on(self) -> str:
        policy = os.path.join(self.root, "policy")
        start = (
            f"a local copy of {policy} as --policy_path"
            if self._mirror
            else f"--policy_path={policy}"
        )
        return f"Train into a new --root_dir, with {start} to keep what was learned."

    @host.on_host()
    def log(self, step: int, scalars: Mapping[str, float], log: results.TrainingLog) -> None:
        """Ends a round. At a URL, this is when its checkpoint and policy arrive."""
        if self._events is not None:
            with self._events.as_default(step):
                for name, value in scalars.items():
                    tf.summary.scalar(name, value)
            self._events.flush()
            files.write_json(os.path.join(self.path, results.TRAINING_LOG), log)
            self.upload()

    def publish(self, policy: network.Network, export: Callable[[str], None] | None = None) -> None:
        """Makes a policy the one in `policy/`, with the files that `export` adds to it."""

        def write(path: str) -> None:
            storage.save(policy, path)
            if export is not None:
                export(path)

        if self._is_chief:
            export_directory.replace(self.policy_path, write)
