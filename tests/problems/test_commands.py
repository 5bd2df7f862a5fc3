"""Register allocation and embeddings, through the commands."""

import json
import subprocess
import sys

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import corpus, trace
from compiler_opt.data.snapshot import manifest
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import objects, remarks, session, toolchain
from compiler_opt.policies import loading, storage
from compiler_opt.problems import catalogue, inlining, support
from compiler_opt.rl import problem_runner
from compiler_opt.training import export
from tests import helpers
from tests.shrink.search.lto_project import LtoProject

BOTH = pytest.mark.parametrize("name", ["eviction", "priority"])


def evaluated(data, policy, **flags):
    output = policy.parent / "e.json"
    helpers.tool("evaluate", data_path=data, policy_path=policy, output_path=output, **flags)
    return helpers.read_json(output)


@BOTH
def test_collect_says_that_a_stand_in_decided_and_gives_each_functions_sizes(
    name, fake_ranges, tmp_path
):
    flags = {"data_path": fake_ranges, "gin_files": f"configs/regalloc_{name}.gin"}
    flags |= {"output_path": tmp_path / "s", "output_performance_path": tmp_path / "sizes.csv"}
    shown = helpers.tool("collect", **flags).stdout
    assert "24 traces from 12 modules" in shown
    assert "a stand-in took them. It gave 24 of 24 functions their plain size" in shown
    assert manifest.load(str(tmp_path / "s")).metadata["policy"] == "stand-in"
    rows = [line.split(",") for line in (tmp_path / "sizes.csv").read_text().splitlines()]
    assert [row[:2] for row in rows[:2]] == [["m0", "first"], ["m0", "second"]]
    assert "Nothing changed" in helpers.tool("collect", **flags).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "agent", "more"),
    [
        ("priority", "es", ["Train.rounds=5"]),
        ("eviction", "dqn", ["Train.rounds=3", "Dqn.steps_per_round=200"]),
        (
            "eviction",
            "ppo",
            ["Train.rounds=3", "Ppo.learning_rate=0.01", "Ppo.initial_exploration=0.3"],
        ),
    ],
)
def test_each_learner_improves_on_its_start_and_exports(name, agent, more, fake_ranges, tmp_path):
    configs = [f"--gin_files=configs/{config}.gin" for config in (f"regalloc_{name}", agent)]
    quick = ["Train.batch_size=64", "Cloning.steps_per_round=10", "Ppo.straggler_patience=None"]
    quick += more
    helpers.invoke("train", *configs, root_dir=tmp_path, data_path=fake_ranges, gin=quick)
    log = helpers.read_json(tmp_path / "training.json")
    savings = [point["held_out_saving"] for point in log["curve"] if "held_out_saving" in point]
    assert max(savings) > max(savings[0], 0) + 0.01
    assert b"held_out_saving" in next(tmp_path.glob("tensorboard/events*")).read_bytes()
    assert helpers.read_json(tmp_path / "policy/policy.json")["format_version"] == 4
    assert catalogue.named(name).decision in (tmp_path / "policy/output_spec.json").read_text()
    helpers.tool("report", input=tmp_path, output_path=tmp_path / "report.html")
    assert "bytes saved" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_evolution_resumes_on_a_cluster_to_the_weights_of_a_local_run(
    address, fake_ranges, tmp_path
):
    def train(root, rounds, **flags):
        gin = [f"Train.rounds={rounds}", "Es.modules_per_round=4"]
        flags |= {"data_path": fake_ranges, "gin_files": "configs/regalloc_priority.gin"}
        helpers.invoke("train", root_dir=tmp_path / root, gin=gin, **flags)
        return np.load(tmp_path / root / "checkpoint.npz")["arr_0"]

    halfway = train("remote", 1, scheduler_address=address)
    whole = train("local", 2)
    assert np.array_equal(train("remote", 2, scheduler_address=address), whole)
    assert not np.array_equal(halfway, whole)


