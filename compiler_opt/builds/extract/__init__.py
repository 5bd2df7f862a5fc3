"""Makes a corpus from a build, without writing to the build.

A loader for each kind of input (`from_*`) lists candidates in an inventory, and `writer` turns
those into modules. Start at `writer.py`. `lto_links.py` adds the links that do LTO.
"""

from compiler_opt.builds.extract.inventory import Options
from compiler_opt.builds.extract.writer import extract, extract_build, extract_run

__all__ = ["Options", "extract", "extract_build", "extract_run"]
