"""Snapshots on other file systems than a local disk: URLs, and NFS."""

import errno
import fcntl
import os
import pathlib
import shutil
import stat

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import snapshot
from compiler_opt.data.snapshot import datasets, exchange, manifest, options, runs, writer
from compiler_opt.data.tf_import import tf
from compiler_opt.training import settings, strategy, trainer
from tests import helpers

RELEASED = pathlib.Path(__file__).parents[1] / "released/1/snapshot"
VALUES = [b"%d" % index * 100 for index in range(40)]
CHOSEN = options.Snapshot(compression=None, shard_size_bytes=3000)


def write(path, values=VALUES):
    with writer.Writer(str(path), "id", CHOSEN) as run:
        for value in values:
            run.add(value)
        assert run.commit({})


def read(path, **chosen):
    return list(snapshot.read(path, **chosen).as_numpy_iterator())


@pytest.fixture
def upload(tmp_path):
    """Copies a directory to TensorFlow's file system in memory. Returns its URL."""
    url = f"ram://{tmp_path.name}/bucket"

    def copy(directory):
        for file in filter(pathlib.Path.is_file, directory.rglob("*")):
            tf.io.gfile.makedirs(os.path.dirname(target := f"{url}/{file.relative_to(directory)}"))
            tf.io.gfile.copy(str(file), target)
        return url

    return copy


@pytest.mark.parametrize("readers", [1, 2, 9])
def test_a_url_gives_the_same_shares_as_a_directory(tmp_path, upload, readers):
    write(tmp_path / "only")
    url = upload(tmp_path)
    for share in ((index, readers) for index in range(readers)):
        assert read(url, share=share) == read(tmp_path, share=share) != []
    assert read("only/", reader_path_prefix=url) == VALUES
    datasets.lease(url, CHOSEN).verify()


@pytest.mark.slow
def test_training_learns_the_same_from_a_url(tmp_path, upload):
    quick = settings.RunSettings(settings.Train(rounds=1), settings.Cloning(steps_per_round=2))
    for root, path in (("remote", upload(RELEASED)), ("local", str(RELEASED))):
        trainer.train(strategy.create(), str(tmp_path / root), quick, snapshot_path=path)
    remote, local = (
        np.load(tmp_path / root / "policy/weights.npz") for root in ("remote", "local")
    )
    np.testing.assert_equal(dict(remote), dict(local))


def test_apply_reads_a_url_and_export_does(tmp_path, upload):
    write(tmp_path / "n")
    url, strings = upload(tmp_path), tf.data.Dataset.from_tensors(b"")
    applied = strings.apply(snapshot.snapshot(url, snapshot_name="n", mode="read"))
    assert list(applied.as_numpy_iterator()) == VALUES
    exchange.export(url, file := str(tmp_path / "traces.tfrecord"), CHOSEN)
    assert list(tf.data.TFRecordDataset(file).as_numpy_iterator()) == VALUES


@pytest.mark.parametrize("share", [(0, 1), (0, 9)])
@pytest.mark.parametrize("fault", ["is missing", "should have", "is damaged"])
def test_a_damaged_shard_at_a_url_is_named(tmp_path, upload, fault, share):
    write(tmp_path)
    shard = min(tmp_path.glob("*/*.shard/*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] if fault == "should have" else data[::-1])
    if fault == "is missing":
        shard.unlink()
    url = upload(tmp_path)
    with pytest.raises(errors.SnapshotError, match=f"{url}/{shard.relative_to(tmp_path)}.*{fault}"):
        read(url, share=share)


@pytest.mark.parametrize(
    ("url", "cause"), [("ram://none", "no finished snapshot"), ("nosuch://a", "no file system")]
)
def test_a_url_with_no_snapshot_is_an_error(url, cause):
    with pytest.raises(errors.SnapshotError, match=cause):
        read(url)


def test_urls_are_refused_for_writing_and_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (
        lambda: write("ram://a"),
        lambda: tf.data.Dataset.range(1).apply(snapshot.snapshot("ram://a")),
        lambda: exchange.export(str(RELEASED), "ram://a", CHOSEN),
        lambda: exchange.import_(str(RELEASED / manifest.NAME), "ram://a", CHOSEN),
        lambda: exchange.import_("ram://a", "b", CHOSEN),
        lambda: runs.decide("ram://a", "b", "id", CHOSEN),
    ):
        with pytest.raises(errors.SnapshotError, match="ram://a.* is a URL"):
            attempt()
    assert "is a URL" in helpers.error_of("snapshot", "info", "ram://a")
    assert os.listdir() == []


@pytest.fixture
def nfs(monkeypatch):
    """Makes `flock` act as it does when every caller is another NFS client."""
    flock = fcntl.flock

    def between_clients(descriptor, operation):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if access == (os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", between_clients)


def test_on_nfs_a_second_writer_sees_a_live_run_and_leaves_it(tmp_path, nfs):
    with writer.Writer(str(tmp_path), "id", CHOSEN, resume_key="same") as first:
        first.add(b"first", note=1)
        assert runs.decide(str(tmp_path), str(tmp_path), "id", CHOSEN) == "passthrough"
        with writer.Writer(str(tmp_path), "id", CHOSEN, resume_key="same") as second:
            assert second.earlier_notes == []
        assert first.commit({})
    assert read(tmp_path) == [b"first"]


def test_on_nfs_commits_take_turns(tmp_path, nfs, monkeypatch):
    monkeypatch.setattr(runs, "_LOCK_PATIENCE_SECONDS", 0)
    with runs.exclusive(str(tmp_path)), pytest.raises(errors.SnapshotError, match="another proc"):
        write(tmp_path)


@pytest.mark.parametrize("is_released", [False, True])
def test_on_nfs_a_reader_keeps_its_run(tmp_path, nfs, is_released):
    if is_released:
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
        (tmp_path / ".snapshot-lock").mkdir(exist_ok=True)
    else:
        write(tmp_path)
    expected, reader = read(tmp_path), snapshot.read(tmp_path)
    write(tmp_path, [b"new"])
    assert list(reader.as_numpy_iterator()) == expected


def test_a_file_system_with_no_locks_is_read_but_not_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    write(tmp_path)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert read(tmp_path) == VALUES
    with pytest.raises(errors.SnapshotError, match="cannot lock.*with locks"):
        write(tmp_path)
