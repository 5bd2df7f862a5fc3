"""What the traces in some snapshots hold, as far as their manifests and first traces show."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from compiler_opt import errors
from compiler_opt.base import identity, progress
from compiler_opt.data import sequence_example
from compiler_opt.data import trace as traces
from compiler_opt.data.snapshot import datasets, manifest, options
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.problems import catalogue, choice
from compiler_opt.problems import problem as problems
from compiler_opt.training import host


def records(path: str, chosen: options.Snapshot, share: tuple[int, int]) -> tf.data.Dataset:
    """A share of a snapshot's serialized traces."""
    return datasets.read(path, tf.TensorSpec([], tf.string), share, chosen)


@dataclasses.dataclass(frozen=True)
class Contents:
    """Of one snapshot, or of several together."""

    paths: tuple[str, ...]
    features: list[protocol.TensorSpec]  # In the compiler's order.
    has_flips: bool
    has_explored: bool
    identity: str
    problem: problems.Problem
    vocabulary: str | None  # Its hash.
    modules: Sequence[tuple[str, str]]  # Names and digests, where they were recorded.
    # By path, the "runner" and "cost" that gave the rewards, where that is known.
    measures: Mapping[str, Mapping[str, str]]

    @classmethod
    @host.on_host()
    def of(cls, path: str, chosen: options.Snapshot) -> Contents:
        stream = records(path, chosen, (0, 1)).as_numpy_iterator()
        first = next(itertools.filterfalse(sequence_example.is_empty, stream), None)
        specs = {spec.name: spec for spec in sequence_example.feature_lists(first or b"")}
        about = (committed := datasets.lease(path, chosen)).metadata
        problem = catalogue.deciding(specs)
        if name := about.get("problem"):  # Two problems may share a channel.
            actions = about.get("actions")
            problem = choice.Choice(name, actions) if actions else catalogue.named(name)
        if problem is None or problem.decision not in specs:
            expected = [problem] if problem else catalogue.problems()
            decisions = " or ".join(each.decision for each in expected)
            state = "is empty" if first is None else f"has no {decisions} in its records"
            raise errors.TrainingError(f"{path} {state}. Give a snapshot from `collect`.")
        stored = list(map(protocol.TensorSpec.from_json, about.get("features") or ()))
        others = traces.not_features(problem)
        measure: dict[str, str] = {key: about[key] for key in ("runner", "cost") if key in about}
        is_known = bool(measure or (stored and about.get("made_by") != "import"))
        return cls(
            (path,),
            [spec for spec in stored or specs.values() if spec.name not in others],
            traces.HISTORY in specs,
            "exploration" in about or traces.EXPLORED in specs,
            committed.identity,
            problem,
            about.get("vocabulary_sha256"),
            list(about.get(manifest.MODULE_DIGESTS, {}).items()),
            {path: measure} if is_known else {},
        )

    @classmethod
    def of_all(cls, paths: Sequence[str], chosen: options.Snapshot) -> Contents:
        """With the features that all have. The order in which they are given changes nothing."""
        parts = sorted(
            (cls.of(path, chosen) for path in dict.fromkeys(paths)),
            key=lambda part: (part.identity, part.paths),
        )
        first = parts[0]
        for part in parts:
            if part._decides() != first._decides():
                raise errors.TrainingError(
                    f"{first.paths[0]} holds {first.problem.name} decisions, and {part.paths[0]} "
                    "those of another problem or vocabulary. Leave one --snapshot_path out."
                )
        given = [{(spec.name, spec.format) for spec in part.features} for part in parts]
        shared = set.intersection(*given)
        if lost := sorted({name for name, _ in set.union(*given) - shared}):
            if not shared:
                raise errors.TrainingError("the snapshots share no feature. Give one at a time.")
            progress.say(
                f"warning: not every snapshot has {', '.join(lost)}, so the policy will not."
            )
        identities = [part.identity for part in parts]
        return dataclasses.replace(
            first,
            paths=tuple(part.paths[0] for part in parts),
            features=[spec for spec in first.features if (spec.name, spec.format) in shared],
            has_flips=all(part.has_flips for part in parts),
            has_explored=any(part.has_explored for part in parts),
            identity=identity.fingerprint(identities) if parts[1:] else first.identity,
            modules=[module for part in parts for module in part.modules],
            measures={path: m for part in parts for path, m in part.measures.items()},
        )

    def _decides(self) -> tuple[object, ...]:
        return self.problem.name, self.problem.choices, self.vocabulary
