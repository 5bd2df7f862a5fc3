"""Makes one snapshot of several, for `snapshot merge` and `collect --append`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from compiler_opt import errors
from compiler_opt.base import identity, progress
from compiler_opt.data.snapshot import manifest, options, records, runs, writer

# Traces that differ in one of these cannot be read or rewarded alike.
_ALIKE = "made_by problem reward actions runner cost vocabulary_sha256 features".split()
_PARTS = "parts"  # The identities of the snapshots that one was made of.


def require_alike(first: manifest.Manifest, metadata: Mapping[str, Any], other: str) -> None:
    """`metadata` is that of the traces that `other` names."""
    for key in _ALIKE:
        ours, theirs = first.metadata.get(key), metadata.get(key)
        if ours != theirs:
            how = "" if key == "features" else f" ({ours or 'none'}, and {theirs or 'none'})"
            raise errors.SnapshotError(
                f"{first.path} and {other} differ in their {key.replace('_', ' ')}{how}, so they "
                "cannot be one snapshot. Keep them apart; `train` takes several."
            )


def parts(committed: manifest.Manifest) -> list[str]:
    """The identities of the writes that a snapshot holds."""
    return list(committed.metadata.get(_PARTS, [committed.identity]))


def metadata_after(
    first: manifest.Manifest, later: Mapping[str, Any], later_parts: Sequence[str]
) -> dict[str, Any]:
    """That of a snapshot with more traces after its own."""
    return _joined({**first.metadata, _PARTS: parts(first)}, {**later, _PARTS: [*later_parts]})


def _joined(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    joined = {**earlier, **later}
    for key in earlier.keys() & later.keys():
        old, new = earlier[key], later[key]
        if key == manifest.MODULE_DIGESTS:
            joined[key] = old | new
        elif key in ("failures", _PARTS):
            joined[key] = old + new
        elif old != new:
            values = (value if isinstance(value, list) else [value] for value in (old, new))
            joined[key] = list(dict.fromkeys(itertools.chain(*values)))
    return joined


def copy(committed: manifest.Manifest, run: writer.Writer, skipped: int = 0) -> None:
    """Adds a snapshot's blocks with their notes, but for the first so many."""
    blocks = itertools.islice(committed.blocks(), skipped, None)
    for block in blocks:
        frames = b""
        if block.size:
            (data,) = manifest.read_blocks(committed.check_size(block.shard), [block])
            frames = records.decompress(data, committed.compression)
        run.add_block(frames, block.elements, block.note)


def merge(paths: Sequence[str], output_path: str, chosen: options.Snapshot) -> int:
    """The output may be one of the inputs. Returns the number of elements."""
    sources = [runs.lease(chosen.reader_path(path)) for path in paths]
    places = [os.path.realpath(source.path) for source in sources]
    if len(set(places)) < len(places):
        raise errors.SnapshotError("a snapshot is named twice. Name each once.")
    first, target = sources[0], chosen.writer_path(output_path)
    metadata = {**first.metadata, _PARTS: parts(first)}
    for source in sources[1:]:
        if source.element_spec != first.element_spec:
            raise errors.SnapshotError(
                f"{first.path} and {source.path} hold other kinds of element."
            )
        require_alike(first, source.metadata, source.path)
        if not set(parts(source)).isdisjoint(metadata[_PARTS]):
            progress.say(
                f"warning: {source.path} has traces that a snapshot before it has too, so they "
                "will count twice."
            )
        metadata = _joined(metadata, {**source.metadata, _PARTS: parts(source)})
    with writer.Writer(
        target,
        chosen.snapshot_name or identity.fingerprint(metadata[_PARTS]),
        chosen,
        keeps_other_data=True,
        extends=dict(zip(places, sources, strict=True)).get(os.path.realpath(target)),
        element_spec=bytes.fromhex(first.element_spec),
        dtypes=first.dtypes,
    ) as run:
        for source in sources:
            copy(source, run)
        if not run.commit(metadata):
            raise errors.SnapshotError(f"another process wrote {output_path} meanwhile.")
    return sum(source.elements for source in sources)
