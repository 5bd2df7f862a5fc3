"""One contract, for the fake compiler, the installed clang and the bundled one."""

import os
import shutil
import subprocess

import gin
import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import corpus, trace
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import process, session, toolchain
from compiler_opt.policies import interface, network, storage
from compiler_opt.problems import inlining, support
from compiler_opt.rl import inlining_runner
from compiler_opt.testing import fakes
from compiler_opt.training import initialisation
from tests import helpers


@pytest.fixture(params=["fake", "installed", "bundled"])
def subject(request, tmp_path, fake_clang, project):
    """(compiler, llvm-size, a module with decisions, one without)"""
    path, compiler = project.corpus, project.compiler
    if request.param == "fake":
        modules = {"a_util.cc.o": "ok", "main.cc.o": ("ok", [])}
        path, compiler = (
            fakes.write_corpus(tmp_path / "c", fake_clang, modules),
            toolchain.inspect(fake_clang),
        )
    elif request.param == "bundled":
        compiler = toolchain.inspect(toolchain.bundled_clang())
        other = helpers.Project(tmp_path / "p", compiler)
        other.extract()
        path = other.corpus
    size_tool = shutil.which(
        fake_clang.removesuffix("clang") + "llvm-size"
        if request.param == "fake"
        else "llvm-size-22"
    )
    found = {module.name: module.file_paths for module in corpus.load(str(path)).modules}
    return (
        compiler.path,
        size_tool,
        found["a_util.cc.o"],
        found["main.cc.o"],
    )


def object_of(runner, paths, advisor):
    with runner.compiler.compile(paths, advisor) as compilation:
        return files.read_bytes(compilation.object_path), compilation.episode


def test_following_the_heuristic_gives_the_plain_object(subject):
    runner = inlining_runner.InliningRunner(*subject[:2])
    steered, episode = object_of(runner, subject[2], inlining.INLINING.default_advisor())
    assert episode.decisions
    assert steered == object_of(runner, subject[2], None)[0]


def test_a_policy_changes_the_object_and_a_replay_repeats_it(subject, tmp_path):
    runner = inlining_runner.InliningRunner(*subject[:2])
    always = storage.load(helpers.threshold_policy(tmp_path / "policy", 9999))
    steered, episode = object_of(runner, subject[2], always.advisor())
    assert steered != object_of(runner, subject[2], None)[0]
    assert steered == object_of(runner, subject[2], session.Replay(episode.decisions))[0]


def test_the_trace_has_the_compilers_features(subject):
    runner = inlining_runner.InliningRunner(*subject[:2])
    result = runner.collect_data(subject[2], "", None, None)
    example = tf.train.SequenceExample.FromString(result[0])
    names = {spec.name for spec in support.of(toolchain.inspect(subject[0])).features}
    assert set(example.feature_lists.feature_list) == names | {"inlining_decision", "reward"}
    assert helpers.column(example, "inlining_decision") == helpers.column(
        example, "inlining_default"
    )
    assert result[1] == inlining_runner.InliningRunner(subject[0], None).size(subject[2])
    assert runner.collect_data(subject[3], "", None, None) == (b"", 0, 0, 0)


def test_sampling_follows_the_seed_and_records_logits(subject, tmp_path):
    policy = helpers.threshold_policy(tmp_path / "policy", 40)
    traces = [
        inlining_runner.InliningRunner(*subject[:2], seed=seed).collect_data(
            subject[2], policy, 9, 9
        )[0]
        for seed in (1, 1, 2, 3, 4)
    ]
    assert traces[0] == traces[1]
    assert len(set(traces)) > 1
    example = tf.train.SequenceExample.FromString(traces[0])
    assert len(helpers.column(example, inlining.INLINING.logits_name)) == 2 * len(
        helpers.column(example, "reward")
    )


def test_a_failure_carries_a_command_that_reproduces_it(subject, tmp_path):
    (tmp_path / "bad.bc").write_bytes(b"BC\xc0\xde not bitcode")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        inlining_runner.InliningRunner(*subject[:2]).collect_data(
            (tmp_path / "bad.bc", subject[2][1]), "", None, None
        )
    assert "error" in caught.value.stderr
    assert helpers.run(caught.value.cmd, ok=False).stderr == caught.value.stderr


def test_the_launcher_runs_the_compiler(subject, tmp_path):
    launcher = fakes.script(tmp_path / "launcher", f'echo "$1" >{tmp_path}/log; "$@"')
    inlining_runner.InliningRunner(*subject[:2], str(launcher)).collect_data(
        subject[2], "", None, None
    )
    assert (tmp_path / "log").read_text().strip() == subject[0]


def test_a_missing_feature_is_named(subject, tmp_path):
    policy = helpers.threshold_policy(tmp_path / "policy", 1, "phase_of_moon")
    with pytest.raises(errors.PolicyError, match="phase_of_moon"):
        inlining_runner.InliningRunner(*subject[:2]).size(subject[2], policy)


@pytest.mark.parametrize("is_c", [False, True])
def test_answering_one_at_a_time_agrees_with_the_whole_network(subject, is_c):
    specs = support.of(toolchain.inspect(subject[0])).features[::-1]
    width = 2 * len(specs) + 1
    layers = tuple(
        (kernel, bias + 0.1) for kernel, bias in initialisation.initial_layers([width, 5, 4, 2], 0)
    )
    policy = network.Network(
        specs,
        np.arange(width) / 9,
        np.full(width, 2.0),
        layers,
        True,
        0.5,
        uses_language=True,
        refusal_margin=2,
    )
    advisor = policy.advisor(is_c=is_c)
    episode = object_of(inlining_runner.InliningRunner(*subject[:2]), subject[2], advisor)[1]
    steps = trace.from_observations(episode.header, episode.observations)
    steps[trace.IS_C] = np.full((len(episode.decisions), 1), is_c)
    logits = policy.logits(policy.inputs.rows(steps))
    assert advisor.scores == pytest.approx(logits[:, 1] - logits[:, 0], abs=1e-5)


def test_too_many_decisions_are_refused(subject, monkeypatch):
    monkeypatch.setattr(session, "MAX_DECISIONS", 2)
    with pytest.raises(process.ToolError, match="more than 2 decisions"):
        object_of(
            inlining_runner.InliningRunner(*subject[:2]),
            subject[2],
            inlining.INLINING.default_advisor(),
        )


class _Payload:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_pickled_weights_are_refused_unread(tmp_path):
    helpers.threshold_policy(tmp_path, 1)
    np.savez(tmp_path / interface.WEIGHTS, mean=np.array([_Payload(str(tmp_path / "ran"))], object))
    with pytest.raises(errors.PolicyError, match="damaged"):
        storage.load(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_runner_that_the_user_builds_honours_gin(subject, tmp_path):
    launcher = fakes.script(tmp_path / "launcher", f'echo "$@" >{tmp_path}/log; "$@"')
    gin.bind_parameter("FlagEdits.additional_flags", ["-DFROM_GIN"])
    inlining_runner.InliningRunner(*subject[:2], str(launcher)).size(subject[2])
    assert "-DFROM_GIN" in (tmp_path / "log").read_text()
