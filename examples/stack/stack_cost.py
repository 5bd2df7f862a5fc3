"""Inlines so that stack frames are small, and not so that code is."""

import re
import subprocess

import gin

RETURN_ADDRESS_BYTES = 8


@gin.configurable
def stack_kilobytes(object_path, readobj="llvm-readobj"):
    """All of an object's frames, added up. It must be compiled with -fstack-size-section."""
    listing = subprocess.check_output([readobj, "--stack-sizes", object_path], text=True)
    frames = [int(size, 16) for size in re.findall(r"^ +Size: (0x\w+)", listing, re.M)]
    return sum(size + RETURN_ADDRESS_BYTES for size in frames) / 1024