@BOTH
def test_the_export_decides_as_the_policy_does(name, crowded, compiler, tmp_path):
    problem = catalogue.named(name)
    policy = storage.load(helpers.random_policy(tmp_path / "policy", compiler, problem))
    runner = problem_runner.ProblemRunner(compiler.path, None, problem=problem)
    with runner.compile(corpus.load(str(crowded)).modules[0].file_paths, policy.advisor()) as done:
        episode = done.episode
    assert len(set(episode.decisions)) > 2
    expected = pytest.approx(episode.decisions, rel=1e-4)
    export.write(policy, str(tmp_path / "model"))
    action = tf.saved_model.load(str(tmp_path / "model")).signatures["action"]
    steps = trace.from_observations(episode.header, episode.observations)
    rows = (
        {spec.name: steps[spec.name][index].reshape(spec.shape) for spec in policy.features}
        for index in range(len(episode.decisions))
    )
    assert [action(**row)[problem.decision].numpy()[0] for row in rows] == expected
    advisor = loading.load(str(tmp_path / "model")).advisor()
    advisor.start(episode.header, bytearray())
    assert [advisor.advise(session.Question(0, "", o)) for o in episode.observations] == expected


@BOTH
@pytest.mark.skipif(sys.platform != "linux", reason="runs what it links")
@pytest.mark.slow
def test_the_launcher_keeps_only_a_smaller_object_and_it_does_the_same(name, tmp_path):
    compiler = toolchain.inspect(helpers.need("clang-22"))
    # Few enough values that some random policies beat clang.
    (tmp_path / "m.c").write_text(helpers.crowded_source(10))
    link = [helpers.LAUNCHER, compiler.path, "-Oz", f"--ld-path={helpers.need('ld.lld-22')}", "m.o"]

    def built(**variables):
        env = {f"COMPILER_OPT_{key}": value for key, value in {"STRICT": 1, **variables}.items()}
        helpers.run([helpers.LAUNCHER, compiler.path, "-Oz", "-c", "m.c"], cwd=tmp_path, env=env)
        helpers.run(link, cwd=tmp_path, env=env)
        return (tmp_path / "m.o").read_bytes(), subprocess.run(tmp_path / "a.out").returncode

    plain, outcomes = built(), {}
    for seed in range(12):
        policy = helpers.random_policy(tmp_path / str(seed), compiler, catalogue.named(name), seed)
        content, status = built(POLICY=policy)
        assert status == plain[1]
        is_smaller = objects.text_size_of(content, "") < objects.text_size_of(plain[0], "")
        assert is_smaller or content == plain[0]
        outcomes[is_smaller] = policy
        if len(outcomes) == 2:
            break
    assert len(outcomes) == 2
    assert built(POLICY=outcomes[True], KEEP="second") == plain


@pytest.mark.skipif(sys.platform != "linux", reason="links with ld.lld")
def test_an_lto_link_gives_each_function_a_trace_and_is_never_made_larger(tmp_path):
    project = LtoProject(tmp_path, "full")
    project.extract()
    plain = objects.text_size(str(project.binary))
    policy = helpers.random_policy(tmp_path / "p", project.compiler, catalogue.named("priority"))
    helpers.tool(
        "collect", data_path=project.corpus, policy_path=policy, output_path=tmp_path / "s"
    )
    ((_, default, size, _, functions),) = manifest.load(str(tmp_path / "s")).notes()
    assert (default, "main" in functions) == (plain, True)
    assert project.build(policy=policy, strict=1) == ""
    assert objects.text_size(str(project.binary)) == min(plain, size)


def test_spill_cost_is_a_reward_on_request(crowded, compiler, tmp_path):
    helpers.random_policy(tmp_path / "policy", compiler, catalogue.named("priority"))
    gin = ["Collect.reward='spill_cost'"]
    result = evaluated(crowded, tmp_path / "policy", gin=gin)
    assert 0 < result["default_spill_cost"] != result["policy_spill_cost"]
    flags = {"data_path": crowded, "output_path": tmp_path / "s", "gin": gin}
    helpers.tool("collect", policy_path=tmp_path / "policy", **flags)
    (note,) = manifest.load(str(tmp_path / "s")).notes()
    mean = 0.8 * result["default_spill_cost"] + 0.2 * result["policy_spill_cost"]
    assert sum(row[2] for row in note[4].values()) == pytest.approx(mean)
    assert "is for register allocation" in helpers.error_of("collect", **flags)


