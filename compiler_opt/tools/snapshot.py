"""Inspects or converts a snapshot: compiler-opt snapshot ACTION PATH

  info     Show what is inside and what made it.
  verify   Check every byte.
  export   Write the TFRecord file that MLGO's trainers read, or for a name that ends in
           .parquet, a table with a row for each decision.
  merge    Make one snapshot of several: merge A B... --output_path C
  import   Make a snapshot of a TFRecord file, or of the legacy SnapshotDataset op's directory.

$ compiler-opt snapshot export snapshot --output_path traces.tfrecord
Exported 31 records to traces.tfrecord.
"""

from __future__ import annotations

from typing import Any

from compiler_opt import errors
from compiler_opt.base import settings
from compiler_opt.data import snapshot
from compiler_opt.data.snapshot import joining, manifest, options, records, runs
from compiler_opt.tools import cli

COMMAND = cli.Command("snapshot", __doc__, positionals=2, takes_more=True)
COMMAND.text("output_path", "Where export, import and merge write.")
COMMAND.gin()

_ACTIONS = ("info", "verify", "export", "import", "merge")


def main(flags: Any) -> None:
    action, path, *others = COMMAND.arguments
    if bool(others) != (action == "merge") and action in _ACTIONS:
        raise errors.Error(f"snapshot {action} takes {'one path' if others else 'two or more'}.")
    chosen = settings.configured(options.Snapshot)
    if action == "info":
        _print_info(runs.lease(chosen.reader_path(path)))
    elif action == "verify":
        committed = runs.lease(chosen.reader_path(path))
        committed.verify()
        print(f"{path} is whole: {committed.elements} elements in {len(committed.shards)} shards.")
    elif action not in _ACTIONS:
        raise errors.Error(f"there is no action {action!r}. Use one of: {', '.join(_ACTIONS)}.")
    elif not flags.output_path:
        raise errors.Error(f"snapshot {action} needs --output_path.")
    elif action == "merge":
        count = joining.merge([path, *others], flags.output_path, chosen)
        print(f"Merged {count} records into {flags.output_path}.")
    elif action == "export" and flags.output_path.lower().endswith(".parquet"):
        from compiler_opt.data.snapshot import tables

        count = tables.write_parquet(snapshot.opened(path), flags.output_path)
        print(f"Exported {count} decisions to {flags.output_path}.")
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
