"""Learns a policy into ROOT_DIR/policy, from snapshots or by compiling corpora.

$ compiler-opt train --snapshot_path snapshot --root_dir run
$ compiler-opt train --data_path corpus --root_dir run --time_budget 10m

configs/credit.gin learns what each decision is worth. It is the default for a snapshot that
explored, and for a cost of your own. configs/bc.gin clones any other snapshot.
configs/imitation.gin, the default for corpora, learns from measured flips. configs/ppo.gin is
MLGO's method, and there are es.gin and dqn.gin. Add configs/regalloc_priority.gin or
regalloc_eviction.gin to learn those decisions, by default with es.gin. Run it again to resume.
"""

from __future__ import annotations

import os
from typing import Any

from compiler_opt import errors
from compiler_opt.base import user_code
from compiler_opt.base.settings import configured, groups
from compiler_opt.data.snapshot import options
from compiler_opt.policies import loading
from compiler_opt.rl import own_runner
from compiler_opt.rl.settings import Collect
from compiler_opt.tools import cli, config, setup
from compiler_opt.training import catalogue, settings

COMMAND = cli.Command("train", __doc__)
COMMAND.text(
    "root_dir", "Where the policy, checkpoints and logs go.", required=True, takes_url=True
)
COMMAND.text("snapshot_path", "Learn offline from this snapshot.", repeat=True, takes_url=True)
COMMAND.text("data_path", "Learn online on this corpus.", repeat=True)
COMMAND.text("validation_path", "Choose the best round by this corpus's binaries.", repeat=True)
COMMAND.text("policy_path", "A policy to start from.")
COMMAND.duration("time_budget", "Stop learning after this long, and export.")
COMMAND.count("num_replicas", None, "Devices to train on; logical CPUs if there is no GPU.")
COMMAND.text("tpu", 'The TPU to train on, or "local" on a TPU VM.')
COMMAND.workers()
COMMAND.gin()


def register_own_code() -> None:
    """Makes the user's problem known by its name, and the files of their code by their faults."""
    setup.own_code()
    user_code.of(settings.Train, "agent", "network")
    if problem := configured(Collect).problem:
        own_runner.problem_from(problem)


def run_settings() -> settings.RunSettings:
    """Training's settings, as gin has them."""
    catalogue.load_all()
    return settings.RunSettings(
        configured(settings.Train),
        configured(settings.Cloning),
        configured(settings.Ppo),
        configured(settings.Imitation),
        configured(options.Snapshot),
        config.as_text(),
        [configured(group) for group in groups()],
    )


def main(flags: Any) -> None:
    if bool(flags.snapshot_path) == bool(flags.data_path):
        raise errors.Error("give either --snapshot_path, to learn offline, or --data_path.")
    if flags.validation_path and not flags.data_path:
        raise errors.Error("--validation_path judges a run on corpora. Give --data_path too.")
    register_own_code()
    workspaces, validation = (
        [setup.open_for_policy(path, None, flags.policy_path) for path in paths]
        for paths in (flags.data_path, flags.validation_path)
    )
    if flags.policy_path:
        loading.resolve(flags.policy_path)  # Fails before the slow import.
    with setup.executor(flags) as executor:
        from compiler_opt.training import strategy, trainer

        summary = trainer.train(
            strategy.create(flags.num_replicas, flags.tpu),
            flags.root_dir,
            run_settings(),
            snapshot_path=flags.snapshot_path,
            workspaces=workspaces,
            executor=executor,
            policy_path=flags.policy_path,
            seconds=flags.time_budget,
            seed=flags.seed,
            validation=validation,
        )
    print(f"Trained for {summary['rounds']} rounds; {summary['headline']}.")
    print(f"The policy is in {os.path.join(flags.root_dir, 'policy')}.")


if __name__ == "__main__":
    COMMAND.run(main)
