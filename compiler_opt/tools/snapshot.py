"""Inspects or converts a snapshot: compiler-opt snapshot ACTION PATH

  info     Show what is inside and what made it.
  verify   Check every byte.
  export   Write the TFRecord file that MLGO's trainers read.
  import   Make a snapshot of a TFRecord file, or of the legacy SnapshotDataset op's directory.

$ compiler-opt snapshot export snapshot --output_path traces.tfrecord
Exported 31 records to traces.tfrecord.
"""

from __future__ import annotations

from typing import Any

from compiler_opt import errors, settings
from compiler_opt.data.snapshot import manifest, options, records, runs
from compiler_opt.tools import cli

COMMAND = cli.Command("snapshot", __doc__, positionals=2)
COMMAND.text("output_path", "Where export and import write.")
COMMAND.gin()


def main(flags: Any) -> None:
    action, path = COMMAND.arguments
    chosen = settings.configured(options.Snapshot)
    if action == "info":
        _print_info(runs.lease(chosen.reader_path(path)))
    elif action == "verify":
        committed = runs.lease(chosen.reader_path(path))
        committed.verify()
        print(f"{path} is whole: {committed.elements} elements in {len(committed.shards)} shards.")
    elif action not in ("export", "import"):
        raise errors.Error(f"there is no action {action!r}. Use info, verify, export or import.")
    elif not flags.output_path:
        raise errors.Error(f"snapshot {action} needs --output_path.")
    else:
        from compiler_opt.data.snapshot import exchange

        count = (exchange.export if action == "export" else exchange.import_)(
            path, flags.output_path, chosen
        )
        print(f"{action.capitalize()}ed {count} records to {flags.output_path}.")


def _print_info(committed: manifest.Manifest) -> None:
    element: object = "string"
    if committed.element_spec != records.STRING_SPEC.hex():
        from compiler_opt.data.snapshot import datasets

        element = datasets.stored_spec(committed)
    metadata, seconds = dict(committed.metadata), max(committed.write_seconds, 1e-6)
    features, failures = metadata.pop("features", None) or [], metadata.pop("failures", [])
    metadata.pop(manifest.MODULE_DIGESTS, None)
    rows = {
        "elements": f"{committed.elements}, each a {element}",
        "shards": f"{len(committed.shards)}, {committed.size:,} bytes, "
        f"compression {committed.compression or 'none'}",
        "written": f"{committed.created} in {seconds:.1f} s "
        f"({committed.elements / seconds:.0f} elements/s, "
        f"{committed.size / seconds / 1e6:.2f} MB/s)",
        "identity": committed.identity,
        **{name.replace("_", " "): value for name, value in metadata.items() if value != ""},
        "features": ", ".join(spec["name"] for spec in features) or "not recorded",
    }
    for name, value in rows.items():
        print(f"{name}: {value}")
    for failure in failures:
        print(f"failed {failure['name']}: {failure['message']}")


if __name__ == "__main__":
    COMMAND.run(main)
