"""Counts the instructions that this thread's commands run, where Linux lets any user do so."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys

INSTRUCTIONS = 0, 1  # As perf_event_open(2) has it: a type of event, and its number.
_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241}
_WITH_TIMES, _CLOSE_ON_EXEC = 3, 8
# disabled, inherit, exclude_kernel, exclude_hv and enable_on_exec: so only children count.
_FLAGS = 1 | 1 << 1 | 1 << 5 | 1 << 6 | 1 << 12
_ATTRIBUTES = struct.Struct("IIQQQQQ16x")
_LEAST_SHARE_COUNTED = 0.999


class Counter:
    """Starts at once. `stop` must follow."""

    def __init__(self, event: tuple[int, int]) -> None:
        self._descriptor = -1
        if sys.platform == "linux" and (call := _SYSTEM_CALLS.get(platform.machine())):
            fields = _ATTRIBUTES.pack(
                event[0], _ATTRIBUTES.size, event[1], 0, 0, _WITH_TIMES, _FLAGS
            )
            this_thread, any_core, no_group, flags = map(ctypes.c_long, (0, -1, -1, _CLOSE_ON_EXEC))
            self._descriptor = ctypes.CDLL(None).syscall(
                call, ctypes.create_string_buffer(fields), this_thread, any_core, no_group, flags
            )

    def stop(self) -> int | None:
        """None if there is no counter, or if it missed a part, as on cores of two kinds."""
        if self._descriptor < 0:
            return None
        with os.fdopen(self._descriptor, "rb", buffering=0) as file:
            count, wanted, counted = struct.unpack("QQQ", file.read(24))
        return int(count) if count and counted >= _LEAST_SHARE_COUNTED * wanted else None
