import dataclasses
import json
import subprocess

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.base import records
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus, trace
from compiler_opt.data.snapshot import options, writer
from compiler_opt.llvm import toolchain
from compiler_opt.policies import storage
from compiler_opt.problems import inlining
from compiler_opt.rl import workspace as workspaces
from compiler_opt.testing import fakes
from compiler_opt.training import (
    catalogue,
    compile_rounds,
    dataset,
    flip_rounds,
    run_directory,
    settings,
    strategy,
    trainer,
)
from compiler_opt.training.algorithms import interface
from compiler_opt.training.context import Context
from compiler_opt.training.corpora import Corpora
from compiler_opt.training.position import Position, Purpose
from tests import helpers


def evaluate(root, data, name="policy"):
    helpers.tool("evaluate", data_path=data, policy_path=root / name, output_path=root / "e.json")
    return helpers.read_json(root / "e.json")


@pytest.mark.slow
def test_ppo_reaches_the_fake_compilers_optimum(tmp_path, fake_corpus):
    quick = [
        "Train.rounds=20",
        "Compile.inline=True",
        "Cloning.steps_per_round=20",
        "Ppo.straggler_patience=None",
    ]
    helpers.invoke(
        "train", root_dir=tmp_path, data_path=fake_corpus, gin_files="configs/ppo.gin", gin=quick
    )
    result = evaluate(tmp_path, fake_corpus)
    best = sum(fakes.size(fakes.calls(index, 1 + index % 11), fakes.optimum) for index in range(43))
    assert result["policy_size"] == best < result["default_size"]
    assert len(list(tmp_path.glob("rounds/*"))) == 3
    assert "Train.rounds = 20" in (tmp_path / "operative_config.gin").read_text()
    assert b"clip_fraction" in next(tmp_path.glob("tensorboard/events*")).read_bytes()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_and_averages(tmp_path, fake_corpus, capsys):
    warm = helpers.threshold_policy(tmp_path / "warm", 10)
    quick = [
        "Train.rounds=6",
        "Train.jit_compile=False",
        "Ppo.straggler_patience=None",
        "Ppo.modules_per_round=16",
        "Ppo.steps_per_round=9",
    ]
    flags = {"data_path": fake_corpus, "policy_path": warm, "gin_files": "configs/ppo.gin"}
    helpers.invoke("train", root_dir=tmp_path / "whole", gin=quick, **flags)
    flags |= {"root_dir": tmp_path / "broken", "gin": quick}
    with subprocess.Popen(helpers.command("train", **flags)) as run:
        helpers.wait_for((tmp_path / "broken/rounds/round-00003").exists, 200)
        run.kill()
    storage.load(str(tmp_path / "broken/policy"))
    helpers.invoke("train", **flags)
    assert "Resuming after round" in capsys.readouterr().err
    (first, ours), (second, theirs) = (
        run_directory.RunDirectory(str(tmp_path / name), False).load()
        for name in ("whole", "broken")
    )
    assert (first.step, first.sizes) == (second.step, second.sizes)
    assert all(map(np.array_equal, ours, theirs))


