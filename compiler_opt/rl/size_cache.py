"""Default sizes, kept between runs. The cache only saves time, so its faults are ignored."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from typing import Any

from compiler_opt.base import files
from compiler_opt.rl import costs


class SizeCache:
    """With `memory`, the sizes are kept there, and never on disk."""

    def __init__(self, memory: dict[str, Any] | None = None) -> None:
        self._memory = memory
        self._database: sqlite3.Connection | None = None
        path = files.cache_dir("sizes-2.sqlite")  # The first held sizes that no tool confirmed.
        if memory is None:
            with contextlib.suppress(OSError, sqlite3.Error):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._database = sqlite3.connect(path, timeout=1, isolation_level=None)
                self._database.execute("PRAGMA journal_mode = WAL")
                self._database.execute("PRAGMA synchronous = NORMAL")
                self._database.execute("CREATE TABLE IF NOT EXISTS sizes (key PRIMARY KEY, size)")

    def get(self, key: str) -> float | None:
        if self._memory is not None:
            return self._memory.get(key)
        rows = self._execute("SELECT size FROM sizes WHERE key = ?", key)
        return rows[0][0] if rows else None

    def put(self, key: str, size: float | str) -> None:
        if self._memory is not None:
            self._memory[key] = size
        self._execute("INSERT OR REPLACE INTO sizes VALUES (?, ?)", key, size)

    def get_costs(self, key: str, kind: str) -> costs.Costs | None:
        """A plain compile's, as one problem and reward count them."""
        text = self.get(f"{key} {kind}")
        return costs.Costs(*json.loads(str(text))) if text else None

    def put_costs(self, key: str, kind: str, plain: costs.Costs) -> None:
        self.put(key, plain.size)
        self.put(f"{key} {kind}", json.dumps(plain))

    def close(self) -> None:
        if self._database is not None:
            self._database.close()

    def _execute(self, statement: str, *values: object) -> list[tuple[int]]:
        with contextlib.suppress(sqlite3.Error):
            if self._database is not None:
                return self._database.execute(statement, values).fetchall()
        return []
