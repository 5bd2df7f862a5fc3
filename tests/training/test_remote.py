"""Training whose files, or whose devices, are not on this machine."""

import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import corpus
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import toolchain
from compiler_opt.policies import storage
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.testing import fakes
from compiler_opt.training import mirror, run_directory, settings, strategy, trainer
from tests import helpers


def names_under(root):
    root = str(root)
    return {
        f"{parent}/{name}".removeprefix(root + "/")
        for parent, _, names in tf.io.gfile.walk(root)
        for name in names
    }


def test_a_run_at_a_url_resumes_and_ends_as_a_local_one(tmp_path, fake_clang, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = {f"m{index}": "ok" for index in range(4)}
    data = corpus.load(str(fakes.write_corpus(tmp_path / "c", fake_clang, modules)))
    flags = {
        "workspaces": [LearningWorkspace(data, toolchain.inspect(fake_clang))],
        "policy_path": helpers.threshold_policy(tmp_path / "warm", 10),
    }
    ppo = settings.Ppo(steps_per_round=3, straggler_patience=None, snapshots_kept=1)
    url = f"ram://{tmp_path.name}/run"
    for root, rounds in (("local", 2), (url, 1), (url + "/", 2)):
        how = settings.RunSettings(settings.Train("ppo", rounds=rounds, jit_compile=False), ppo=ppo)
        log = trainer.train(strategy.create(), root, how, **flags)
    assert [point["round"] for point in log["curve"]] == [0, 1, 2]
    assert {path.name for path in tmp_path.iterdir()} == {"c", "warm", "local"}
    remote = names_under(url)
    assert {n for n in names_under("local") if n.startswith("policy/")} < remote
    assert [n for n in remote if "manifest" in n] == ["rounds/round-00002/manifest.json"]
    assert any(name.startswith("tensorboard/events") for name in remote)
    tf.io.gfile.copy(f"{url}/checkpoint.npz", "checkpoint.npz")
    (first, ours), (second, theirs) = (
        run_directory.RunDirectory(path, False).load() for path in ("local", ".")
    )
    assert (first.step, first.sizes) == (second.step, second.sizes)
    assert all(map(np.array_equal, ours, theirs))


def test_a_url_that_cannot_hold_a_run_is_refused(tmp_path, sampled):
    url = f"ram://{tmp_path.name}"
    tf.io.gfile.makedirs(url)
    tf.io.write_file(f"{url}/mine", "")
    (tmp_path / "file").touch()
    causes = {
        url: "holds other files",
        "nosuch://a": "no file system",
        f"file://{tmp_path}/file/run": "cannot keep the run",
    }
    for root, cause in causes.items():
        with pytest.raises(errors.Error, match=cause):
            trainer.train(
                strategy.create(), root, settings.RunSettings(), snapshot_path=str(sampled)
            )
    assert names_under(url) == {"mine"}


def test_a_commit_is_copied_after_its_files_and_a_follower_sees_changes(tmp_path, monkeypatch):
    url, arrived, rename = f"ram://{tmp_path.name}", [], tf.io.gfile.rename
    monkeypatch.setattr(
        tf.io.gfile, "rename", lambda a, b, **k: arrived.append(b[-1]) or rename(a, b, **k)
    )
    chief, follower = (mirror.Mirror(url, str(tmp_path / side), "ba") for side in "cf")
    for content, names in (("old", "abz"), ("newer", "ab")):
        (tmp_path / "c/d").mkdir(parents=True, exist_ok=True)
        (tmp_path / "c/d/z").unlink(missing_ok=True)
        for name in names:
            (tmp_path / "c/d" / name).write_text(content)
        chief.push()
        chief.push()
        follower.pull()
        found = {path.name: path.read_text() for path in (tmp_path / "f/d").iterdir()}
        assert found == dict.fromkeys(names, content)
    assert "".join(arrived) == "zbaba"


def test_what_is_removed_leaves_no_empty_directories(tmp_path):
    chief = mirror.Mirror(f"file://{tmp_path}/copy", str(tmp_path / "c"), ())
    for name in ("rounds/1/run", "rounds/10/run"):
        (tmp_path / "c" / name).mkdir(parents=True)
        (tmp_path / "c" / name / "shard").touch()
    chief.push()
    shutil.rmtree(tmp_path / "c/rounds/1")
    chief.push()
    assert [path.name for path in tmp_path.glob("copy/rounds/*")] == ["10"]


WORKER = """if True:
    import sys
    from compiler_opt.data.tf_import import tf
    assert not tf.io.gfile.listdir(sys.argv[1])
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    tf.distribute.Server({"worker": ["127.0.0.1:23453"]}, "worker", 0, config=config).join()
"""
CLIENT = """if True:
    from compiler_opt.data.tf_import import tf
    from compiler_opt.tools import train
    resolvers, cluster = tf.distribute.cluster_resolver, {"worker": ["127.0.0.1:23453"]}
    resolvers.TPUClusterResolver = lambda name: resolvers.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), "grpc://127.0.0.1:23453"
    )
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: None

    def on_the_worker(resolver):
        assert "/job:worker" in tf.zeros(()).device, "as on a TPU, it is the default device"
        return tf.distribute.MirroredStrategy([f"/job:worker/task:0/CPU:{n}" for n in (0, 1)])

    tf.distribute.TPUStrategy = on_the_worker
    train.COMMAND.run(train.main)
"""


@pytest.mark.slow
def test_a_worker_that_cannot_see_our_files_reaches_the_same_weights(tmp_path, sampled):
    # TensorFlow listens on every interface, so both get a network with only a loopback.
    isolate = [helpers.need("unshare"), "--net", "--map-root-user"]
    if subprocess.run([*isolate, helpers.need("ip"), "link"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    (ours := tmp_path / "client").mkdir()
    (ours / "tmp").mkdir()
    shutil.copytree(sampled, ours / "snapshot")
    flags = [f"--snapshot_path={ours}/snapshot", "--gin_bindings=Train.rounds=2"]
    flags += ["--gin_bindings=Cloning.steps_per_round=10"]
    hide = f'mount -t tmpfs none {shlex.quote(str(ours))} && exec "$@"'
    worker = ["unshare", "--mount", "sh", "-c", hide, "-", "timeout", "300", sys.executable]
    worker += ["-c", WORKER, str(ours)]
    client = ["env", f"TMPDIR={ours}/tmp", "timeout", "300", sys.executable, "-c", CLIENT]
    client += [*flags, "--tpu=pod", f"--root_dir={ours}/remote"]
    script = f"{shlex.join(worker)} & trap 'kill $!; wait' EXIT; {shlex.join(client)}"
    helpers.run([*isolate, "sh", "-c", f"ip link set lo up; {script}"])
    helpers.invoke("train", *flags, root_dir=ours / "local")
    remote, local = (storage.load(str(ours / name / "policy")) for name in ("remote", "local"))
    assert remote.provenance["replicas"] == 2
    for pair in zip(sum(remote.layers, ()), sum(local.layers, ()), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5, rtol=0)
    assert b"agreement" in next(ours.glob("remote/tensorboard/events*")).read_bytes()
    assert b"/job:" not in (ours / "remote/policy/saved_model.pb").read_bytes()
    assert names_under(ours / "remote/policy") == names_under(ours / "local/policy")
