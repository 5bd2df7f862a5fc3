"""Writes a policy as the SavedModel and the TFLite model that LLVM's own builds take.

$ compiler-opt export --policy_path builtin --output_path model
The export is in model.

LLVM gives an embedded model neither the heuristic's decision, the language nor history. A policy
that needs them is distilled into one that does not. `builtin` and a finished run's come with that.
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.policies import export_directory, interface, loading, network, storage
from compiler_opt.tools import cli, train

COMMAND = cli.Command("export", __doc__)
COMMAND.text("policy_path", 'A policy, or "builtin".', required=True)
COMMAND.text("output_path", "The directory to write.", required=True)
COMMAND.text("snapshot_path", "Distil the policy on these traces.", repeat=True, takes_url=True)
COMMAND.count("seed", 0, "Seeds the distillation. Default: 0.", lowest=0)
COMMAND.gin()


def main(flags: Any) -> None:
    train.register_own_code()
    source = loading.find(flags.policy_path)
    if os.path.isfile(source):
        raise errors.PolicyError(
            "LLVM cannot embed a policy in Python. Clone it into a network first, with: train "
            f"--gin_files=configs/bc.gin --data_path CORPUS --policy_path {flags.policy_path}"
        )
    policy = loading.load(source)
    export_directory.check_output(flags.output_path, source)
    if not isinstance(policy, network.Network):
        export_directory.replace(
            flags.output_path, lambda path: export_directory.copy(source, path)
        )
        if not os.path.exists(os.path.join(flags.output_path, interface.SAVED_MODEL)):
            print("This policy has no SavedModel, so it serves only LLVM's TFLite builds.")
    else:
        embedded = _embeddable(policy, source, flags)
        from compiler_opt.training import export

        export_directory.replace(
            flags.output_path, lambda path: export.write_for(policy, embedded, path)
        )
        if embedded is not policy:
            print(
                "It holds a distilled policy. Measure that with `evaluate` before you build it in."
            )
    print(f"The export is in {flags.output_path}.")


def _embeddable(policy: network.Network, source: str, flags: Any) -> network.Network:
    if policy.is_embeddable:
        return policy
    if flags.snapshot_path:
        from compiler_opt.training import distillation

        return distillation.from_snapshots(
            policy, flags.snapshot_path, train.run_settings(), flags.seed
        )
    if not os.path.isdir(distilled := os.path.join(source, interface.EMBEDDED)):
        raise errors.PolicyError(
            f"{flags.policy_path} needs inputs that LLVM's embedded model does not get, and has no "
            "distilled copy. To make one, give --snapshot_path, with a snapshot from: "
            f"collect --policy_path={flags.policy_path}"
        )
    return storage.load(distilled)


if __name__ == "__main__":
    COMMAND.run(main)