def test_spill_cost_has_mlgos_weights_and_counts_a_loop_once():
    record = "--- !Missed\nPass: regalloc\nName: {}SpillReloadCopies\nFunction: f\nArgs:\n"
    costs = {"Reloads": "1.0e+00", "FoldedReloads": "2", "Spills": "5", "Copies": "1.000000e+01"}
    record += "".join(f"  - Total{kind}Cost: '{cost}'\n" for kind, cost in costs.items()) + "...\n"
    assert remarks.spill_costs((record.format("Loop") + record.format("")).encode()) == {"f": 19}


def test_a_policy_for_another_problem_is_refused(crowded, project, compiler, tmp_path):
    policy = helpers.random_policy(tmp_path / "policy", compiler, catalogue.named("priority"))
    flags = {"policy_path": policy, "output_path": tmp_path / "out"}
    config = "configs/regalloc_eviction.gin"
    for error in (
        helpers.error_of("collect", data_path=crowded, gin_files=config, **flags),
        helpers.error_of("tune", data_path=project.corpus, **flags),
    ):
        assert "takes priority decisions" in error


VOCABULARY = {
    "Opcodes": {"Call": [1, 0], "Ret": [0, 1], "Add": [2, 2]},
    "Types": {"IntegerTy": [0.5, 0]},
    "Arguments": {"Constant": [0, 0.25]},
}


@pytest.mark.slow
def test_embeddings_are_inputs_and_the_policy_carries_its_vocabulary(tmp_path):
    project = helpers.Project(tmp_path, toolchain.inspect(helpers.need("clang-22")))
    project.extract()
    (path := tmp_path / "words.json").write_text(json.dumps(VOCABULARY))
    gin = [f"Collect.ir2vec_vocabulary={str(path)!r}", "Train.rounds=1"]
    helpers.tool("collect", data_path=project.corpus, output_path=tmp_path / "s", gin=gin)
    example = helpers.examples(tmp_path / "s")["a_util.cc.o"]
    embeddings = helpers.column(example, "callee_embedding")
    assert len(embeddings) == 2 * len(helpers.column(example, "reward"))
    assert len(set(embeddings)) > 2
    flags = {"snapshot_path": tmp_path / "s", "root_dir": tmp_path / "run"}
    with pytest.raises(errors.TrainingError, match="differ in their IR2Vec vocabulary"):
        helpers.invoke("train", **flags)
    helpers.invoke("train", gin=[*gin, "Cloning.steps_per_round=20"], **flags)
    path.unlink()
    assert "caller_embedding" in [
        s.name for s in storage.load(str(tmp_path / "run/policy")).features
    ]
    result = evaluated(project.corpus, tmp_path / "run/policy")
    assert (len(result["modules"]), result["failures"]) == (4, [])
    assert project.build(policy=tmp_path / "run/policy", strict=1) == ""


def test_a_clang_without_embeddings_says_so(tmp_path):
    (tmp_path / "words.json").write_text(json.dumps(VOCABULARY))
    problem = inlining.with_vocabulary(str(tmp_path / "words.json"))
    with pytest.raises(errors.ToolchainError, match="gives no IR2Vec embeddings"):
        support.of(toolchain.inspect(helpers.need("clang-19")), problem).require_channel()


@pytest.mark.parametrize(
    "wrong", [[], {"Types": {}}, {"Types": {"a": [1]}}, {"Types": {"a": [1, "x"]}}, {"Types": 1}]
)
def test_a_wrong_vocabulary_is_refused(tmp_path, wrong):
    (tmp_path / "words.json").write_text(json.dumps(wrong and VOCABULARY | wrong))
    with pytest.raises(errors.Error, match="is not an IR2Vec vocabulary"):
        inlining.with_vocabulary(str(tmp_path / "words.json"))
