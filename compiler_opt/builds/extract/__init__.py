"""Makes a corpus from a build, without writing to the build.

A loader for each kind of input (`from_*`) lists candidates in an inventory, and `writer` turns
those into modules.
"""

from compiler_opt.builds.extract.writer import ExtractSummary, extract, extract_build

__all__ = ["ExtractSummary", "extract", "extract_build"]
