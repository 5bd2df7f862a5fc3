import shutil

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import corpus, trace
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol, session
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import loading, network, storage
from compiler_opt.problems import inlining, support
from compiler_opt.rl import inlining_runner
from compiler_opt.testing import fakes
from compiler_opt.training import export, initialisation
from tests import helpers


def episodes(project, advisor):
    runner = inlining_runner.InliningRunner(project.compiler.path, None)
    for module in corpus.load(str(project.corpus), "util").modules:
        with runner.compiler.compile(module.file_paths, advisor()) as compilation:
            yield compilation.episode


def test_numpy_saved_model_and_tflite_agree_on_real_traces(project, tmp_path):
    found = list(episodes(project, inlining.INLINING.default_advisor))
    steps = trace.from_observations(found[0].header, [o for e in found for o in e.observations])
    specs = tuple(spec for spec in found[0].header.features if spec.name != "inlining_default")
    inputs = network_inputs.squash(np.hstack([steps[spec.name] for spec in specs]))
    layers = initialisation.initial_layers([len(specs), 8, 2], 1)
    chosen = network.Network(specs, inputs.mean(0), inputs.std(0) + 0.1, layers)
    expected = chosen.logits(inputs).argmax(1).tolist()
    assert set(expected) == {0, 1}
    export.write(chosen, str(tmp_path))

    action = tf.saved_model.load(str(tmp_path), tags=["serve"]).signatures["action"]
    assert action.structured_input_signature[1] == {
        s.name: tf.TensorSpec([1], tf.int64, s.name) for s in specs
    }
    rows = [{spec.name: steps[spec.name][index] for spec in specs} for index in range(len(inputs))]
    assert [int(action(**row)["inlining_decision"][0]) for row in rows] == expected

    model = tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    names = [spec.name for spec in specs] + ["discount", "reward", "step_type"]
    assert {t["name"] for t in model.get_input_details()} == {f"action_{name}:0" for name in names}
    ((first, spec),) = [
        entry.values() for entry in helpers.read_json(tmp_path / "output_spec.json")
    ]
    assert (first, spec["type"], spec["shape"]) == ("inlining_decision", "int64_t", [1])
    assert model.get_output_details()[0]["name"] == f"{spec['name']}:{spec['port']}"
    advisor = loading.load(str(tmp_path)).advisor()
    advisor.start(found[0].header, bytearray())
    assert [
        advisor.advise(session.Question(0, "", o)) for e in found for o in e.observations
    ] == expected


def test_the_export_has_the_normalisation_each_bias_and_the_relu(tmp_path):
    # With x = (asinh(cost) - 1) / 2, it inlines while |x - 1| < 2, so for costs from -1 to 548.
    layers = (
        (np.array([[1, -1]], "f4"), np.array([-1, 1], "f4")),
        (np.array([[1, 0], [1, 0]], "f4"), np.array([0, 2], "f4")),
    )
    cost = protocol.TensorSpec("cost", "int64_t", (1,))
    export.write(network.Network((cost,), np.ones(1), np.full(1, 2.0), layers), str(tmp_path))
    costs, expected = np.array([[-50], [-2], [-1], [10], [548], [549]]), [0, 0, 1, 1, 1, 0]
    action = tf.saved_model.load(str(tmp_path)).signatures["action"]
    assert [int(action(cost=value)["inlining_decision"][0]) for value in costs] == expected
    advisor = loading.load(str(tmp_path)).advisor()
    advisor.start(protocol.Header([cost]), bytearray())
    assert [advisor.advise(session.Question(0, "", c.tobytes())) for c in costs] == expected


def test_a_policy_that_needs_the_heuristic_is_not_exported(tmp_path):
    needy = storage.load(helpers.threshold_policy(tmp_path, 1, "inlining_default"))
    with pytest.raises(ValueError, match="does not get"):
        export.write(needy, str(tmp_path))


def test_a_policy_saved_as_mlgo_saves_it_works(project, tmp_path):
    from tf_agents import policies, specs, trajectories

    class Always(policies.TFPolicy):
        def _action(self, time_step, policy_state, seed=None):
            cheap = time_step.observation["cost_estimate"] < 9999
            return trajectories.PolicyStep(tf.cast(cheap, tf.int64), policy_state)

    names = [spec.name for spec in support.of(project.compiler).features[:35]]
    observation = {name: tf.TensorSpec((), tf.int64, name) for name in names}
    decision = specs.BoundedTensorSpec((), tf.int64, 0, 1, "inlining_decision")
    saver = policies.PolicySaver(
        Always(trajectories.time_step_spec(observation), decision),
        batch_size=1,
        use_nest_path_signatures=False,
    )
    saver.save(str(tmp_path / "mlgo/saved_policy"))
    shutil.copytree(loading.resolve(str(tmp_path / "mlgo")), tmp_path / "tflite")
    sizes = []
    for path in (
        tmp_path / "mlgo",
        tmp_path / "tflite",
        helpers.threshold_policy(tmp_path / "ours", 9999),
    ):
        helpers.invoke(
            "evaluate", data_path=project.corpus, policy_path=path, output_path=tmp_path / "e.json"
        )
        sizes.append(helpers.read_json(tmp_path / "e.json")["policy_size"])
    assert (
        sizes[0] == sizes[1] == sizes[2] != helpers.read_json(tmp_path / "e.json")["default_size"]
    )


