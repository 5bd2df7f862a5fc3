"""Makes a corpus from a build: by running it once, or from the files that it left.

$ compiler-opt extract --build_command "make -B" --binary app --output_dir corpus
Extracted 39 modules to corpus.
39 compile to the size of the build's own object.
"""

from __future__ import annotations

from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress, settings
from compiler_opt.builds import extract
from compiler_opt.data import corpus
from compiler_opt.tools import cli, config

COMMAND = cli.Command("extract", __doc__)
COMMAND.text(
    "input",
    "compile_commands.json or its directory; objects or archives with embedded bitcode; .bc files.",
)
COMMAND.text(
    "build_command",
    "In place of --input, a shell command that builds everything. An -flto build needs this.",
)
COMMAND.text("output_dir", "Where to write the corpus.", required=True)
COMMAND.text("module_filter", "Keep modules whose names contain this regular expression.")
COMMAND.text("binary", "A linked program of the build, for tune and train to use.", repeat=True)
COMMAND.switch("locations", "Keep each call's line and column, for Collect.call_sites.")
COMMAND.workers(cluster=False)
COMMAND.gin()


def main(flags: Any) -> None:
    if bool(flags.input) == bool(flags.build_command):
        raise errors.Error(
            f"{'only ' if flags.input else ''}one of --input and --build_command is required.\n"
            "See: compiler-opt extract --help"
        )
    options = extract.Options(
        flags.output_dir,
        settings.configured(corpus.FlagEdits),
        module_filter=flags.module_filter,
        clang_path=config.macro("clang_path"),
        binaries=flags.binary,
        num_workers=flags.num_workers,
        locations=flags.locations,
    )
    if flags.input:
        summary = extract.extract(flags.input, options)
    else:
        summary = extract.extract_build(flags.build_command, options)
    for what, reason in summary.skipped:
        progress.say(f"skipped {what}: {reason}")
    for warning in summary.warnings:
        progress.say(f"warning: {warning}")
    skipped = f" Skipped {len(summary.skipped)}." if summary.skipped else ""
    print(f"Extracted {len(summary.names)} modules to {flags.output_dir}.{skipped}")
    if summary.checked:
        print(f"{summary.checked} compile to the size of the build's own object.")
    for link in summary.links:
        kind = "ThinLTO" if link.lto == "thin" else "full LTO"
        print(f"Recorded the {kind} link of {link.binary}, with {len(link.modules)} modules.")


if __name__ == "__main__":
    COMMAND.run(main)