@pytest.mark.slow
def test_imitation_learns_from_real_flips_and_exports_a_distilled_policy(tmp_path, project):
    quick = [
        "Train.rounds=2",
        "Imitation.steps_per_round=200",
        "Cloning.steps_per_round=30",
        "Train.held_out_share=0",
    ]
    flags = {"data_path": project.corpus, "gin_files": "configs/imitation.gin", "num_replicas": 2}
    helpers.tool("train", root_dir=tmp_path, gin=[*quick, "Imitation.uses_history=True"], **flags)
    result = evaluate(tmp_path, project.corpus)
    assert result["policy_size"] < result["default_size"]
    assert b"inlining_default" not in (tmp_path / "policy/model.tflite").read_bytes()
    assert storage.load(str(tmp_path / "policy/embedded")).is_embeddable
    distilled = evaluate(tmp_path, project.corpus, "policy/embedded")
    assert distilled["policy_size"] == result["policy_size"]
    helpers.tool("report", input=tmp_path, output_path=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Features that the policy leans on" in page
    assert f"{result['default_size'] - result['policy_size']} bytes saved" in page


def corpora_of(data, compiler, executor, seed=0):
    return Corpora(
        [workspaces.LearningWorkspace(data, compiler)], executor, seed, 0, options.Snapshot()
    )


def small_flip_rounds(data, compiler, seed=0):
    how = settings.Imitation(first_round_modules=1, compiles_per_module=2)
    return flip_rounds.FlipRounds(
        corpora_of(data, compiler, executors.InlineExecutor(), seed), how, 8
    )


def test_small_rounds_of_flips_double_and_put_off_the_survey(tmp_path, project):
    data = corpus.load(str(project.corpus))
    data = dataclasses.replace(data, origin={"binaries": [str(project.binary)]})
    measurer = small_flip_rounds(data, project.compiler)
    first, third = (Position(round=number) for number in (0, 2))
    for position in (first, third):
        measurer.measure(str(tmp_path / str(position.round)), "", position, 100)
    assert first.compiles == 2
    assert third.compiles == 4 + 2 + 2 + 1, "the survey, two modules with flips, and main"


def test_a_first_round_grows_until_it_has_flips(tmp_path, project):
    data = corpus.load(str(project.corpus), "main|b_util")
    spent = set()
    for seed in range(4):
        position = Position()
        small_flip_rounds(data, project.compiler, seed).measure(
            str(tmp_path / str(seed)), "", position, 100
        )
        spent.add(position.compiles)
    assert spent == {2, 1 + 3}, "main has no decisions, so after it both modules are taken"


def compile_under(policy, position, data, compiler, executor, root):
    """One round. Returns the failures."""
    placement, directory = strategy.create(), run_directory.RunDirectory(str(root / "run"), True)
    how = settings.RunSettings(settings.Train(held_out_share=0))
    given = {"workspaces": [workspaces.LearningWorkspace(data, compiler)], "executor": executor}
    context = Context(placement, how, inlining.INLINING, (), directory=directory, **given)
    compile_rounds.CompileRounds(context).sample(storage.load(policy), position)
    return context.corpora.failures


def test_a_straggler_does_not_hold_up_a_round(tmp_path, fake_clang):
    modules = {**{f"m{index}": "ok" for index in range(9)}, "stuck": "hang"}
    data = corpus.load(str(fakes.write_corpus(tmp_path / "c", fake_clang, modules)))
    with executors.LocalExecutor(2) as executor:
        policy, compiler = (
            helpers.threshold_policy(tmp_path / "p", 9),
            toolchain.inspect(fake_clang),
        )
        assert not compile_under(policy, Position(), data, compiler, executor, tmp_path)
        helpers.wait_for(lambda: not helpers.processes_naming(tmp_path / "c"), 5)
    assert len(helpers.stored_tensors(tmp_path / "run/rounds/round-00001")) == 9


def test_rounds_move_the_averages_and_stop_drawing_modules_with_no_decisions(tmp_path, fake_clang):
    modules = {"busy": ("ok", [(20, 1)]), "idle": ("ok", [])}
    data = corpus.load(str(fakes.write_corpus(tmp_path / "c", fake_clang, modules)))
    compiler, executor = toolchain.inspect(fake_clang), executors.InlineExecutor()
    always, position = helpers.threshold_policy(tmp_path / "policy", 1e30), Position()
    for _ in range(2):
        compile_under(always, position, data, compiler, executor, tmp_path)
    assert position.compiles == 2 + 1
    assert sorted(position.sizes.values()) == [[0, 0], [1000, pytest.approx(980 + 20 * 0.8**2)]]


def test_a_directory_in_use_or_with_a_damaged_checkpoint_is_refused(tmp_path):
    first, second = (run_directory.RunDirectory(str(tmp_path), True) for _ in range(2))
    first.open("")
    with pytest.raises(errors.TrainingError, match="another run is training"):
        second.open("")
    first.close()
    position = Position(
        Purpose("ppo", "id"), 1, 2, 3, 4.0, 5, 6.0, {"m": [7, 8]}, {"m": {"f": 1}}, [{"loss": 9}]
    )
    first.save(position, [])
    assert second.load() == (position, [])
    record = {"format_version": 1, **records.plain(position)}
    del record["sizes"]
    np.savez(tmp_path / "checkpoint.npz", position=np.frombuffer(json.dumps(record).encode(), "u1"))
    with pytest.raises(errors.TrainingError, match="checkpoint.npz is damaged"):
        second.load()


def train_on(tmp_path, *traces, **cloning):
    with writer.Writer(str(tmp_path / "s"), str(len(traces)), options.Snapshot()) as run:
        for lists in traces:
            run.add(lists if isinstance(lists, bytes) else trace.encode(lists, {}))
        run.commit({})
    how = settings.Cloning(steps_per_round=2, **cloning)
    quick = settings.RunSettings(settings.Train(rounds=1), how)
    return trainer.train(
        strategy.create(), str(tmp_path / "run"), quick, snapshot_path=str(tmp_path / "s")
    )


STEP = {"cost": np.array([3]), inlining.INLINING.decision: np.array([1])}


def test_one_short_trace_is_enough_and_another_snapshot_needs_another_directory(tmp_path):
    assert train_on(tmp_path, STEP)["curve"][0]["decisions/replica_0"] == 2
    with pytest.raises(errors.TrainingError, match="new --root_dir"):
        train_on(tmp_path, STEP, STEP)


def test_empty_records_are_skipped_wherever_they_are(tmp_path):
    no_steps = {name: values[:0] for name, values in STEP.items()}
    log = train_on(tmp_path, b"", {}, no_steps, STEP, b"", {}, no_steps)
    assert log["curve"][0]["decisions/replica_0"] == 2


class Scripted(interface.Algorithm):
    """Has no gradients. Its one weight is the number of rounds, and `SCORES` judges each."""

    SCORES = [5, 6, 3, 4]

    def begin(self, position):
        self.set_up(self.context.warm_network())
        return interface.Start(self.policy, self.policy)

    def set_up(self, start):
        self.learner, self._start, self.state = self, start, [np.zeros(1)]

    def restore(self, state):
        self.state = state

    @property
    def policy(self):
        return dataclasses.replace(self._start, mean=self.state[0])

    def run_round(self, position):
        self.state = [self.state[0] + 1]
        return {}

    def judge(self, policy):
        return interface.Verdict(self.SCORES[int(policy.mean[0])], {})

    def training_data(self, position):
        paths = self.context.snapshot_paths
        return self.context.load(paths, self.policy.inputs, dataset.decisions_taken)


def test_the_loop_publishes_the_best_round_of_any_algorithm(tmp_path, sampled, monkeypatch):
    monkeypatch.setattr(catalogue, "load_all", lambda: {"bc": Scripted})
    flags = {
        "snapshot_path": str(sampled),
        "policy_path": helpers.threshold_policy(tmp_path / "w", 9),
    }
    for rounds, best in ((1, 0), (3, 2)):
        how = settings.RunSettings(settings.Train(rounds=rounds))
        log = trainer.train(strategy.create(), str(tmp_path / "run"), how, **flags)
        assert (log["best_round"], len(log["curve"])) == (best, rounds + 1)
        assert storage.load(str(tmp_path / "run/policy")).mean == [best]


@pytest.mark.parametrize(
    ("traces", "cause"),
    [
        ([], "is empty"),
        ([b"", {}], "is empty"),
        ([STEP, b"\xff"], "differs from the first"),
        ([{"cost": np.array([3])}], "has no index_to_evict or inlining_decision or priority"),
        ([STEP, {inlining.INLINING.decision: np.array([1])}], "differs from the first"),
    ],
)
def test_bad_data_is_an_error(tmp_path, traces, cause):
    with pytest.raises(errors.TrainingError, match=cause):
        train_on(tmp_path, *traces)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_feature_that_is_not_finite_never_reaches_the_loss(tmp_path, value):
    log = train_on(tmp_path, {**STEP, "cost": np.array([value])})
    assert np.isfinite(log["curve"][0]["loss"])


def test_a_loss_that_is_not_finite_is_an_error(tmp_path):
    with pytest.raises(errors.TrainingError, match="the loss is nan"):
        train_on(tmp_path, STEP, learning_rate=np.inf)


def test_evaluate_shows_the_worst_regressions(tmp_path, fake_clang):
    modules = {"wins": ("ok", [(20, 1)]), "loses": ("ok", [(25, 3)]), "idle": ("ok", [])}
    data = fakes.write_corpus(tmp_path / "c", fake_clang, modules)
    policy = helpers.threshold_policy(tmp_path / "policy", 30)
    shown = helpers.tool(
        "evaluate", data_path=data, policy_path=policy, output_path=tmp_path / "e.json"
    ).stdout
    assert "3,000 -> 2,995 bytes" in shown
    assert "loses: 1,000 -> 1,015 bytes" in shown