@pytest.mark.slow
def test_mlgos_sampling_policy_follows_our_seed_and_records_its_logits(tmp_path, fake_clang):
    from tf_agents import agents, policies, specs, trajectories
    from tf_agents.networks import actor_distribution_network, value_network

    observation = {"cost_estimate": tf.TensorSpec((), tf.int64, "cost_estimate")}
    decision = specs.BoundedTensorSpec((), tf.int64, 0, 1, "inlining_decision")
    scaled = {"cost_estimate": tf.keras.layers.Lambda(lambda x: tf.cast(x[:, None], "float32") / 9)}
    shape = {"preprocessing_layers": scaled, "fc_layer_params": (4,)}
    actor = actor_distribution_network.ActorDistributionNetwork(observation, decision, **shape)
    agent = agents.PPOAgent(
        trajectories.time_step_spec(observation),
        decision,
        actor_net=actor,
        value_net=value_network.ValueNetwork(observation, **shape),
        normalize_observations=False,
    )
    saver = policies.PolicySaver(agent.collect_policy, 1, use_nest_path_signatures=False)
    saver.save(str(tmp_path / "mlgo"))
    helpers.invoke("export", policy_path=tmp_path / "mlgo", output_path=tmp_path / "exported")
    assert (tmp_path / "exported/saved_model.pb").exists()
    calls = fakes.calls(0, 60)
    data = corpus.load(str(fakes.write_corpus(tmp_path / "c", fake_clang, {"a": ("ok", calls)})))
    first, again, other, greedy = (
        tf.train.SequenceExample.FromString(
            inlining_runner.InliningRunner(fake_clang, None, seed=seed).collect_data(
                data.modules[0].file_paths, str(tmp_path / "exported"), 9, 9
            )[0]
        )
        for seed in (1, 1, 2, None)
    )
    decisions = [helpers.column(t, "inlining_decision") for t in (first, again, other, greedy)]
    assert decisions[0] == decisions[1] != decisions[2]
    costs = {"cost_estimate": tf.constant([cost for cost, _ in calls], tf.int64)}
    logits = actor(costs, (), ())[0].logits.numpy()
    recorded = helpers.column(first, inlining.INLINING.logits_name)
    assert recorded == pytest.approx(logits.ravel(), abs=1e-5)
    assert decisions[3] == logits.argmax(1).tolist()


def test_the_builtin_policy_is_exported_as_its_distilled_copy(compiler, tmp_path):
    # Functions of rising size with one call each, so that the policy parts from the heuristic.
    project = helpers.Project(tmp_path / "project", compiler)
    (project.root / "src/b/util.cc").write_text(
        '#include "../stage.h"\n'
        + "".join(
            f"inline int f{n}(int *p) {{ {'emit(*p++);' * n} return *p; }}"
            f"int g{n}(int *p) {{ return f{n}(p) + 1; }}"
            for n in range(1, 9)
        )
        + "int third(int x) { return x; }"
    )
    project.build(), project.extract()
    exported_path = tmp_path / "exported"
    helpers.invoke("export", policy_path="builtin", output_path=exported_path)
    distilled = storage.load(str(exported_path / "embedded"))
    assert distilled.provenance["teacher_sha256"] == loading.digest("builtin")
    exported, ours = (
        [episode.decisions for episode in episodes(project, policy.advisor)]
        for policy in (loading.load(str(exported_path)), distilled)
    )
    assert (
        exported
        == ours
        != [e.decisions for e in episodes(project, inlining.INLINING.default_advisor)]
    )


def test_export_distils_on_a_snapshot_and_spoils_nothing(tmp_path, sampled):
    refuser = helpers.threshold_policy(tmp_path / "policy", 0.5, "inlining_default")
    stored = storage.load(refuser)
    cost = protocol.TensorSpec("cost_estimate", "int64_t", (1,))
    layers = ((np.vstack([stored.layers[0][0], [0, 0]]), stored.layers[0][1]),)
    storage.save(
        network.Network((*stored.features, cost), np.zeros(2), np.ones(2), layers), refuser
    )
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").touch()
    for output, cause in (("out", "give --snapshot_path"), ("policy", "spoil"), ("mine", "other")):
        with pytest.raises(errors.Error, match=cause):
            helpers.invoke("export", policy_path=refuser, output_path=tmp_path / output)
    quick = {"snapshot_path": sampled, "gin": ["Cloning.steps_per_round=10"]}
    helpers.invoke("export", policy_path=refuser, output_path=tmp_path / "out", **quick)
    action = tf.saved_model.load(str(tmp_path / "out")).signatures["action"]
    answers = [action(cost_estimate=np.array([c]))["inlining_decision"][0] for c in (-20, 0, 70)]
    assert answers == [0, 0, 1], "the teacher does the opposite of the heuristic"
    plain = helpers.threshold_policy(tmp_path / "plain", 9)
    helpers.invoke("export", policy_path=plain, output_path=tmp_path / "out")
    assert not (tmp_path / "out/embedded").exists()
